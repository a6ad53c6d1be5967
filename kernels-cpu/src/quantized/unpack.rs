//! What the bytes of each format mean. Every value is exact in `f32`, or rounded once.

use cantus_runtime::op::BlockFormat::{self, *};

use super::lanes::{GROUP, Lanes};
use crate::strided::Ptr;

/// Repeats `body` with a constant, so that all shifts and offsets are known.
macro_rules! unrolled {
    ($i:ident in [$($value:literal)*] $body:block) => {{$({
        let $i: usize = $value;
        $body
    })*}};
}

pub(super) use unrolled;

/// Runs `body` for the eight groups of a long block.
macro_rules! each_group {
    ($i:ident $body:block) => {
        if const { V::UNROLLS } { unrolled!($i in [0 1 2 3 4 5 6 7] $body) } else { for $i in 0..8usize $body }
    };
}

/// The six-bit scale and minimum of one of the eight groups of a block, from their twelve bytes.
#[inline(always)]
fn six_bits(bytes: [u8; 12], part: usize) -> [u8; 2] {
    match part {
        0..4 => [bytes[part] & 63, bytes[part + 4] & 63],
        _ => [
            bytes[part + 4] & 15 | bytes[part - 4] >> 6 << 4,
            bytes[part + 4] >> 4 | bytes[part] >> 6 << 4,
        ],
    }
}

/// Some values of a block.
pub enum Values<V: Lanes> {
    /// A group: whole numbers below 2¹³, their scale, and what is then added.
    Scaled(V::Words, V::Floats, Option<V::Floats>),
    Plain(V::Floats),
}

/// Gives `take` the values of the block at `at`, in order, each after the position of its first.
///
/// # Safety
/// The block is there, and so are the instructions of `V`.
#[inline(always)]
pub unsafe fn unpack<V: Lanes>(
    format: BlockFormat,
    at: Ptr,
    mut take: impl FnMut(usize, Values<V>),
) {
    use Values::{Plain, Scaled};
    // SAFETY: every offset is within a block of its format.
    unsafe {
        match format {
            F16 | BF16 => {
                for first in (0..format.values() / V::LANES).map(|i| i * V::LANES) {
                    take(
                        first,
                        Plain(if format == F16 {
                            V::f16s(at.skip(2 * first))
                        } else {
                            V::bf16s(at.skip(2 * first))
                        }),
                    );
                }
            }
            Q8_0 => take(0, Scaled(V::signed_bytes(at.skip(2)), V::scale(at), None)),
            // The scale, perhaps an offset, perhaps four bytes of fifth bits, and 16 of nibbles.
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => {
                let low = V::nibbles(at.skip(format.bytes() - 16));
                let whole = match format {
                    Q4_0 => V::plus(low, V::halves([-8; 2])),
                    Q4_1 => low,
                    Q5_0 => V::plus(low, V::clear_bits(at.skip(2))),
                    _ => V::plus(V::plus(low, V::halves([16; 2])), V::clear_bits(at.skip(4))),
                };
                let offset =
                    if matches!(format, Q4_1 | Q5_1) { Some(V::scale(at.skip(2))) } else { None };
                take(0, Scaled(whole, V::scale(at), offset));
            }
            // Two factors, the groups' scales and minima, perhaps 32 bytes of fifth bits, and 32 bytes for two groups.
            Q4_K | Q5_K => {
                let (scale, lowering) =
                    (V::scale(at), V::mul(V::scale(at.skip(2)), V::splat(-1.0)));
                each_group!(group {
                    let [own, least] = six_bits(at.skip(4).read(), group);
                    let low = V::bits(at.skip(format.bytes() - 128 + group / 2 * GROUP), group as i16 % 2 * 4, 4, 0);
                    let whole = if format == Q5_K { V::plus(low, V::bits(at.skip(16), group as i16, 1, 4)) } else { low };
                    let offset = V::mul(lowering, V::splat(least.into()));
                    take(GROUP * group, Scaled(V::times(whole, V::halves([own.into(); 2])), scale, Some(offset)))
                });
            }
            // 128 bytes of low bits, 64 of high ones, a signed scale for every 16 values, and their factor.
            Q6_K => {
                let scale = V::scale(at.skip(208));
                each_group!(group {
                    let (half, quarter) = (group / 4, group as i16 % 4);
                    let low = V::bits(at.skip(64 * half + group % 2 * GROUP), quarter / 2 * 4, 4, 0);
                    let high = V::plus(V::bits(at.skip(128 + GROUP * half), 2 * quarter, 2, 4), V::halves([-32; 2]));
                    let [first, second] = at.skip(192 + 2 * group).read::<[i8; 2]>();
                    take(GROUP * group, Scaled(V::times(V::plus(low, high), V::halves([first.into(), second.into()])), scale, None))
                });
            }
            _ => unreachable!("every format is listed"),
        }
    }
}
