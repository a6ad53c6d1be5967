//! Unary and binary ops, and those that choose between operands.

use anyhow::bail;
use cantus::Tensor;
use cantus::args::Operand;

use super::{Outputs, outputs};
use crate::arguments::Arguments;

/// The method that has the op's name, among these.
macro_rules! same_name {
    ($op:expr, $($name:ident)*) => {
        match $op {
            $(stringify!($name) => Tensor::$name,)*
            _ => return None,
        }
    };
}

fn unary(op: &str) -> Option<fn(&Tensor) -> Tensor> {
    Some(match op {
        "neg" => |x| -x,
        "bitwise_not" => |x| !x,
        _ => same_name!(op,
            abs square sqrt rsqrt reciprocal exp log sin cos tanh exp2 expm1 log2 log10 log1p tan
            asin acos atan sinh cosh asinh acosh atanh erf erfc sigmoid sign floor ceil round trunc
            isnan isinf isfinite real imag conj angle logical_not relu relu6 silu mish softplus),
    })
}

fn binary(op: &str) -> Option<fn(&Tensor, Operand) -> Tensor> {
    Some(match op {
        "add" => |x, y| x + y,
        "sub" => |x, y| x - y,
        "mul" => |x, y| x * y,
        "div" => |x, y| x / y,
        "bitwise_and" => |x, y| x & y,
        "bitwise_or" => |x, y| x | y,
        "bitwise_xor" => |x, y| x ^ y,
        _ => same_name!(op,
            pow floor_divide remainder maximum minimum lt le gt ge eq ne atan2 logaddexp complex),
    })
}

pub fn call(op: &str, a: &Arguments) -> Outputs {
    if let Some(method) = unary(op) {
        return outputs([method(a.input()?)]);
    }
    if let Some(method) = binary(op) {
        return outputs([method(a.input()?, a.operand("other")?)]);
    }
    let bound = |name| a.optional(name, Arguments::operand);
    outputs([match op {
        "cast" => a.input()?.cast(a.dtype()?),
        "gelu" => match a.get("approximate")? {
            "none" => a.input()?.gelu(),
            "tanh" => a.input()?.gelu_tanh(),
            other => bail!("unknown approximation `{other}`"),
        },
        "leaky_relu" => a.input()?.leaky_relu(a.float("negative_slope")?),
        "elu" => a.input()?.elu(a.float("alpha")?),
        "logical_and" => a.input()?.logical_and(a.tensor("other")?),
        "logical_or" => a.input()?.logical_or(a.tensor("other")?),
        "logical_xor" => a.input()?.logical_xor(a.tensor("other")?),
        "clamp" => match (bound("min")?, bound("max")?) {
            (Some(min), Some(max)) => a.input()?.clamp(min, max),
            (Some(min), None) => a.input()?.clamp_min(min),
            (None, Some(max)) => a.input()?.clamp_max(max),
            (None, None) => bail!("`clamp` needs a bound"),
        },
        "where" => a.tensor("condition")?.if_else(a.operand("input")?, a.operand("other")?),
        "masked_fill" => a.input()?.masked_fill(a.tensor("mask")?, a.operand("value")?),
        _ => return Ok(None),
    }])
}
