// A block takes one part of a square tile of sums, and moves slabs of both factors through shared
// memory. Its threads form a square too, and each holds `SHARE` by `SHARE` sums in registers.

constexpr u32 SIDE = 16;
constexpr u32 SHARE = 4;
constexpr u32 TILE = SIDE * SHARE;

// Rows or columns `j + SIDE * i` lie together in `[k][j]`, so that a thread reads its own at once.
// The spare entry spreads successive `k` over the banks.
struct alignas(16) Share { Value at[SHARE]; };
using Slab = Share[SIDE][SIDE + 1];

// What a thread brings into a slab: one depth of one share.
struct Duty {
    u32 k, j;

    INLINE explicit Duty(bool runs_deep)
        : k(runs_deep ? threadIdx.x % SIDE : threadIdx.x / SIDE),
          j(runs_deep ? threadIdx.x / SIDE : threadIdx.x % SIDE) {}
};

KERNEL kernel(const Params p) {
    __shared__ Slab left_slab;
    __shared__ Slab right_slab;
    const Duty left(p.left_runs_deep), right(p.right_runs_deep);
    const u32 y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
    const u64 down = (p.rows.len + TILE - 1) / TILE, across = (p.cols.len + TILE - 1) / TILE;

    FOR_EACH_BLOCK(task, p.parts * p.batch.len * down * across) {
        const u64 first_row = task % down * TILE, first_col = task / down % across * TILE;
        const u64 matrix = task / down / across, part = matrix / p.batch.len;
        const Batch batch = p.batch.at(matrix % p.batch.len);

        // Beyond the edge the last line is read again, into sums that are never written.
        Row rows[SHARE];
        Col cols[SHARE];
#pragma unroll
        for (u32 i = 0; i < SHARE; i++) {
            rows[i] = p.rows.at(least(first_row + left.j + SIDE * i, p.rows.len - 1));
            cols[i] = p.cols.at(least(first_col + right.j + SIDE * i, p.cols.len - 1));
        }

        Share sums[SHARE] = {};
        const u64 end = least((part + 1) * p.part_len, p.depth.len);
        for (u64 first = part * p.part_len; first < end; first += SIDE) {
            Share from_left = {}, from_right = {};
            if (first + left.k < end) {
                const Depth depth = p.depth.at(first + left.k);
#pragma unroll
                for (u32 i = 0; i < SHARE; i++) from_left.at[i] = left_at(p, batch, rows[i], depth);
            }
            if (first + right.k < end) {
                const Depth depth = p.depth.at(first + right.k);
#pragma unroll
                for (u32 i = 0; i < SHARE; i++) {
                    read_right(p, batch, cols[i], depth, from_right.at[i]);
                }
            }
            __syncthreads();
            left_slab[left.k][left.j] = from_left;
            right_slab[right.k][right.j] = from_right;
            __syncthreads();

#pragma unroll 8
            for (u32 k = 0; k < SIDE; k++) {
                const Share a = left_slab[k][y], b = right_slab[k][x];
#pragma unroll
                for (u32 i = 0; i < SHARE; i++) {
#pragma unroll
                    for (u32 j = 0; j < SHARE; j++) {
                        sums[i].at[j] = multiply_add(a.at[i], b.at[j], sums[i].at[j]);
                    }
                }
            }
        }

#pragma unroll
        for (u32 j = 0; j < SHARE; j++) {
            const u64 col = first_col + x + SIDE * j;
            if (col >= p.cols.len) continue;
            const i64 offset = batch[0] + p.cols.at(col)[0];
#pragma unroll
            for (u32 i = 0; i < SHARE; i++) {
                const u64 row = first_row + y + SIDE * i;
                if (row < p.rows.len) put(p, offset + p.rows.at(row)[0], part, sums[i].at[j]);
            }
        }
    }
}
