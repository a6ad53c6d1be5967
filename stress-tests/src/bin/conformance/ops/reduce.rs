//! Reductions, scans and sorts.

use cantus::args::keep;
use cantus::options::{Order, Variance};

use super::{Outputs, outputs};
use crate::arguments::Arguments;

/// Calls a reduction on `input`, with `dim` and `keepdim` as its axes.
macro_rules! reduce {
    ($a:ident, $method:ident $(, $option:expr)?) => {
        match ($a.optional("dim", Arguments::ints)?, $a.get("keepdim")?) {
            (Some(axes), false) => $a.input()?.$method(axes $(, $option)?),
            (Some(axes), true) => $a.input()?.$method(keep(axes) $(, $option)?),
            (None, false) => $a.input()?.$method(.. $(, $option)?),
            (None, true) => $a.input()?.$method(keep(..) $(, $option)?),
        }
    };
}

pub fn call(op: &str, a: &Arguments) -> Outputs {
    let variance = || anyhow::Ok(Variance::new().correction(a.float("correction")?));
    let order = |descending| {
        anyhow::Ok(if a.get(descending)? { Order::Descending } else { Order::Ascending })
    };
    outputs([match op {
        "sum" => reduce!(a, sum),
        "mean" => reduce!(a, mean),
        "prod" => reduce!(a, prod),
        "amax" => reduce!(a, amax),
        "amin" => reduce!(a, amin),
        "any" => reduce!(a, any),
        "all" => reduce!(a, all),
        "logsumexp" => reduce!(a, logsumexp),
        "argmax" => reduce!(a, argmax),
        "argmin" => reduce!(a, argmin),
        "var" => reduce!(a, var_with, variance()?),
        "std" => reduce!(a, std_with, variance()?),
        "norm" => reduce!(a, norm_with, a.float("ord")?),
        "count_nonzero" => match a.optional("dim", Arguments::ints)? {
            Some(axes) => a.input()?.count_nonzero(axes),
            None => a.input()?.count_nonzero(..),
        },
        "cumsum" => a.input()?.cumsum(a.int("dim")?),
        "cumprod" => a.input()?.cumprod(a.int("dim")?),
        "softmax" => a.input()?.softmax(a.int("dim")?),
        "log_softmax" => a.input()?.log_softmax(a.int("dim")?),
        "sum_to_shape" => a.input()?.sum_to_shape(a.ints("shape")?),
        "max_with_index" => return outputs(reduce!(a, max_with_index)),
        "min_with_index" => return outputs(reduce!(a, min_with_index)),
        "median" => return outputs(reduce!(a, median)),
        "nanmedian" => return outputs(reduce!(a, nanmedian)),
        "sort" => return outputs(a.input()?.sort_with(a.int("dim")?, order("descending")?)),
        "topk" => {
            return outputs(a.input()?.topk_with(a.int("k")?, a.int("dim")?, order("largest")?));
        }
        _ => return Ok(None),
    }])
}
