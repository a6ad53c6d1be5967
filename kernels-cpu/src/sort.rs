//! The positions that sort an axis.
//!
//! Each element becomes one integer: a key that orders like its value, above its position. No two are
//! equal, so a sort that is unstable, and allocates nothing, gives the stable order.

use std::ops::Range;

use cantus_runtime::{Allocator, Result, bf16, f16};

use crate::number::with_ordered;
use crate::parallel;
use crate::scratch::Scratch;
use crate::strided::{Ptr, Strided, split_off};
use crate::walk::{Axis, Walk};

/// A value with an unsigned key of its own width. All NaNs share the largest, and both zeros one.
trait Keyed: Copy {
    fn key(self) -> u64;
}

macro_rules! keyed {
    ($($type:ty),* => |$x:ident| $key:expr) => {$(
        impl Keyed for $type {
            fn key(self) -> u64 {
                let $x = self;
                $key
            }
        }
    )*};
}

keyed!(u8, u16, u32, u64 => |x| x as _);
keyed!(i8, i16, i32, i64 => |x| x.abs_diff(Self::MIN) as _);
keyed!(f16, bf16, f32, f64 => |x| {
    let sign = 1u64 << (8 * size_of::<Self>() - 1);
    let magnitude = u128::from(x.to_bits()) as u64 & (sign - 1);
    match (x.is_nan(), x.is_sign_negative()) {
        (true, _) => sign | (sign - 1),
        (_, true) => sign - magnitude,
        (_, false) => sign + magnitude,
    }
});

/// # Safety
/// A `T` lies at `at`.
unsafe fn key_at<T: Keyed>(at: Ptr) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { at.read::<T>() }.key()
}

/// A key in the upper half, and a position in the lower.
trait Entry: Ord + Copy {
    fn new(key: u64, position: usize) -> Self;
    fn position(self) -> i64;
}

impl Entry for u64 {
    fn new(key: u64, position: usize) -> Self {
        key << 32 | position as u64
    }

    fn position(self) -> i64 {
        (self as u32).into()
    }
}

impl Entry for u128 {
    fn new(key: u64, position: usize) -> Self {
        u128::from(key) << 64 | position as u128
    }

    fn position(self) -> i64 {
        self as i64
    }
}

struct Sorter {
    input: Ptr,
    output: Ptr,
    along: Axis<2>,
    lanes: Walk<2>,
    key_at: unsafe fn(Ptr) -> u64,
    /// All ones to reverse the keys, which leaves equal elements in their order.
    flip: u64,
}

pub fn run(
    axis: usize,
    descending: bool,
    input: Strided,
    output: Strided,
    scratch: &'static Allocator,
) -> Result<()> {
    let (along, lanes) = split_off([input, output], axis);
    let key_at = with_ordered!(input.dtype, T => key_at::<T> as _);
    let flip = if descending { u64::MAX } else { 0 };
    let sorter = Sorter { input: input.at, output: output.at, along, lanes, key_at, flip };
    let narrow = input.size() <= 4 && u32::try_from(along.len).is_ok();
    parallel::try_split(
        sorter.lanes.len(),
        along.len.saturating_mul(64),
        1,
        &|range| match narrow {
            true => sorter.sort::<u64>(range, scratch),
            false => sorter.sort::<u128>(range, scratch),
        },
    )
}

impl Sorter {
    fn sort<E: Entry>(&self, lanes: Range<usize>, scratch: &'static Allocator) -> Result<()> {
        let Axis { len, steps: [from_step, to_step] } = self.along;
        let memory = Scratch::new(len, size_of::<E>(), scratch)?;
        // SAFETY: the block is ours and large enough, and any bytes make an integer.
        let entries = unsafe { memory.at().slice_mut::<E>(len) };
        for lane in lanes {
            let [from, to] = self.lanes.offsets(lane);
            for (i, entry) in entries.iter_mut().enumerate() {
                // SAFETY: the element is in the lane, and `key_at` is for its dtype.
                let key = unsafe { (self.key_at)(self.input.step(from).nth(i, from_step)) };
                *entry = E::new(key ^ self.flip, i);
            }
            entries.sort_unstable();
            for (i, entry) in entries.iter().enumerate() {
                // SAFETY: the element is in the lane, which is this thread's alone.
                unsafe { self.output.step(to).nth(i, to_step).write(entry.position()) };
            }
        }
        Ok(())
    }
}
