//! Inputs that other tensor libraries have got wrong, on a GPU.

use cantus::prelude::*;

use crate::oracle::{assert_close, cpu, normal};
use crate::process::on_gpu;

fn floats(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

#[test]
fn views_are_read_and_multiplied() {
    on_gpu(|gpu| {
        let broadcast = Tensor::ones([1, 32, 32], gpu).broadcast_to([32, 32, 32]);
        assert_eq!(
            floats(&broadcast.matmul(&Tensor::ones([32, 32, 32], gpu))),
            [32.0; 32 * 32 * 32]
        );
        assert_eq!(Tensor::new([10, 20, 30], gpu).narrow(0, 2, 1).item::<i32>().unwrap(), 30);
        let last = Tensor::ones([1, 8, 16], gpu).select(1, -1);
        assert_eq!(floats(&last.matmul(&Tensor::ones([4, 16], gpu).t())), [16.0; 4]);
    });
}

#[test]
fn strided_weights_convolve_as_packed_ones() {
    on_gpu(|gpu| {
        let (x, every_second) =
            (normal(&[2, 3, 8, 8], DType::F32, 1).to(gpu), span(.., ..).step(2));
        let weight =
            normal(&[4, 3, 6, 5], DType::F32, 2).to(gpu).at((Ellipsis, every_second, every_second));
        let packed = Tensor::from_vec(floats(&weight), [4, 3, 3, 3], gpu);
        assert_eq!(floats(&x.conv2d(&weight)), floats(&x.conv2d(&packed)));
    });
}

#[test]
fn empty_tensors_multiply_compare_and_move() {
    on_gpu(|gpu| {
        let [a, b] = [[2, 0], [0, 3]].map(|shape| Tensor::ones(shape, gpu).requires_grad());
        let product = a.matmul(&b);
        assert_eq!(floats(&product), [0.0; 6]);
        let gradients = product.sum_all().backward().unwrap();
        assert_eq!(gradients.wrt(&a).read().wait().unwrap().shape(), [2, 0]);
        assert_eq!(gradients.wrt(&b).read().wait().unwrap().shape(), [0, 3]);

        let empty = Tensor::ones([2, 1, 1, 0], &cpu()).to(gpu);
        let compared = empty.lt(&empty).to(&cpu()).read().wait().unwrap();
        assert_eq!((compared.shape(), compared.dtype()), (&[2, 1, 1, 0][..], DType::Bool));
    });
}

#[test]
fn a_long_mean_is_exact() {
    on_gpu(|gpu| assert_eq!(floats(&Tensor::ones(1 << 25, gpu).mean_all()), [1.0]));
}

#[test]
#[ignore = "needs 600 MB"]
fn a_long_mean_over_a_leading_axis_is_exact() {
    on_gpu(|gpu| assert_eq!(floats(&Tensor::full([51_200_000, 3], 0.5, gpu).mean(0)), [0.5; 3]));
}

#[test]
fn slices_clamp_and_have_stepped_gradients() {
    on_gpu(|gpu| {
        let picked = Tensor::arange(0, 20, 1, gpu).reshape([4, 5]).at((-100..4, [0, 1]));
        assert_eq!(picked.to_vec::<i64>().unwrap(), [0, 1, 5, 6, 10, 11, 15, 16]);
        let x = Tensor::ones([2, 3], gpu).requires_grad();
        let gradients = x.at(span(.., ..).step(2)).sum_all().backward().unwrap();
        assert_eq!(floats(&gradients.wrt(&x)), [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]);
    });
}

#[test]
#[ignore = "needs 2 GB"]
fn offsets_are_64_bit() {
    on_gpu(|gpu| {
        let rows = Tensor::arange(0, 32_769, 1, gpu).remainder(251).cast(DType::U8);
        let matrix = rows.broadcast_trailing(65_536).contiguous();
        assert_close(&matrix.at((.., 7..)).amax(1), &rows, 0.0, "the maxima");
    });
}

#[test]
fn forward_passes_without_backward_keep_memory_flat() {
    on_gpu(|gpu| {
        let layer = nn::Linear::new(16, 16, gpu).unwrap();
        let in_use_after = |passes| {
            (0..passes).for_each(|_| drop(Tensor::randn([8, 16], gpu).apply(&layer)));
            gpu.synchronize().unwrap();
            gpu.memory().in_use
        };
        assert_eq!(in_use_after(1), in_use_after(10_000));
    });
}

#[test]
fn threads_differentiate_their_own_graphs_as_one_thread_does() {
    on_gpu(|gpu| {
        let gradient = |seed: u64| {
            let x = normal(&[8, 8], DType::F32, seed).to(gpu).requires_grad();
            let y = (0..20).fold(x.clone(), |y, _| y.matmul(&x).tanh());
            floats(&y.sum_all().backward().unwrap().wrt(&x))
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..8).map(|seed| scope.spawn(move || gradient(seed))));
            for (seed, thread) in (0..).zip(threads) {
                assert_eq!(thread.join().unwrap(), gradient(seed));
            }
        });
    });
}
