//! The dtypes and values of mixed precision.

use cantus::prelude::*;
use cantus::{CustomOp, ErrorKind};

use crate::fixtures::{random, values};

fn single(shape: &[usize], seed: u64) -> Tensor {
    random(shape, seed).cast(DType::F32)
}

#[test]
fn products_equal_those_of_operands_rounded_by_hand() {
    let products: [fn(&[Tensor; 3]) -> Tensor; 6] = [
        |[x, w, _]| x.matmul(w),
        |[x, w, b]| x.linear(&w.at((0, 0)), Some(b)),
        |[x, w, b]| x.conv2d_with(w, Conv::new().bias(b)),
        |[x, w, _]| x.attention(w, w),
        |[x, w, _]| x.attention_with(w, w, Attention::new().mask(&Tensor::from(true))),
        |[x, w, b]| Tensor::einsum("abcd,abcd,d->ab", &[x, w, b]),
    ];
    let inputs = [single(&[3; 4], 1), single(&[3; 4], 2), single(&[3], 3)];
    for dtype in [DType::BF16, DType::F16] {
        for product in products {
            let got = autocast(dtype, || product(&inputs));
            assert_eq!(got.dtype().unwrap(), dtype);
            assert_eq!(values(&got), values(&product(&inputs.each_ref().map(|x| x.cast(dtype)))));
        }
    }
}

#[test]
fn ops_that_need_range_return_f32() {
    let x = Tensor::full([2, 300], 300.0, (&Device::cpu(0), DType::F16));
    let ops: [fn(&Tensor) -> Tensor; 8] = [
        |x| x.square(),
        |x| x.sum(1),
        |x| (x * 0.1).exp(),
        |x| x.mse_loss(&-x),
        |x| x.softmax(1),
        |x| x.layer_norm(300),
        |x| x.group_norm(3),
        |x| x.cross_entropy(&Tensor::from([0, 1])),
    ];
    for op in ops {
        let y = autocast(DType::F16, || op(&x));
        assert_eq!((y.dtype().unwrap(), op(&x).dtype().unwrap()), (DType::F32, DType::F16));
        assert!(values(&y).iter().all(|value| value.is_finite()));
    }
}

#[test]
fn wide_and_integer_products_and_exempt_parts_keep_their_dtype() {
    let dtype_of = |dtype| random(&[2, 2], 1).cast(dtype).apply(&|x: &Tensor| x.matmul(x)).dtype();
    autocast(DType::BF16, || {
        assert_eq!(dtype_of(DType::F64).unwrap(), DType::F64);
        assert_eq!(dtype_of(DType::I32).unwrap(), DType::I32);
        assert_eq!(autocast(DType::F32, || dtype_of(DType::F32)).unwrap(), DType::F32);
        assert_eq!(dtype_of(DType::F32).unwrap(), DType::BF16);
    });
    let error = autocast(DType::I8, || dtype_of(DType::F32)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DType);
}

#[test]
fn a_checkpoint_is_recomputed_in_the_same_precision() {
    let x = single(&[4, 4], 1).requires_grad();
    let block = |x: &Tensor| x.matmul(x).tanh().matmul(x);
    let gradient = |y: Tensor| values(&y.sum_all().backward().unwrap().wrt(&x));
    let plain = gradient(autocast(DType::BF16, || block(&x)));
    assert_eq!(gradient(autocast(DType::BF16, || checkpoint(&x, block))), plain);
    assert_ne!(gradient(block(&x)), plain);
}

#[test]
fn a_custom_op_keeps_its_own_dtypes() {
    struct Square;
    impl CustomOp for Square {
        fn name(&self) -> &'static str {
            "square"
        }

        fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
            Ok(inputs[0].matmul(&inputs[0]))
        }

        fn backward(&self, x: &[Tensor], _: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
            Ok(vec![Some(dy.matmul(&x[0].t()) + x[0].t().matmul(dy))])
        }
    }
    let x = single(&[2, 2], 1);
    let slope = grad(|x| Tensor::custom(Square, &[x]).sum_all());
    assert_eq!(values(&autocast(DType::BF16, || slope(&x))), values(&slope(&x)));
}
