//! Shapes, indexing and contractions.

use anyhow::{Result, bail};
use cantus::Tensor;
use cantus::options::Padding;

use super::{Outputs, outputs};
use crate::arguments::Arguments;

fn padding(a: &Arguments) -> Result<Padding> {
    Ok(match a.get("mode")? {
        "constant" => Padding::Constant(a.optional("value", Arguments::float)?.unwrap_or(0.0)),
        "reflect" => Padding::Reflect,
        "replicate" => Padding::Replicate,
        "circular" => Padding::Circular,
        other => bail!("unknown padding `{other}`"),
    })
}

fn parts(parts: cantus::Result<Vec<Tensor>>) -> Outputs {
    outputs(parts.unwrap_or_else(|error| vec![Tensor::failed(error)]))
}

pub fn call(op: &str, a: &Arguments) -> Outputs {
    let (dim, index) = (|| a.int("dim"), || a.tensor("index"));
    outputs([match op {
        "reshape" => a.input()?.reshape(a.ints("shape")?),
        "permute" => a.input()?.permute(a.ints("dims")?),
        "transpose" => a.input()?.transpose(a.int("dim0")?, a.int("dim1")?),
        "squeeze" => match a.optional("dim", Arguments::ints)? {
            Some(axes) => a.input()?.squeeze(axes),
            None => a.input()?.squeeze(..),
        },
        "unsqueeze" => a.input()?.unsqueeze(dim()?),
        "flatten" => a.input()?.flatten(a.int("start_dim")?, a.int("end_dim")?),
        "broadcast_to" => a.input()?.broadcast_to(a.ints("shape")?),
        "narrow" => a.input()?.narrow(dim()?, a.int("start")?, a.int("length")?),
        "select" => a.input()?.select(dim()?, a.int("index")?),
        "chunk" => return parts(a.input()?.chunk_vec(a.int("chunks")?, dim()?)),
        "split" => return parts(a.input()?.split_vec(a.ints("sizes")?, dim()?)),
        "cat" => Tensor::cat(&a.tensors("tensors")?, dim()?),
        "stack" => Tensor::stack(&a.tensors("tensors")?, dim()?),
        "flip" => a.input()?.flip(a.ints("dims")?),
        "roll" => a.input()?.roll(a.ints("shifts")?, a.ints("dims")?),
        "tile" => a.input()?.tile(a.ints("dims")?),
        "repeat_interleave" => a.input()?.repeat_interleave(a.int("repeats")?, dim()?),
        "tril" => a.input()?.tril(a.int("diagonal")?),
        "triu" => a.input()?.triu(a.int("diagonal")?),
        "diagonal" => a.input()?.diagonal(a.int("offset")?, a.int("dim1")?, a.int("dim2")?),
        "diag_embed" => a.input()?.diag_embed(a.int("offset")?, a.int("dim1")?, a.int("dim2")?),
        "trace" => a.input()?.trace(),
        "pad" => a.input()?.pad_with(a.ints("pad")?, padding(a)?),

        "gather" => a.input()?.gather(dim()?, index()?),
        "scatter" => a.input()?.scatter(dim()?, index()?, a.operand("src")?),
        "scatter_add" => a.input()?.scatter_add(dim()?, index()?, a.operand("src")?),
        "index_select" => a.input()?.index_select(dim()?, index()?),
        "index_add" => a.input()?.index_add(dim()?, index()?, a.tensor("source")?),
        "masked_select" => a.input()?.masked_select(a.tensor("mask")?),
        "nonzero" => a.input()?.nonzero(),
        "one_hot" => a.input()?.one_hot(a.int("num_classes")?),
        "embedding" => a.input()?.embedding(a.tensor("weight")?),

        "matmul" => a.input()?.matmul(a.tensor("other")?),
        "outer" => a.input()?.outer(a.tensor("other")?),
        "einsum" => Tensor::einsum(a.get("equation")?, &a.tensors("tensors")?),
        "tensordot" => {
            let [axes, other_axes]: [Vec<i64>; 2] = a.get("dims")?;
            a.input()?.tensordot(a.tensor("other")?, axes, other_axes)
        }
        "linear" => a.input()?.linear(a.tensor("weight")?, a.optional("bias", Arguments::tensor)?),
        _ => return Ok(None),
    }])
}
