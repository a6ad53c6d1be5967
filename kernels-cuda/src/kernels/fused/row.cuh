// What the fused kernels share: a team of threads for each row, which it passes over in packs.
//
// A team is a warp or a block. Who takes which element, and so the order of every sum, follows from
// the shape alone. A pack moves in 16-byte instructions if its address allows, and else by element.

using W = Wide<T>;
constexpr int WIDTH = 16 / sizeof(T);
struct Values { W at[WIDTH]; };

INLINE W minus_infinity() { return W(__uint_as_float(0xff800000u)); }

struct Rows { u64 count, len, team; };

// The pack at position `at` of `len` elements of type `S`. Those outside are `filler`.
template <class S> INLINE Values read_pack(const S* start, i64 len, i64 at, W filler) {
    constexpr int PART = 16 / sizeof(S);
    Values values;
    if (at >= 0 && at + WIDTH <= len && u64(start + at) % 16 == 0) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += PART) {
            const auto part = load<Pack<S, PART>>((const char*)(start + at + first));
#pragma unroll
            for (int i = 0; i < PART; i++) values.at[first + i] = widen(part.at[i]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            values.at[i] = u64(at + i) < u64(len) ? widen(start[at + i]) : filler;
        }
    }
    return values;
}

template <class S> INLINE void write_pack(S* start, i64 len, i64 at, const Values& values) {
    constexpr int PART = 16 / sizeof(S);
    if (at >= 0 && at + WIDTH <= len && u64(start + at) % 16 == 0) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += PART) {
            Pack<S, PART> part;
#pragma unroll
            for (int i = 0; i < PART; i++) part.at[i] = cast<S>(values.at[first + i]);
            store((char*)(start + at + first), part);
        }
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            if (u64(at + i) < u64(len)) start[at + i] = cast<S>(values.at[i]);
        }
    }
}

#define FOR_EACH_ROW(row, rows) for (Row row(rows); row.index < (rows).count; row.index += row.teams())
#define FOR_EACH_PACK(at, row) for (i64 at = (row).first(); at < (row).len; at += (row).team * WIDTH)
#define FOR_EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < WIDTH; i++)

// The largest element of a row, and the sum of the powers of the row less that.
struct Powers { W peak, total; };

// One thread's view of its team's row. The whole team must call what combines values.
struct Row {
    u32 team, member;
    u64 index;
    i64 len;

    INLINE Row(const Rows& rows)
        : team(u32(rows.team)),
          member(threadIdx.x % team),
          index(u64(blockIdx.x) * (THREADS / team) + threadIdx.x / team),
          len(rows.len) {}

    INLINE u64 teams() const { return u64(gridDim.x) * (THREADS / team); }

    // A long row's first pack starts before it, so that the others are aligned whatever its length.
    INLINE i64 first() const {
        return i64(member) * WIDTH - (team == WARP ? 0 : i64(index * len % WIDTH));
    }

    INLINE bool has(i64 position) const { return u64(position) < u64(len); }

    INLINE Values read(const T* tensor, i64 at, W filler = 0) const {
        return read_pack(tensor + index * len, len, at, filler);
    }

    INLINE void write(T* tensor, i64 at, const Values& values) const {
        write_pack(tensor + index * len, len, at, values);
    }

    template <bool LARGEST> INLINE W combine(W value) const {
        __shared__ W of_warp[THREADS / WARP];
        const auto both = [](W a, W b) { return LARGEST ? fmax(a, b) : a + b; };
#pragma unroll
        for (u32 reach = WARP / 2; reach > 0; reach /= 2) {
            value = both(value, shuffle(value, threadIdx.x ^ reach));
        }
        if (team == WARP) return value;
        if (member % WARP == 0) of_warp[member / WARP] = value;
        __syncthreads();
        value = of_warp[0];
#pragma unroll
        for (u32 warp = 1; warp < THREADS / WARP; warp++) value = both(value, of_warp[warp]);
        __syncthreads();
        return value;
    }

    // The sum over the row of `terms(at)`, which gives a pack. A thread adds its packs in `f64`,
    // because it may have any number of them.
    template <class Terms> INLINE W sum(Terms terms) const {
        f64 total = 0;
        FOR_EACH_PACK(at, *this) {
            const Values values = terms(at);
            W part = 0;
            FOR_EACH_ELEMENT(i) part += has(at + i) ? values.at[i] : W(0);
            total += part;
        }
        return combine<false>(W(total));
    }

    // In one pass over `packs(at)`, which fills up with minus infinity.
    template <class Packs> INLINE Powers powers(Packs packs) const {
        const auto finite = [](W peak) { return peak == minus_infinity() ? W(0) : peak; };
        W own = minus_infinity();
        f64 total = 0;
        FOR_EACH_PACK(at, *this) {
            const Values x = packs(at);
            W peak = own, part = 0;
            FOR_EACH_ELEMENT(i) peak = fmax(peak, x.at[i]);
            if (peak != own) total *= exp(own - peak);
            own = peak;
            FOR_EACH_ELEMENT(i) part += exp(x.at[i] - finite(own));
            total += part;
        }
        const W peak = combine<true>(own);
        return {peak, combine<false>(W(total) * exp(own - finite(peak)))};
    }
};
