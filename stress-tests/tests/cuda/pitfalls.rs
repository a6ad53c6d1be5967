//! Inputs that other tensor libraries have got wrong, on a GPU.

use cantus::prelude::*;
use cantus::{CustomOp, Result};

use crate::oracle::{assert_close, check, cpu, normal};
use crate::process::{on_gpu, on_two_gpus};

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

#[test]
fn a_range_that_ends_before_the_last_row_leaves_it_out() {
    on_gpu(|gpu| {
        #[allow(clippy::reversed_empty_ranges)]
        let column = Tensor::arange(0, 100, 1, gpu).reshape([10, 10]).at((0..-1, 0));
        assert_eq!(column.to_vec::<i64>().unwrap(), [0, 10, 20, 30, 40, 50, 60, 70, 80]);
    });
}

#[test]
fn counts_are_64_bit() {
    on_gpu(|gpu| {
        let wide = Tensor::new([1f32, 2.0], gpu).broadcast_to([1 << 30, 2]);
        assert_eq!(wide.numel().unwrap(), 2_147_483_648);
        assert_eq!(floats(&(wide.at(-1) + 1.0)), [2.0, 3.0]);
    });
}

#[test]
fn a_deep_graph_is_dropped_unread() {
    on_gpu(|gpu| {
        let rejoin =
            |pair: Tensor, _| Tensor::cat(&[pair.narrow(0, 1, 1), pair.narrow(0, 0, 1)], 0);
        drop((0..100_000).fold(Tensor::new([1f32, 2.0], gpu).requires_grad(), rejoin));
        gpu.synchronize().unwrap();
        assert_eq!(gpu.memory().in_use, 0);
    });
}

#[test]
fn two_threads_differentiate_one_leaf() {
    on_gpu(|gpu| {
        let leaf = Tensor::new([1.0f64, 2.0, 3.0], gpu).requires_grad();
        let gradient = || (&leaf * &leaf).sum_all().sqrt().backward().unwrap().wrt(&leaf);
        std::thread::scope(|scope| {
            for thread in [scope.spawn(gradient), scope.spawn(gradient)] {
                let want = leaf.detach() / 14f64.sqrt();
                assert_close(&thread.join().unwrap(), &want, 1e-15, "the gradient");
            }
        });
    });
}

/// A cube, whose slope comes from a graph of its own.
struct Cube;

impl CustomOp for Cube {
    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
        Ok(&inputs[0] * &inputs[0] * &inputs[0])
    }

    fn backward(&self, inputs: &[Tensor], _: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let x = inputs[0].detach().requires_grad();
        Ok(vec![Some((&x * &x * &x).sum_all().backward()?.wrt(&x) * dy)])
    }
}

#[test]
fn a_custom_backward_runs_backward_on_another_graph() {
    on_gpu(|gpu| {
        let x = Tensor::new([1f32, 2.0], gpu).requires_grad();
        let gradients = Tensor::custom(Cube, &[&x]).sum_all().backward().unwrap();
        assert_eq!(floats(&gradients.wrt(&x)), [3.0, 12.0]);
    });
}

#[test]
fn every_parameter_around_a_fused_norm_has_the_formulas_gradient() {
    on_gpu(|gpu| {
        let leaf = |shape: &[usize], seed| normal(shape, DType::F64, seed).to(gpu).requires_grad();
        let [first, last] = [leaf(&[6, 10], 1), leaf(&[10, 3], 2)];
        let [shift, weight, bias] = [3, 4, 5].map(|seed| leaf(&[10], seed));
        let gradients = |norm: &dyn Fn(Tensor) -> Tensor| {
            let hidden = normal(&[7, 6], DType::F64, 6).to(gpu).matmul(&first) + &shift;
            norm(hidden).matmul(&last).tanh().sum_all().backward().unwrap()
        };
        let fused = gradients(&|x| x.layer_norm_with(10, Norm::new().weight(&weight).bias(&bias)));
        let spelled_out = gradients(&|x| {
            let centred = &x - x.mean(-1).unsqueeze(-1);
            let variance = (&centred * &centred).mean(-1).unsqueeze(-1);
            centred / (variance + 1e-5).sqrt() * &weight + &bias
        });
        for param in [&first, &shift, &weight, &bias, &last] {
            assert_close(&fused.wrt(param), &spelled_out.wrt(param), 1e-12, "a gradient");
        }
    });
}

#[test]
fn a_fresh_process_moves_a_tensor_between_gpus() {
    on_two_gpus(&[], |first, second| {
        assert_eq!(floats(&Tensor::new([1f32, 2.0, 3.0], first).to(second)), [1.0, 2.0, 3.0]);
    });
}

/// A stretch of the lane overflows by itself, though the lane never does.
#[test]
fn a_running_product_stays_zero_among_huge_factors() {
    on_gpu(|gpu| {
        for (len, dtype) in [(100, DType::F32), (9001, DType::F64), (100, DType::C64)] {
            let mut x = Tensor::full(len, -1e30, (&cpu(), dtype));
            x.set_at(0, 0);
            check(gpu, 0.0, [&x], |[x]| [x.cumprod(0)]);
        }
        // The derivatives are linear recurrences, here from zero.
        let x = Tensor::full(100, 1e30, (&cpu(), DType::F64)) * Tensor::arange(0, 100, 1, &cpu());
        let still = |x: &Tensor| jvp(x, &x.zeros_like(), |x| x.cumprod(0)).unwrap().1;
        check(gpu, 0.0, [&x], |[x]| [still(x)]);
        let mut x = x;
        x.set_at(90, f64::INFINITY);
        check(gpu, 0.0, [&x], |[x]| [x.cumprod(0)]);
    });
}
