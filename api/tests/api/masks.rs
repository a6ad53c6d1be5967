//! Attention's masks, as tokenizers give them.

use cantus::nn::{Attend, AttentionOptions, KvCache, MultiheadAttention};
use cantus::prelude::*;

use crate::fixtures::{assert_close, random, values};

/// Two sequences of three keys, one padded on the right and one on the left.
fn real() -> Tensor {
    Tensor::from([[1i64, 1, 0], [0, 1, 1]])
}

#[test]
fn integers_mean_what_bools_do() {
    let (q, v) = (Tensor::zeros([2, 1], &Device::cpu(0)), Tensor::from([[3f32], [5.0]]));
    let attend = |options| values(&q.attention_with(&q, &v, options));
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_inexact()) {
        let mask = Tensor::from([2, 0]).cast(dtype);
        assert_eq!(attend(Attention::new().mask(&mask)), [3.0, 3.0]);
        assert_eq!(attend(Attention::new().key_mask(&mask)), [3.0, 3.0]);
    }
}

#[test]
fn a_key_mask_leaves_out_the_padding_of_each_sequence() -> Result<()> {
    // As many queries and heads as sequences, so that a mask on the wrong axis would fit too.
    for [heads, shared] in [[&[][..]; 2], [&[2], &[2]], [&[4], &[2]]] {
        let of =
            |heads: &[usize], length, seed| random(&[&[2], heads, &[length, 4]].concat(), seed);
        let [q, k, v] =
            [of(heads, 2, 1), of(shared, 3, 2), of(shared, 3, 3)].map(|x| x.requires_grad());
        let masked = q.attention_with(&k, &v, Attention::new().key_mask(&real()));
        let alone =
            |i: i64| q.at(i).attention(&k.at(i).narrow(-2, i, 2), &v.at(i).narrow(-2, i, 2));
        let wanted = Tensor::stack(&[alone(0), alone(1)], 0);
        assert_close(&masked, &wanted);
        let [got, wanted] = [&masked, &wanted].map(|y| y.square().sum_all().backward().unwrap());
        [&q, &k, &v].iter().for_each(|&x| assert_close(&got.wrt(x), &wanted.wrt(x)));

        let mapped = vmap_at(&[q, k, v, real()], |[q, k, v, real]| {
            q.attention_with(k, v, Attention::new().key_mask(real))
        });
        assert_close(&mapped?, &masked);
    }
    Ok(())
}

#[test]
fn a_key_must_pass_every_mask() {
    let [q, k, v] = [1, 2, 3].map(|seed| random(&[2, 2, 3, 4], seed));
    let padding = real().cast(DType::F64).log().reshape([2, 1, 1, 3]);
    let (added, seen) = (random(&[3, 3], 4), Tensor::from([[1u8, 0, 1], [1, 1, 0], [0, 1, 1]]));
    for (mask, as_numbers) in [(&added, added.clone()), (&seen, seen.cast(DType::F64).log())] {
        for options in [false, true].map(|causal| Attention::new().causal(causal)) {
            let both = q.attention_with(&k, &v, options.clone().mask(mask).key_mask(&real()));
            assert_close(&both, &q.attention_with(&k, &v, options.mask(&(&as_numbers + &padding))));
        }
    }
}

#[test]
fn the_layer_takes_integers_with_a_cache_too() -> Result<()> {
    let creation = (&Device::cpu(0), DType::F64, &Generator::new(1));
    let options = AttentionOptions::new().causal(true).kv_heads(2);
    let (layer, x) =
        (MultiheadAttention::new_with(16, 4, options, creation)?, random(&[2, 3, 16], 2));
    let full = layer.forward_with(&x, Attend::new().key_mask(&real()));
    assert_close(&full.at((1, 1..)), &x.at((1, 1..)).apply(&layer));
    assert_close(&layer.forward_with(&x, Attend::new().mask(&real().reshape([2, 1, 1, 3]))), &full);

    let mut cache = KvCache::new(3);
    let steps = [0, 1, 2].map(|at| {
        let call = Attend::new().cache(&mut cache).key_mask(&real().narrow(1, 0, at + 1));
        layer.forward_with(&x.narrow(1, at, 1), call)
    });
    assert_close(&Tensor::cat(&steps, 1), &full);
    Ok(())
}

#[test]
fn a_mask_that_would_mean_something_else_is_refused() {
    let x = random(&[2, 2, 3, 4], 1);
    let with = Attention::new;
    for (options, cause) in [
        (with().key_mask(&real().cast(DType::F32)), "must be bool or integers, not f32"),
        (with().key_mask(&real().narrow(1, 2, 1)), "like [2, 3], not [2, 1]"),
        (with().key_mask(&real().reshape([2, 1, 1, 3])), "like [2, 3]"),
        (with().key_mask(&Tensor::from(1)), "like [2, 3]"),
        (with().mask(&real()), "is a `key_mask`"),
        (with().mask(&Tensor::from([0, 0, -10_000])), "cannot be negative"),
    ] {
        let error = x.attention_with(&x, &x, options).wait().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
