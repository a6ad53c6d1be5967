//! The structural ops of StableHLO.

use cantus::stablehlo::{self, Dimensions};

use super::{Outputs, outputs};
use crate::arguments::Arguments;

pub fn call(op: &str, a: &Arguments) -> Outputs {
    let dimensions = |map, offset, collapsed| {
        let dimensions = Dimensions::new(a.ints(map)?).index_vector_dim(a.int("index_vector_dim")?);
        anyhow::Ok(dimensions.offset_dims(a.ints(offset)?).collapsed_dims(a.ints(collapsed)?))
    };
    outputs([match op {
        "dot_general" => stablehlo::dot_general(
            a.tensor("lhs")?,
            a.tensor("rhs")?,
            (a.ints("lhs_contracting_dims")?, a.ints("rhs_contracting_dims")?),
            (a.ints("lhs_batch_dims")?, a.ints("rhs_batch_dims")?),
        ),
        "broadcast_in_dim" => {
            stablehlo::broadcast_in_dim(a.input()?, a.ints("shape")?, a.ints("dims")?)
        }
        "slice" => {
            stablehlo::slice(a.input()?, a.ints("starts")?, a.ints("limits")?, a.ints("strides")?)
        }
        "pad_interior" => {
            stablehlo::pad(a.input()?, 0, a.ints("low")?, a.ints("high")?, a.ints("interior")?)
        }
        "dynamic_slice" => {
            stablehlo::dynamic_slice(a.input()?, a.tensor("starts")?, a.ints("sizes")?)
        }
        "dynamic_update_slice" => {
            stablehlo::dynamic_update_slice(a.input()?, a.tensor("update")?, a.tensor("starts")?)
        }
        "gather_slices" => stablehlo::gather(
            a.input()?,
            a.tensor("indices")?,
            &dimensions("start_index_map", "offset_dims", "collapsed_slice_dims")?,
            a.ints("slice_sizes")?,
        ),
        "scatter_slices_add" => stablehlo::scatter_add(
            a.input()?,
            a.tensor("indices")?,
            a.tensor("updates")?,
            &dimensions(
                "scatter_dims_to_operand_dims",
                "update_window_dims",
                "inserted_window_dims",
            )?,
        ),
        _ => return Ok(None),
    }])
}
