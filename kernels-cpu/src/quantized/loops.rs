//! The loops over blocks, compiled for each format and instruction set.

use cantus_runtime::op::BlockFormat;

use super::lanes::{GROUP, Lanes, Portable};
use super::rounded::Rounded;
use super::unpack::{Values, unpack};
use crate::matmul::Matrix;
use crate::simd::prefetch;
use crate::strided::Ptr;

/// How far ahead of their use weights are asked for, over all the streams that are read together.
const AHEAD: usize = 4096;

/// Goes through the rows of `blocks`, `W` at a time, as `W` streams that lie far apart. Memory serves several streams
/// faster than one. Past the end, the last row repeats.
#[inline(always)]
pub fn in_streams<const W: usize>(blocks: Matrix) -> impl Iterator<Item = [usize; W]> {
    let len = blocks.rows.div_ceil(W);
    let rows =
        move |at: usize| std::array::from_fn(|stream| (at + stream * len).min(blocks.rows - 1));
    for row in rows(0) {
        (0..AHEAD / W).step_by(64).for_each(|at| prefetch(blocks.element(row, 0).skip(at)));
    }
    (0..len).map(rows)
}

/// Asks for the block that each of `W` streams will soon come to.
#[inline(always)]
pub fn look_ahead<const W: usize>(format: BlockFormat, blocks: [Ptr; W]) {
    for block in blocks {
        (0..format.bytes()).step_by(64).for_each(|at| prefetch(block.skip(AHEAD / W + at)));
    }
}

/// What to do with a matrix of blocks. All matrices have dense rows, and the others are of `f32`.
#[derive(Clone, Copy)]
pub enum Task {
    /// Writes their values here.
    Unpack(Ptr),
    /// Sets `y` to `x` times their transpose. For quantised ones, the elements of `x` are [`Rounded`].
    Dots { x: Matrix, y: Matrix },
}

/// # Safety
/// The operands are live and fit each other, `blocks` is packed and not empty, and the result is the caller's own.
pub unsafe fn run(format: BlockFormat, blocks: Matrix, task: Task) {
    macro_rules! for_formats {
        ($($name:ident)*) => {
            match format {
                // SAFETY: the caller's promise.
                $(BlockFormat::$name => unsafe { widest::<{ BlockFormat::$name as usize }>(blocks, task) },)*
                _ => unreachable!("every format is listed"),
            }
        };
    }
    for_formats!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K F16 BF16)
}

unsafe fn widest<const FORMAT: usize>(blocks: Matrix, task: Task) {
    #[cfg(target_arch = "x86_64")]
    {
        use super::lanes::x86::{Avx2, Avx512};
        use crate::simd::{Instructions, instructions};

        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        unsafe fn avx512<const FORMAT: usize>(blocks: Matrix, task: Task) {
            // SAFETY: the caller's promise.
            unsafe { compiled::<Avx512, FORMAT>(blocks, task, true) }
        }

        #[target_feature(enable = "avx2,fma,f16c")]
        unsafe fn avx2<const FORMAT: usize>(blocks: Matrix, task: Task) {
            // One row of integers has loops of its own.
            let is_plain =
                const { matches!(BlockFormat::ALL[FORMAT], BlockFormat::F16 | BlockFormat::BF16) };
            // SAFETY: the caller's promise.
            unsafe { compiled::<Avx2, FORMAT>(blocks, task, is_plain) }
        }

        match instructions() {
            // SAFETY: the caller's promise, and the processor has them.
            Instructions::Avx512 => return unsafe { avx512::<FORMAT>(blocks, task) },
            // SAFETY: the same.
            Instructions::Avx2 => return unsafe { avx2::<FORMAT>(blocks, task) },
            Instructions::Portable => {}
        }
    }
    // SAFETY: the caller's promise.
    unsafe { compiled::<Portable, FORMAT>(blocks, task, true) }
}

/// `single` tells whether to compile loops for a single row.
#[inline(always)]
unsafe fn compiled<V: Lanes, const FORMAT: usize>(blocks: Matrix, task: Task, single: bool) {
    let format = const { BlockFormat::ALL[FORMAT] };
    // SAFETY: the caller's promise.
    unsafe {
        match task {
            Task::Unpack(to) => {
                (0..AHEAD).step_by(64).for_each(|at| prefetch(blocks.at.skip(at)));
                for block in 0..blocks.rows * blocks.cols {
                    let (from, to) = (
                        blocks.at.skip(block * format.bytes()),
                        to.skip(block * format.values() * size_of::<f32>()),
                    );
                    prefetch(from.skip(AHEAD));
                    unpack::<V>(
                        format,
                        from,
                        #[inline(always)]
                        |at, values| {
                            let place =
                                |part: usize| to.skip((at + part * V::LANES) * size_of::<f32>());
                            match values {
                                Values::Plain(values) => V::store(place(0), values),
                                Values::Scaled(whole, scale, offset) => {
                                    for part in 0..GROUP / V::LANES {
                                        let own = V::floats(whole, part);
                                        V::store(
                                            place(part),
                                            if let Some(offset) = offset {
                                                V::mul_add(own, scale, offset)
                                            } else {
                                                V::mul(own, scale)
                                            },
                                        );
                                    }
                                }
                            }
                        },
                    );
                }
            }
            // A long block has enough other work to hide the latency of its sum.
            Task::Dots { x, y }
                if single && x.rows == 1 && (format.values() > 64 || !V::UNROLLS) =>
            {
                dots::<V, 1, 1>(format, blocks, x, y)
            }
            Task::Dots { x, y } if single && x.rows == 1 => dots::<V, 1, 4>(format, blocks, x, y),
            Task::Dots { x, y } => dots::<V, 4, 1>(format, blocks, x, y),
        }
    }
}

/// Takes `R` rows of `x` and `W` of the blocks at a time. Past the end of either, it repeats the last.
#[inline(always)]
unsafe fn dots<V: Lanes, const R: usize, const W: usize>(
    format: BlockFormat,
    blocks: Matrix,
    x: Matrix,
    y: Matrix,
) {
    for columns in in_streams::<W>(blocks) {
        let weights = columns.map(|column| blocks.element(column, 0));
        for top in (0..x.rows).step_by(R) {
            let rows: [usize; R] = std::array::from_fn(|r| (top + r).min(x.rows - 1));
            let inputs = rows.map(|row| x.element(row, 0));
            // SAFETY: these are rows of the caller's matrices.
            unsafe {
                let mut sums = [[V::splat(0.0); R]; W];
                for block in 0..blocks.cols {
                    let weights = weights.map(|row| row.skip(block * format.bytes()));
                    look_ahead(format, weights);
                    for (&weight, sums) in weights.iter().zip(&mut sums) {
                        unpack::<V>(
                            format,
                            weight,
                            #[inline(always)]
                            |at, values| {
                                for (input, sum) in inputs.iter().zip(sums.iter_mut()) {
                                    *sum = add_product(
                                        &values,
                                        *input,
                                        block * format.values() + at,
                                        *sum,
                                    );
                                }
                            },
                        );
                    }
                }
                for (column, sums) in columns.into_iter().zip(sums) {
                    for (row, sum) in rows.into_iter().zip(sums) {
                        y.element(row, column).write(V::sum(sum));
                    }
                }
            }
        }
    }
}

/// Adds the product of `values` with those of a `row` of `x` from position `at` on.
#[inline(always)]
unsafe fn add_product<V: Lanes>(
    values: &Values<V>,
    row: Ptr,
    at: usize,
    sum: V::Floats,
) -> V::Floats {
    // SAFETY: the caller's promise.
    unsafe {
        match *values {
            Values::Plain(values) => {
                V::mul_add(values, V::load(row.skip(at * size_of::<f32>())), sum)
            }
            Values::Scaled(whole, scale, offset) => {
                let group = &*row.cast::<Rounded>().add(at / GROUP);
                let (dot, scale) =
                    (V::dot(whole, Ptr::new(group)), V::mul(scale, V::splat(group.scale)));
                let Some(offset) = offset else { return V::mul_add(dot, scale, sum) };
                // Every lane adds its share of the offset's term.
                let share = V::mul(offset, V::splat(group.sum / V::LANES as f32));
                V::add(V::mul_add(dot, scale, share), sum)
            }
        }
    }
}
