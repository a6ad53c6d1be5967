//! Scaled dot-product attention.

use cantus_runtime::ensure;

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
        composed("attention", [self, keys, values], |[query, keys, values]| {
            for x in [query, keys, values] {
                ensure!(x.rank() >= 2, Shape, "queries, keys and values need a length and a width");
                query.check_same_dtype(x)?;
            }
            let (rows, columns) = (query.dim(-2)? as i64, keys.dim(-2)? as i64);
            let scale = options.scale.unwrap_or((query.dim(-1)?.max(1) as f64).sqrt().recip());
            let mut scores = (query.to_wide()? * scale).matmul(&shared_heads(keys, query)?.t());
            if let Some(mask) = &options.mask {
                match mask.dtype()? {
                    DType::Bool => {
                        scores =
                            mask.broadcast_to(scores.shape()?).if_else(scores, f64::NEG_INFINITY)
                    }
                    _ => scores += mask.valid()?.to_wide()?,
                }
            }
            if options.causal {
                let visible = Self::tri(rows, columns, columns - rows, query.beside(DType::Bool));
                scores = visible.if_else(scores, f64::NEG_INFINITY);
            }
            let weights = weights(scores.valid()?).dropout(options.dropout);
            Ok(weights.matmul(&shared_heads(values, query)?).cast(query.dtype()))
        })
    }
}
