//! Inputs that other tensor libraries have got wrong.

use cantus::prelude::*;

use crate::custom::Simple;
use crate::fixtures::{assert_close, own_device, random, values};

fn ones<const N: usize>(shape: [usize; N]) -> Tensor {
    Tensor::ones(shape, &Device::cpu(0))
}

#[test]
fn a_broadcast_batch_multiplies() {
    let product = ones([1, 32, 32]).broadcast_to([32, 32, 32]).matmul(&ones([32, 32, 32]));
    assert_eq!(values(&product), [32.0; 32 * 32 * 32]);
}

#[test]
fn a_narrowed_element_is_read_at_its_offset() {
    assert_eq!(Tensor::from([10, 20, 30]).narrow(0, 2, 1).item::<i32>().unwrap(), 30);
}

#[test]
fn the_stride_of_an_axis_of_length_one_is_irrelevant() {
    let product = ones([1, 8, 16]).select(1, -1).matmul(&ones([4, 16]).t());
    assert_eq!((product.shape().unwrap(), values(&product)), (&[1, 4][..], vec![16.0; 4]));
}

#[test]
fn strided_weights_convolve_as_packed_ones() {
    let (x, every_second) = (random(&[2, 3, 8, 8], 1), span(.., ..).step(2));
    let weight = random(&[4, 3, 6, 5], 2).at((Ellipsis, every_second, every_second));
    let packed = Tensor::from_vec(values(&weight), [4, 3, 3, 3], &Device::cpu(0));
    assert_eq!(values(&x.conv2d(&weight)), values(&x.conv2d(&packed)));
}

#[test]
fn a_product_over_nothing_is_zero_and_has_gradients() {
    let (a, b) = (ones([2, 0]).requires_grad(), ones([0, 3]).requires_grad());
    let product = a.matmul(&b);
    assert_eq!((product.shape().unwrap(), values(&product)), (&[2, 3][..], vec![0.0; 6]));
    let gradients = product.sum_all().backward().unwrap();
    assert_eq!(gradients.wrt(&a).read().wait().unwrap().shape(), [2, 0]);
    assert_eq!(gradients.wrt(&b).read().wait().unwrap().shape(), [0, 3]);
}

#[test]
fn empty_tensors_compare() {
    let result = ones([2, 1, 1, 0]).lt(ones([2, 1, 1, 0])).read().wait().unwrap();
    assert_eq!((result.shape(), result.dtype()), (&[2, 1, 1, 0][..], DType::Bool));
}

#[test]
fn a_long_mean_is_exact() {
    assert_eq!(ones([1 << 25]).mean_all().item::<f32>().unwrap(), 1.0);
}

#[test]
#[ignore = "needs 600 MB"]
fn a_long_mean_over_a_leading_axis_is_exact() {
    let halves = Tensor::full([51_200_000, 3], 0.5, &Device::cpu(0));
    assert_eq!(values(&halves.mean(0)), [0.5; 3]);
}

#[test]
fn a_negative_end_counts_from_the_end() {
    assert_eq!(ones([10, 10]).at((span(0, -1), 0)).shape().unwrap(), [9]);
}

#[test]
fn a_start_before_the_beginning_clamps() {
    let picked = Tensor::arange(0, 20, 1, &Device::cpu(0)).reshape([4, 5]).at((-100..4, [0, 1]));
    assert_eq!(picked.shape().unwrap(), [4, 2]);
    assert_eq!(picked.to_vec::<i64>().unwrap(), [0, 1, 5, 6, 10, 11, 15, 16]);
}

#[test]
fn a_stepped_slice_has_a_stepped_gradient() {
    let x = ones([2, 3]).requires_grad();
    let gradients = x.at(span(.., ..).step(2)).sum_all().backward().unwrap();
    assert_eq!(values(&gradients.wrt(&x)), [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
#[ignore = "needs 2 GB"]
fn offsets_are_64_bit() {
    let rows = Tensor::arange(0, 32_769, 1, &Device::cpu(0)).remainder(251).cast(DType::U8);
    let matrix = rows.broadcast_trailing(65_536).contiguous();
    assert_eq!(values(&matrix.at((.., 7..)).amax(1)), values(&rows));
}

#[test]
fn element_counts_are_64_bit() {
    assert_eq!(ones([1, 2]).broadcast_to([1 << 30, 2]).numel().unwrap(), 2_147_483_648);
}

#[test]
fn a_deep_graph_of_diamonds_drops_unread() {
    let mut pair = ones([2]).requires_grad();
    for _ in 0..100_000 {
        pair = Tensor::cat(&pair.chunk::<2>(0), 0);
    }
    assert!(pair.is_tracked());
    std::thread::Builder::new().stack_size(256 << 10).spawn(|| drop(pair)).unwrap().join().unwrap();
}

#[test]
fn forward_passes_without_backward_keep_memory_flat() {
    let device = own_device();
    let layer = nn::Linear::new(16, 16, &device).unwrap();
    let in_use_after = |passes| {
        (0..passes).for_each(|_| drop(Tensor::randn([8, 16], &device).apply(&layer)));
        device.synchronize().unwrap();
        device.memory().in_use
    };
    assert_eq!(in_use_after(1), in_use_after(10_000));
}

#[test]
fn threads_differentiate_their_own_graphs_as_one_thread_does() {
    let gradient = |seed: u64| {
        let x = random(&[8, 8], seed).requires_grad();
        let y = (0..50).fold(x.clone(), |y, _| y.matmul(&x).tanh());
        values(&y.sum_all().backward().unwrap().wrt(&x))
    };
    let threads: Vec<_> = (0..8).map(|seed| std::thread::spawn(move || gradient(seed))).collect();
    for (seed, thread) in (0..).zip(threads) {
        assert_eq!(thread.join().unwrap(), gradient(seed));
    }
}

#[test]
fn threads_differentiate_one_shared_leaf() {
    let leaf = Tensor::from([1.0, 2.0, 3.0]).requires_grad();
    let check = || {
        (0..200).for_each(|_| {
            assert_close(&leaf.norm(..).backward().unwrap().wrt(&leaf), &(&leaf / 14f64.sqrt()))
        })
    };
    std::thread::scope(|scope| drop([scope.spawn(check), scope.spawn(check)]));
}

#[test]
fn a_custom_derivative_can_run_backward_and_read() {
    let backward = |x: &Tensor, gradient: &Tensor| {
        let leaf = x.requires_grad();
        let slope = leaf.pow(3).backward()?.wrt(&leaf).item::<f64>()?;
        Ok(vec![Some(gradient * slope)])
    };
    let x = Tensor::from(2.0).requires_grad();
    let y = Tensor::custom(Simple(|x: &Tensor| x.pow(3), backward), &[&x]) * 2.0;
    assert_eq!(values(&y.backward().unwrap().wrt(&x)), [24.0]);
}

#[test]
fn layer_norm_passes_a_gradient_to_every_parameter() {
    let layer =
        |inputs, outputs| nn::Linear::new(inputs, outputs, (&Device::cpu(0), DType::F64)).unwrap();
    let (first, second, x) = (layer(4, 6), layer(6, 2), random(&[5, 4], 1));
    let [weight, bias] = [2, 3].map(|seed| Param::new(random(&[6], seed)).unwrap());
    let gradients = |norm: &dyn Fn(&Tensor) -> Tensor| {
        norm(&x.apply(&first)).apply(&second).square().sum_all().backward().unwrap()
    };
    let built_in = gradients(&|h| {
        h.layer_norm_with(6, Norm::new().weight(&weight.tensor()).bias(&bias.tensor()))
    });
    let by_formula = gradients(&|h| {
        let variance = h.var_with(keep(1), Variance::new().correction(0.0));
        (h - h.mean(keep(1))) / (variance + 1e-5).sqrt() * weight.tensor() + bias.tensor()
    });
    assert_eq!(built_in.len(), 6);
    by_formula.iter().for_each(|(id, expected)| assert_close(&built_in.wrt(&id), expected));
}
