//! The position of the first maximum or minimum along one axis. NaN wins.

use std::hint::select_unpredictable;
use std::ops::Add;

use cantus_runtime::DType;
use cantus_runtime::op::Reduction;

use crate::number::{exceeds, larger};
use crate::simd::prefetch;
use crate::strided::{Ptr, Strided, split_off};
use crate::walk::{Axis, pieces};
use crate::{copy, parallel};

/// The most lanes that are searched together, when they are closer than a lane's own elements.
const ABREAST: usize = 128;

/// How many steps along those lanes are prefetched. The processor does not foresee such short pieces of rows.
const AHEAD: usize = 8;

/// The elements of a dense lane that are looked at together.
const PIECE: usize = 64;

/// Flipping some bits of each element turns a minimum into a maximum, and an unsigned order into a signed one.
pub fn run(reduction: Reduction, axis: usize, input: Strided, output: Strided) {
    let (dtype, is_min) = (input.dtype, reduction == Reduction::ArgMin);
    let sign = 1u64 << (8 * dtype.size() - 1);
    let flip = match dtype.is_float() {
        true => sign * u64::from(is_min),
        false => (u64::MAX * u64::from(is_min)) ^ (sign * u64::from(dtype.is_unsigned())),
    };
    macro_rules! search {
        ($Bits:ty, $value:expr) => {
            search(axis, input, output, move |bits: $Bits| $value(bits ^ flip as $Bits))
        };
    }
    // Half types compare slowly. These numbers have their order and their NaNs.
    let like_bf16 = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    let like_f16 = move |bits: u16| like_bf16(if bits & 0x7fff > 0x7c00 { 0x7fff } else { bits });
    match (dtype, dtype.size()) {
        (DType::BF16, _) => search!(u16, like_bf16),
        (DType::F16, _) => search!(u16, like_f16),
        // The commonest search is spared the flip.
        (DType::F32, _) if !is_min => search(axis, input, output, |x: f32| x),
        (DType::F32, _) => search!(u32, f32::from_bits),
        (DType::F64, _) => search!(u64, f64::from_bits),
        (_, 1) => search!(u8, u8::cast_signed),
        (_, 2) => search!(u16, u16::cast_signed),
        (_, 4) => search!(u32, u32::cast_signed),
        _ => search!(u64, u64::cast_signed),
    }
}

/// Finds the largest `value`. No branch depends on a single element, since a short lane would mispredict most.
fn search<S: Copy + Default, T: Copy + Default + PartialOrd + Add<Output = T>>(
    axis: usize,
    input: Strided,
    output: Strided,
    value: impl Fn(S) -> T + Sync,
) {
    let (along, lanes) = split_off([input], axis);
    let ([down], [across], size) = (along.steps, lanes.cols.steps, size_of::<S>() as isize);
    let together = lanes.cols.len > 1
        && across.unsigned_abs() < down.unsigned_abs()
        && i32::try_from(along.len).is_ok();
    let pack = copy::mover(size_of::<S>());
    parallel::split(lanes.len(), 2 * along.len, if together { 32 } else { 1 }, &|range| {
        let (mut leaders, mut places) = ([T::default(); ABREAST], [0; ABREAST]);
        let mut packed = [S::default(); ABREAST];
        lanes.runs(range, |run| {
            // SAFETY: the output has one `i64` for each lane, and chunks are disjoint.
            let positions = unsafe { output.at.skip(8 * run.start).slice_mut::<i64>(run.len) };
            let start = |lane| input.at.step(run.offsets[0]).nth(lane, across);
            if together {
                for group in pieces(0..run.len, ABREAST) {
                    let (leaders, places) =
                        (&mut leaders[..group.len()], &mut places[..group.len()]);
                    places.fill(0);
                    for i in 0..along.len {
                        let (first, packed) =
                            (start(group.start).nth(i, down), &mut packed[..group.len()]);
                        // SAFETY: these are the group's elements at a position on the axis.
                        let row: &[S] = unsafe {
                            if across == size {
                                let (soon, bytes) = (first.nth(AHEAD, down), size_of_val(packed));
                                (0..bytes).step_by(64).for_each(|at| prefetch(soon.skip(at)));
                                first.slice(group.len())
                            } else {
                                let cols = Axis { len: packed.len(), steps: [size, across] };
                                pack(Ptr::new(packed.as_mut_ptr()), first, Axis::UNIT, cols);
                                packed
                            }
                        };
                        if i == 0 {
                            leaders
                                .iter_mut()
                                .zip(row)
                                .for_each(|(leader, &own)| *leader = value(own));
                        }
                        for ((leader, place), &own) in leaders.iter_mut().zip(&mut *places).zip(row)
                        {
                            *place = i32::max(
                                *place,
                                i as i32 & -i32::from(exceeds(value(own), *leader)),
                            );
                            *leader = larger(*leader, value(own));
                        }
                    }
                    positions[group]
                        .iter_mut()
                        .zip(places)
                        .for_each(|(own, place)| *own = (*place).into());
                }
                return;
            }
            for (lane, position) in positions.iter_mut().enumerate() {
                // SAFETY: it is called with a position on the axis.
                let read = |i| value(unsafe { start(lane).nth(i, down).read() });
                let (mut leader, mut place) = (read(0), 0);
                for piece in pieces(1..along.len, PIECE) {
                    // Few pieces have a new leader, and looking for any vectorises.
                    if piece.len() == PIECE && down == size {
                        // SAFETY: the piece is in the lane.
                        let all = unsafe { start(lane).nth(piece.start, down).slice::<S>(PIECE) };
                        if !all.iter().fold(false, |any, &own| any | exceeds(value(own), leader)) {
                            continue;
                        }
                    }
                    for i in piece {
                        place = select_unpredictable(exceeds(read(i), leader), i, place);
                        leader = larger(leader, read(i));
                    }
                }
                *position = place as i64;
            }
        });
    });
}
