//! Scaled dot-product attention.

use cantus_runtime::ensure;
use cantus_runtime::op::Fused;

use super::frame::fused_or;
use super::precision::exactly;
use super::{Valid, composed};
use crate::args::keep;
use crate::options::Attention;
use crate::{DType, Result, Tensor};

/// Keys or values with a head for each head of the queries.
fn shared_heads(x: Valid<'_>, query: Valid<'_>) -> Result<Tensor> {
    let wide = x.to_wide()?;
    match (x.shape(), query.shape()) {
        (&[.., own, _, _], &[.., wanted, _, _]) if own != wanted && own != 1 && wanted != 1 => {
            let divides = own > 0 && wanted.is_multiple_of(own);
            ensure!(divides, Shape, "{wanted} query heads cannot share {own} key heads");
            Ok(wide.repeat_interleave(wanted / own, -3))
        }
        _ => Ok(wide),
    }
}

/// A softmax in which a query that may see no key gets zeros, as in PyTorch, rather than NaN.
fn weights(scores: Valid<'_>) -> Tensor {
    let peak = scores.peak(&[scores.rank() - 1]);
    let is_blind = peak.eq(f64::NEG_INFINITY);
    let powers = (scores - is_blind.if_else(0, peak)).exp();
    let total = is_blind.if_else(1, powers.sum(keep(-1)));
    powers / total
}

fn definition(
    [query, keys, values]: [Valid<'_>; 3],
    scale: f64,
    options: &Attention,
) -> Result<Tensor> {
    let (rows, columns) = (query.dim(-2)? as i64, keys.dim(-2)? as i64);
    let mut scores = (query.to_wide()? * scale).matmul(&shared_heads(keys, query)?.t());
    if let Some(mask) = &options.mask {
        match mask.dtype()? {
            DType::Bool => {
                scores = mask.broadcast_to(scores.shape()?).if_else(scores, f64::NEG_INFINITY)
            }
            _ => scores += mask.valid()?.to_wide()?,
        }
    }
    if options.causal {
        let visible = Tensor::tri(rows, columns, columns - rows, query.beside(DType::Bool));
        scores = visible.if_else(scores, f64::NEG_INFINITY);
    }
    let weights = weights(scores.valid()?).dropout(options.dropout);
    Ok(weights.matmul(&shared_heads(values, query)?).cast(query.dtype()))
}

fn attend(operands @ [query, ..]: [Valid<'_>; 3], options: &Attention) -> Result<Tensor> {
    for x in operands {
        ensure!(x.rank() >= 2, Shape, "queries, keys and values need a length and a width");
        query.check_same_dtype(x)?;
    }
    let scale = options.scale.unwrap_or((query.dim(-1)?.max(1) as f64).sqrt().recip());
    let is_plain = options.mask.is_none() && options.dropout == 0.0;
    if !is_plain || query.rank() > 4 || operands.iter().any(|x| x.rank() != query.rank()) {
        return definition(operands, scale, options);
    }
    let added = query.rank()..4;
    let [q, k, v] = operands.map(|x| added.clone().fold(x.tensor(), |x, _| x.unsqueeze(0)));
    let op = Fused::Attention { scale, causal: options.causal };
    let y = fused_or(op, &[&q, &k, &v], || definition(Valid::all([&q, &k, &v])?, scale, options))?;
    Ok(added.fold(y, |y, _| y.squeeze(0)))
}

/// # Attention
impl Tensor {
    /// `softmax(self · keysᵀ / √width) · values`, for queries of `[.., heads, length, width]`. Keys and
    /// values may have fewer heads, which groups of query heads then share.
    #[doc = example!([[0.0]].attention(&Tensor::from([[1.0], [2.0]]), &Tensor::from([[2.0], [4.0]])) => [[3.0]])]
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self) -> Self {
        self.attention_with(keys, values, Attention::new())
    }

    /// [`attention`](Self::attention), with a mask, a scale or dropout.
    #[doc = example!(Tensor::zeros([2, 1], &cpu).attention_with(&Tensor::ones([2, 1], &cpu), &Tensor::from([[2f32], [4.0]]), Attention::new().causal(true)) => [[2.0], [3.0]])]
    #[track_caller]
    pub fn attention_with(&self, keys: &Self, values: &Self, options: Attention) -> Self {
        composed("attention", [self, keys, values], |operands| {
            let operands = operands.map(Valid::to_factor);
            exactly(|| attend(Valid::all(operands.each_ref())?, &options))
        })
    }
}
