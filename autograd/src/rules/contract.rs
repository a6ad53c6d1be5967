//! The transposes of the bilinear primitives.

use cantus_runtime::Result;
use cantus_runtime::op::{Conv, ConvForm};

use crate::Value;
use crate::node::Saved;

/// With `by_columns` the product is formed transposed. The gradient of `x @ w.T` then reaches `w`
/// packed, as the optimizer wants it.
pub fn matmul_vjp(
    saved: &Saved,
    position: usize,
    by_columns: bool,
    cotangent: Value,
) -> Result<Value> {
    let other = saved.input(1 - position)?.conj()?;
    match (position, by_columns) {
        (0, false) => cotangent.matmul(other.transpose()?),
        (0, true) => other.matmul(cotangent.transpose()?)?.transpose(),
        (_, false) => other.transpose()?.matmul(cotangent),
        (_, true) => cotangent.transpose()?.matmul(other)?.transpose(),
    }
}

pub fn conv_vjp(conv: &Conv, saved: &Saved, position: usize, cotangent: Value) -> Result<Value> {
    let other = saved.input(1 - position)?;
    let (form, first, second) = match (conv.form, position) {
        (ConvForm::Output, 0) => (ConvForm::Input, cotangent, other),
        (ConvForm::Output, _) => (ConvForm::Weight, other, cotangent),
        (ConvForm::Input, 0) => (ConvForm::Output, cotangent, other),
        (ConvForm::Input, _) => (ConvForm::Weight, cotangent, other),
        (ConvForm::Weight, 0) => (ConvForm::Input, other, cotangent),
        (ConvForm::Weight, _) => (ConvForm::Output, other, cotangent),
    };
    first.conv(second, Conv { form, ..*conv })
}
