//! Printing tensors.

use std::fmt::{self, Write};

use super::{Valid, op};
use crate::{Result, Scalar, Tensor, c128};

/// Tensors with more elements show only the ends of their long axes.
const SHOWN_IN_FULL: usize = 1000;
const EDGE: usize = 3;
/// With many axes even the ends are too much.
const MOST_SHOWN: usize = 10_000;
/// After the point. No `f64` has more, and Rust panics at a column wider than 65,535.
const MOST_DIGITS: usize = 1074;

/// For each axis, its shown length and whether its middle is left out.
type Axes = [(usize, bool)];

/// The texts of the elements that are shown, if there are values to show.
fn cells(x: Valid<'_>, axes: &Axes, precision: usize) -> Result<Option<Vec<String>>> {
    let count = axes.iter().map(|axis| axis.0).product::<usize>();
    if count > MOST_SHOWN || !x.device().0.has_data() || x.value().array().is_err() {
        return Ok(None);
    }
    let mut shown = x.detach();
    for axis in (0..x.rank()).filter(|&axis| axes[axis].1) {
        shown =
            Tensor::cat(&[0, -(EDGE as i64)].map(|start| shown.narrow(axis, start, EDGE)), axis);
    }
    let data = shown.read().wait()?;
    let numbers: Vec<Scalar> = (0..count).filter_map(|position| data.get(position)).collect();
    let sizes = numbers.iter().map(|number| number.to::<c128>().norm());
    let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f64::max);
    let scientific = largest >= 1e8 || (largest > 0.0 && largest < 1e-3);
    let float =
        |x: f64| if scientific { format!("{x:.precision$e}") } else { format!("{x:.precision$}") };
    let text = |number: &Scalar| match *number {
        Scalar::Float(x) => float(x),
        Scalar::Complex(z) if z.im.is_sign_negative() => {
            format!("{}-{}i", float(z.re), float(-z.im))
        }
        Scalar::Complex(z) => format!("{}+{}i", float(z.re), float(z.im)),
        exact => exact.to_string(),
    };
    Ok(Some(numbers.iter().map(text).collect()))
}

fn write_block(
    f: &mut fmt::Formatter<'_>,
    cells: &[String],
    axes: &Axes,
    depth: usize,
    width: usize,
) -> fmt::Result {
    let [(len, is_cut), inner @ ..] = axes else { return write!(f, "{:>width$}", cells[0]) };
    let gap = match inner.len() {
        0 => ", ".to_owned(),
        rank => format!(",{}{}", "\n".repeat(rank.min(2)), " ".repeat(depth + 1)),
    };
    f.write_char('[')?;
    for (position, block) in cells.chunks(cells.len() / len).enumerate() {
        if position > 0 {
            f.write_str(&gap)?;
        }
        if *is_cut && position == EDGE {
            write!(f, "...{gap}")?;
        }
        write_block(f, block, inner, depth + 1, width)?;
    }
    f.write_char(']')
}

/// Waits for the values and prints them, to four places unless a precision is given, and then the
/// dtype, shape and device. A failed tensor prints its error.
///
/// ```
/// # use cantus::prelude::*;
/// let x = Tensor::from([[1f32, -2.5], [3., 4.]]);
/// assert_eq!(format!("{x:.1}"), "[[ 1.0, -2.5],\n [ 3.0,  4.0]] f32[2, 2] on cpu:0");
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = op("fmt", [self], |[x]| {
            let is_cut = |len: usize| x.numel() > SHOWN_IN_FULL && len > 2 * EDGE;
            let axes: Vec<_> = x
                .shape()
                .iter()
                .map(|&len| if is_cut(len) { (2 * EDGE, true) } else { (len, false) })
                .collect();
            Ok((x, cells(x, &axes, f.precision().unwrap_or(4).min(MOST_DIGITS))?, axes))
        });
        let (x, cells, axes) = match shown {
            Ok(shown) => shown,
            Err(error) => return write!(f, "failed tensor: {error}"),
        };
        match cells.as_deref() {
            None => f.write_str("[...]")?,
            Some([]) => f.write_str("[]")?,
            Some(cells) => {
                write_block(f, cells, &axes, 0, cells.iter().map(String::len).max().unwrap_or(0))?
            }
        }
        write!(f, " {}{:?} on {}", x.dtype(), x.shape(), x.device())
    }
}

/// The dtype, shape and device. It never waits.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.valid() {
            Ok(x) => write!(f, "Tensor({}{:?} on {})", x.dtype(), x.shape(), x.device()),
            Err(error) => write!(f, "Tensor(failed: {error})"),
        }
    }
}
