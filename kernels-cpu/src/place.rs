//! Writes tensors into windows of one tensor, one window after another.

use cantus_runtime::op::{Place, Write};
use cantus_runtime::{Allocator, DType, Layout, Result, Span, View};
use smallvec::SmallVec;

use crate::copy::{self, BlockFn};
use crate::number::{Number, larger, with_float, with_number};
use crate::parallel;
use crate::simd::vectorized;
use crate::strided::{Ptr, Restrided, Strided, Word};
use crate::walk::Axis;
use crate::widen::widened;

/// A thread's share has at least this many elements for each window, which pays for setting out to walk it.
const PER_WINDOW: usize = 4096;

pub fn run(
    place: &Place,
    inputs: &[Strided],
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    match place.write {
        Write::Set => write_all(place, inputs, output),
        Write::Add | Write::Max => {
            widened(inputs, output, scratch, &|ins, out| write_all(place, ins, out))
        }
    }
}

fn write_all(place: &Place, inputs: &[Strided], output: Strided) -> Result<()> {
    let (base, parts) = inputs.split_at(place.has_base.into());
    // Windows that are set do not overlap, so their sizes tell whether any element is left over.
    let placed: usize = parts.iter().map(Strided::len).sum();
    let covered = place.write == Write::Set && placed == output.len();
    let (whole, write) = (Layout::packed(output.shape)?, writer(place.write, output.dtype));
    let window =
        |view: &View| Ok(view.apply(&whole)?.expect("only a reshape can fail to be a view"));
    let windows = place.windows.iter().map(window).collect::<Result<SmallVec<[Layout; 4]>>>()?;
    let write_share = |own: &dyn Fn(Strided) -> Restrided| {
        match base {
            _ if covered => {}
            [base] => copy::run(own(*base).strided(), own(output).strided()),
            _ => copy::fill(Word::default().source(), own(output).strided()),
        }
        for (&part, window) in parts.iter().zip(&windows) {
            let window = Strided::within(output.at, window, output.dtype);
            copy::combine(own(part).strided(), own(window).strided(), write);
        }
    };
    match shared_axis(place).filter(|_| output.len() > 0) {
        None => write_share(&|x| x.owned()),
        Some(axis) => {
            let len = output.shape[axis];
            let is_begun = covered || base.first().is_some_and(|base| base.at == output.at);
            let each = ((placed + if is_begun { 0 } else { output.len() }) / len).max(1);
            let align = (PER_WINDOW * (parts.len() + 1)).div_ceil(each);
            parallel::split(len, each * output.size().div_ceil(4), align, &|range| {
                write_share(&|x| x.narrowed(axis, range.clone()));
            });
        }
    }
    Ok(())
}

/// A leading axis that all windows span, and that divides evenly among the threads. Each thread then writes all
/// windows of its own stretches, so no cache line passes between cores.
fn shared_axis(place: &Place) -> Option<usize> {
    let spans = |window: &View, axis: usize| {
        let whole = Span::run(0, place.shape[axis]);
        matches!(window, View::Slice(spans) if spans[axis] == whole)
    };
    let threads = parallel::threads();
    (0..place.shape.len())
        .take_while(|&axis| place.windows.iter().all(|window| spans(window, axis)))
        .find(|&axis| place.shape[axis].is_multiple_of(threads) || place.shape[axis] >= 8 * threads)
}

/// The function that writes rectangles of `dtype`. Half types are widened, unless they are only set.
pub fn writer(write: Write, dtype: DType) -> BlockFn {
    match (write, dtype) {
        (Write::Set, _) => copy::mover(dtype.size()),
        // SAFETY: the closure is a `BlockFn`, and passes on its caller's promise.
        (Write::Add, DType::Bool) => |to, from, rows, cols| unsafe {
            merge(to, from, rows, cols, |a: u8, b| a | b);
        },
        // SAFETY: as above.
        (Write::Add, _) => with_number!(dtype, T => |to, from, rows, cols| unsafe {
            merge(to, from, rows, cols, T::plus);
        }),
        // SAFETY: as above.
        (Write::Max, DType::I64) => |to, from, rows, cols| unsafe {
            merge(to, from, rows, cols, i64::max);
        },
        // SAFETY: as above.
        (Write::Max, _) => with_float!(dtype, T => |to, from, rows, cols| unsafe {
            merge(to, from, rows, cols, larger::<T>);
        }),
    }
}

/// # Safety
/// That of [`BlockFn`].
#[inline(always)]
unsafe fn merge<T: Copy>(
    to: Ptr,
    from: Ptr,
    rows: Axis<2>,
    cols: Axis<2>,
    add: impl Fn(T, T) -> T,
) {
    vectorized(
        #[inline(always)]
        || {
            for i in 0..rows.len {
                let (to, from) = (to.nth(i, rows.steps[0]), from.nth(i, rows.steps[1]));
                // SAFETY: the row is in both rectangles.
                unsafe {
                    if cols.steps == [size_of::<T>() as isize; 2] {
                        for (a, &b) in to.slice_mut(cols.len).iter_mut().zip(from.slice(cols.len)) {
                            *a = add(*a, b);
                        }
                        continue;
                    }
                    for j in 0..cols.len {
                        let to = to.nth(j, cols.steps[0]);
                        to.write(add(to.read(), from.nth(j, cols.steps[1]).read()));
                    }
                }
            }
        },
    );
}
