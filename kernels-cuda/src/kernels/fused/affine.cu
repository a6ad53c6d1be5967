// The gradients of a norm's weight and bias, summed over each band of rows. A thread takes one pack of
// columns in one band.

struct Params {
    u64 rows, len, tasks;
    Divisor packs;
    const T* x;
    const W* stats;
    const T* dy;
    // Either may be null.
    W* of_weight;
    W* of_bias;
};

KERNEL kernel(const Params p) {
    FOR_EACH(task, p.tasks) {
        const u64 band = p.packs.quotient(task), end = least((band + 1) * BAND, p.rows);
        const i64 at = (task - band * p.packs.value) * WIDTH;
        Values of_weight = {}, of_bias = {};
        for (u64 row = band * BAND; row < end; row++) {
            const Values x = read_pack(p.x + row * p.len, p.len, at, 0);
            const Values dy = read_pack(p.dy + row * p.len, p.len, at, 0);
            const W mean = p.stats[2 * row], rstd = p.stats[2 * row + 1];
            FOR_EACH_ELEMENT(i) {
                of_weight.at[i] += (x.at[i] - mean) * rstd * dy.at[i];
                of_bias.at[i] += dy.at[i];
            }
        }
        if (p.of_weight) write_pack(p.of_weight + band * p.len, p.len, at, of_weight);
        if (p.of_bias) write_pack(p.of_bias + band * p.len, p.len, at, of_bias);
    }
}
