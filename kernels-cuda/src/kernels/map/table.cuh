// What a generated kernel that updates many tensors is written in.
//
// Each tensor is cut into chunks, which are numbered through the whole table. States are packed. An
// operand is a matrix with any steps, whose elements in row-major order are those of the states.

constexpr u64 CHUNK = u64(ROUNDS) * THREADS * WIDTH;
constexpr int OPERANDS = INPUTS > STATES ? INPUTS - STATES : 1;

struct Entry {
    u64 first_chunk, len;
    Divisor columns;
    char* inputs[INPUTS];
    struct { i64 column, row; } steps[OPERANDS];
};

struct Params {
    // Null if the kernel always runs.
    const bool* condition;
    u64 chunks, entries;
    u64 constants[CONSTANT_WORDS];
    Entry table[CAPACITY];
};

template <class T> INLINE T constant(const Params& p, int word) {
    return unpack<T>(p.constants[word], p.constants[word + 1]);
}

INLINE Entry entry_of(const Params& p, u64 chunk) {
    u32 low = 0, high = u32(p.entries);
    while (high - low > 1) {
        const u32 middle = (low + high) / 2;
        if (p.table[middle].first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return p.table[low];
}

// A thread's way through the packs of one chunk. A short pack is filled up with its first element.
struct Cursor {
    u64 first, end;

    INLINE Cursor(const Entry& entry, u64 chunk) {
        const u64 start = (chunk - entry.first_chunk) * CHUNK;
        first = start + threadIdx.x * WIDTH;
        end = least(start + CHUNK, entry.len);
    }

    INLINE bool has_pack() const { return first < end; }
    INLINE void advance() { first += THREADS * WIDTH; }
    INLINE bool is_whole() const { return first + WIDTH <= end; }
    INLINE u64 position(int i) const { return first + i < end ? first + i : first; }

    template <class T> INLINE Pack<T, WIDTH> aligned(const Entry& entry, int input) const {
        if (is_whole()) return load<Pack<T, WIDTH>>(entry.inputs[input] + first * sizeof(T));
        Pack<T, WIDTH> values;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            values.at[i] = load<T>(entry.inputs[input] + position(i) * sizeof(T));
        }
        return values;
    }

    template <class T> INLINE Pack<T, WIDTH> stepped(const Entry& entry, int input) const {
        const auto steps = entry.steps[input - STATES];
        const bool is_packed = entry.columns.value == entry.len && steps.column == i64(sizeof(T));
        if (is_packed && u64(entry.inputs[input]) % sizeof(Pack<T, WIDTH>) == 0) {
            return aligned<T>(entry, input);
        }
        Pack<T, WIDTH> values;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            const u64 row = entry.columns.quotient(position(i));
            const u64 column = position(i) - row * entry.columns.value;
            const i64 offset = i64(row) * steps.row + i64(column) * steps.column;
            values.at[i] = load<T>(entry.inputs[input] + offset);
        }
        return values;
    }

    template <class T> INLINE void put(char* state, const Pack<T, WIDTH>& values) const {
        if (is_whole()) return store(state + first * sizeof(T), values);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            if (first + i < end) store(state + (first + i) * sizeof(T), values.at[i]);
        }
    }
};
