//! Collectives between ranks equal those within one process, bit for bit.

use cantus::parallel::{all_gather, all_reduce, broadcast, reduce_scatter};
use cantus::prelude::*;

use crate::launch::{Launch, folder, on_ranks};
use crate::oracle::{assert_close, cpu, normal, whole};

fn across(world: World, x: &Tensor) -> [Tensor; 4] {
    [world.all_reduce(x), world.all_gather(x, 1), world.reduce_scatter(x, 0), world.broadcast(x, 1)]
}

fn within(x: &[Tensor]) -> [Vec<Tensor>; 4] {
    let devices = vec![cpu(); x.len()];
    [all_reduce(x), all_gather(x, 1), reduce_scatter(x, 0), broadcast(&x[1], &devices)]
}

fn check(world: World, device: &Device, draw: impl Fn(u64) -> Tensor) {
    let all = Vec::from_iter((0..world.size()).map(|rank| draw(rank as u64).t()));
    for (got, want) in across(world, &all[world.rank()].to(device)).iter().zip(within(&all)) {
        assert_close(got, &want[world.rank()], 0.0, "a collective");
        assert_eq!(got.device().unwrap(), *device);
    }
}

#[test]
fn every_collective_has_the_bits_of_one_process() {
    on_ranks(&[2, 3, 4], |world| {
        assert_eq!(world.local_rank(), world.rank());
        for dtype in [DType::F32, DType::F64, DType::BF16, DType::C64] {
            for width in [0, 1, 5] {
                check(world, &cpu(), |rank| normal(&[width, 12], dtype, rank));
            }
        }
        check(world, &cpu(), |rank| whole(&[3, 12], DType::U8, rank));
        // More than MPI is given at once, and fewer numbers than ranks.
        check(world, &cpu(), |rank| whole(&[100_003, 12], DType::F64, rank));
        let one = world.all_reduce(&Tensor::from(1i64)).item::<i64>().unwrap();
        assert_eq!(one, world.size() as i64);
    });
}

#[test]
fn collectives_are_differentiated_and_batched_across_ranks() {
    on_ranks(&[2, 4], |world| {
        let (rank, size) = (world.rank(), world.size());
        let all = normal(&[size, 4, 3], DType::F64, 1);
        let loss = |y: &Tensor, rank: usize| (y * (rank + 1)).sin().sum_all();
        for kind in 0..4 {
            let own = |x: &Tensor| across(world, x)[kind].clone();
            let every = |all: &Tensor| Tensor::stack(&within(&all.unbind(0).unwrap())[kind], 0);
            let total = |all: &Tensor| {
                let y = every(all);
                (0..size).fold(Tensor::from(0.0), |sum, rank| sum + loss(&y.select(0, rank), rank))
            };
            let (x, twice) = (all.select(0, rank), Tensor::stack(&[&all, &all.cos()], 0));
            let gradient = grad(|x| loss(&own(x), rank))(&x);
            assert_close(&gradient, &grad(total)(&all).select(0, rank), 1e-12, "a gradient");
            let batch = vmap(own)(&twice.select(1, rank));
            assert_close(&batch, &vmap(every)(&twice).select(1, rank), 0.0, "a batch");
            let (_, tangent) = jvp(&x, &x.cos(), own).unwrap();
            assert_close(&tangent, &batch.select(0, 1), 0.0, "a tangent");
        }
    });
}

fn check_on_gpus(world: World) -> usize {
    let devices = world.devices();
    assert_eq!(devices, [Device::cuda(world.local_rank() % 2).unwrap()]);
    check(world, &devices[0], |rank| whole(&[5, 4], DType::F32, rank));
    crate::training::follow_one_process(world, &devices, 2);
    world.barrier().unwrap();
    let log = std::fs::read_to_string(folder().join("nccl")).unwrap_or_default();
    log.lines().filter(|&line| line != "abort").count()
}

#[test]
fn ranks_with_a_gpu_each_use_nccl() {
    // Each rank makes eight checks, four collectives, four broadcasts and four sums in training.
    Launch { sizes: &[2], on_double: true, ..Launch::default() }
        .run(|world| assert!(check_on_gpus(world) >= 2 * (8 + 4 + 4 + 4)));
}

#[test]
fn ranks_that_share_gpus_fall_back_with_a_warning() {
    Launch {
        sizes: &[4],
        on_double: true,
        prints: "warning: the ranks' GPUs",
        ..Launch::default()
    }
    .run(|world| assert_eq!(check_on_gpus(world), 0));
}

#[test]
fn ranks_fall_back_with_a_warning_when_nccl_sums_wrongly() {
    let (settings, prints) = (&[("NCCL_DOUBLE_FAULT", "2")], "gave a wrong sum");
    Launch { sizes: &[2], on_double: true, settings, prints, ..Launch::default() }
        .run(|world| assert_eq!(check_on_gpus(world), 2 * 8));
}

#[test]
fn ranks_fall_back_with_a_warning_when_their_link_loses_long_messages() {
    let (settings, prints) = (&[("CUDA_DOUBLE_LOSSY_LINK", "1")], "gave a wrong sum");
    Launch { sizes: &[2], on_double: true, settings, prints, ..Launch::default() }
        .run(|world| assert_eq!(check_on_gpus(world), 2 * 8));
}

#[test]
fn a_rank_on_a_gpu_trains_with_one_on_the_cpu() {
    Launch { sizes: &[2], on_double: true, ..Launch::default() }.run(|world| {
        let device = if world.rank() == 0 { Device::cuda(0).unwrap() } else { cpu() };
        let model = DataParallel::new(Param::new(Tensor::from(3.0)).unwrap(), &[device]).unwrap();
        let x = Tensor::from([1.0 + world.rank() as f64]);
        let (loss, gradients) = model.backward([&x], |p, [x]| (x * p.tensor()).mean_all()).unwrap();
        assert_eq!(loss.item::<f64>().unwrap(), 4.5);
        assert_eq!(gradients.wrt(model.module()).item::<f64>().unwrap(), 1.5);
    });
}
