//! Collectives among CPU devices: values, derivatives, batching and failures.

use cantus::ErrorKind;
use cantus::parallel::{all_gather, all_reduce, broadcast, reduce_scatter};
use cantus::prelude::*;

use crate::fixtures::{assert_close, gated, own_device, random, values};

/// One to four members, the last with a device that comes twice.
fn groups() -> Vec<Vec<Device>> {
    let [a, b, c] = [(); 3].map(|()| own_device());
    [&[&a][..], &[&a, &b], &[&c, &a, &b], &[&a, &b, &a, &c]]
        .map(|group| group.iter().copied().cloned().collect())
        .into()
}

fn deal(rows: &Tensor, devices: &[Device]) -> Vec<Tensor> {
    devices.iter().enumerate().map(|(row, device)| rows.select(0, row).to(device)).collect()
}

fn collect(parts: Vec<Tensor>) -> Tensor {
    Tensor::stack(&Vec::from_iter(parts.iter().map(|part| part.to(&Device::cpu(0)))), 0)
}

type Collective = fn(&[Tensor]) -> Vec<Tensor>;
type Definition = fn(&Tensor) -> Tensor;
type Function<'a> = &'a dyn Fn(&Tensor) -> Tensor;

/// Each collective, and what it does to rows of shape `[members, 2, 12]` on one device.
const CASES: [(Collective, Definition); 6] = [
    (|x| all_reduce(x), |x| repeat(x, x.sum(0))),
    (|x| all_gather(x, 0), |x| repeat(x, x.flatten(0, 1))),
    (|x| all_gather(x, -1), |x| repeat(x, x.transpose(0, 1).flatten(1, 2))),
    (|x| reduce_scatter(x, 1), |x| x.sum(0).reshape((2, x.dim(0).unwrap(), -1)).transpose(0, 1)),
    (|x| broadcast(&x[x.len() - 1], &homes(x)), |x| repeat(x, x.select(0, -1))),
    (|x| broadcast(&x[0].to(&Device::cpu(1)), &homes(x)), |x| repeat(x, x.select(0, 0))),
];

fn repeat(rows: &Tensor, row: Tensor) -> Tensor {
    row.broadcast_leading(rows.dim(0).unwrap())
}

fn homes(tensors: &[Tensor]) -> Vec<Device> {
    tensors.iter().map(|tensor| tensor.device().unwrap()).collect()
}

#[test]
fn collectives_equal_their_definitions_on_each_members_device() {
    for (devices, (collective, definition)) in groups().iter().flat_map(|g| CASES.map(|c| (g, c))) {
        for shape in [[devices.len(), 12, 2], [devices.len(), 0, 2]] {
            let rows = random(&shape, 1).transpose(1, 2).flip(2);
            let results = collective(&deal(&rows, devices));
            assert_eq!(homes(&results), *devices);
            let results = collect(results);
            match rows.numel().unwrap() {
                0 => assert!(values(&results).is_empty()),
                _ => assert_close(&results, &definition(&rows)),
            }
        }
    }
}

#[test]
fn collectives_have_the_derivatives_and_batches_of_their_definitions() {
    for (devices, (collective, definition)) in groups().iter().flat_map(|g| CASES.map(|c| (g, c))) {
        let spread = |x: &Tensor| collect(collective(&deal(&x.sin(), devices))).square();
        let plain = |x: &Tensor| definition(&x.sin()).square();
        let (x, batch) =
            (random(&[devices.len(), 2, 12], 1), random(&[3, devices.len(), 2, 12], 2));
        let transforms: [&dyn Fn(Function<'_>) -> Tensor; 6] = [
            &|f| jacobian(f)(&x),
            &|f| jacobian_forward(f)(&x),
            &|f| vmap(f)(&batch),
            &|f| vmap(grad(|x| f(x).cos().sum_all()))(&batch),
            &|f| grad(|x| grad(|x| f(x).cos().sum_all())(x).square().sum_all())(&x),
            &|f| {
                let leaf = x.requires_grad();
                f(&leaf).cos().sum_all().backward().unwrap().wrt(&leaf)
            },
        ];
        for transform in transforms {
            assert_close(&transform(&spread), &transform(&plain));
        }
    }
}

#[test]
fn constant_inputs_and_unused_outputs_count_as_zero() {
    let other = Tensor::new([10.0, 20.0], &own_device());
    let f = |x: &Tensor| all_reduce(&[x, &other]).remove(1).square().to(&Device::cpu(0));
    let x = Tensor::from([1.0, 2.0]);
    assert_eq!(values(&grad(|x| f(x).sum_all())(&x)), [22., 44.]);
    assert_eq!(values(&jacobian_forward(f)(&x)), [22., 0., 0., 44.]);
    assert_eq!(values(&vmap(f)(&x.unsqueeze(0))), [121., 484.]);
    assert!(!no_grad(|| all_reduce(&[x.requires_grad()]))[0].is_tracked());
}

#[test]
fn sums_go_in_the_order_of_the_members_and_half_types_round_once() {
    let sums = |terms: [f64; 3], dtype| {
        let parts = terms.map(|term| Tensor::full(1, term, (&own_device(), dtype)));
        values(&collect(all_reduce(&parts)))
    };
    assert_eq!(sums([1e8, -1e8, 1.0], DType::F32), [1.0; 3]);
    assert_eq!(sums([1.0, 1e8, -1e8], DType::F32), [0.0; 3]);
    assert_eq!(sums([256.0, 1.0, 1.0], DType::BF16), [258.0; 3]);
    assert_eq!(sums([200.0, 100.0, 1.0], DType::U8), [45.0; 3]);
}

#[test]
fn a_collective_returns_at_once_and_holds_up_no_other_work() {
    let [a, b] = [own_device(), own_device()];
    let (late, gate) = gated(&Tensor::ones(2, &b));
    let sums = all_reduce(&[Tensor::ones(2, &a), late]);
    assert_eq!(values(&(Tensor::ones(1, &a) + 1)), [2.]);
    assert!(!sums[0].is_ready());
    drop(gate);
    assert_eq!(values(&collect(sums)), [2.; 4]);
}

#[test]
fn a_result_arrives_though_the_ops_behind_it_were_waiting_to_be_fused() {
    let [a, b] = [own_device(), own_device()];
    let parts = [&a, &b].map(|device| Tensor::ones(1 << 20, device).contiguous() * 2.0);
    let (sum, start) = (all_reduce(&parts).remove(1), std::time::Instant::now());
    while !sum.is_ready() {
        assert!(start.elapsed().as_secs() < 30, "only the second device was asked");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(values(&sum.select(0, 0)), [4.]);
}

#[test]
fn overwriting_one_result_leaves_the_others_as_they_were() {
    let mut sums = all_reduce(&[Tensor::ones(4, &own_device()), Tensor::ones(4, &own_device())]);
    sums[1] += 5;
    assert_eq!([values(&sums[1]), values(&sums[0])], [[7.; 4], [2.; 4]]);
}

#[test]
fn one_failed_input_fails_every_result() {
    let [a, b] = [own_device(), own_device()];
    let bad = Tensor::ones([2, 2], &b).index_select(0, &Tensor::new([0, 9], &b));
    let collectives: [Collective; 3] =
        [|x| all_reduce(x), |x| all_gather(x, 0), |x| reduce_scatter(x, 0)];
    for result in collectives.iter().flat_map(|run| run(&[Tensor::ones([2, 2], &a), bad.clone()])) {
        let error = result.wait().unwrap_err();
        assert!(error.kind() == ErrorKind::Index && error.to_string().contains(&b.to_string()));
    }
}

#[test]
fn bad_arguments_give_a_failed_tensor_for_each_member() {
    let check = |results: Vec<Tensor>, kind, words: &str| {
        assert_eq!(results.len(), 2);
        for error in results.iter().map(|result| result.shape().unwrap_err()) {
            assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
            assert_eq!(error.location().unwrap().file(), file!());
        }
    };
    let [two, three] = [2, 3].map(|len| Tensor::ones(len, &Device::cpu(0)));
    check(all_reduce(&[&two, &three]), ErrorKind::Shape, "tensor 1 has shape [3], not [2]");
    check(all_gather(&[&two, &three], 0), ErrorKind::Shape, "tensor 1 has shape [3], not [2]");
    check(reduce_scatter(&[&two, &three], 0), ErrorKind::Shape, "tensor 1 has shape [3], not [2]");
    check(reduce_scatter(&[&three, &three], 0), ErrorKind::Shape, "no 2 equal parts");
    check(all_gather(&[&two, &two], 1), ErrorKind::Shape, "axis");
    check(all_reduce(&[&two, &two.cast(DType::F64)]), ErrorKind::DType, "is f64, not f32");
    check(all_reduce(&[two.gt(0), two.gt(0)]), ErrorKind::DType, "cannot be summed");
    check(all_reduce(&[&two, &two.to(&Device::meta())]), ErrorKind::Device, "no data");
    assert!(all_reduce(&[] as &[Tensor]).is_empty() && broadcast(&two, &[]).is_empty());
}

#[test]
fn threads_that_name_devices_in_opposite_orders_all_finish() {
    let devices = [own_device(), own_device()];
    std::thread::scope(|threads| {
        for thread in 0..4 {
            let order = [&devices[thread % 2], &devices[1 - thread % 2]];
            threads.spawn(move || {
                let start = order.map(|device| Tensor::full(1, thread as f64, device)).to_vec();
                let mean =
                    |x: Vec<Tensor>, _| all_reduce(&x).iter().map(|sum| sum / 2 + 1).collect();
                let end = (0..1000).fold(start, mean);
                assert_eq!(values(&collect(end)), [1000.0 + thread as f64; 2]);
            });
        }
    });
}

#[test]
fn a_process_that_was_started_alone_is_a_world_of_one() {
    let (world, x) = (World::current().unwrap(), random(&[2, 3], 1));
    assert_eq!((world.rank(), world.size(), world.local_rank()), (0, 1, 0));
    world.barrier().unwrap();
    assert_close(&world.reduce_scatter(&world.all_gather(&world.all_reduce(&x), 1), 0), &x);
    assert!(world.broadcast(&x, 1).shape().unwrap_err().to_string().contains("no rank 1"));
}

/// Runs the calling test again with `variable` set, where joining the world must fail with `words`.
fn refuses(variable: &str, value: &str, words: &str) {
    if std::env::var(variable).is_ok_and(|set| set == value) {
        let error = DataParallel::new(Vec::<Param>::new(), &[Device::cpu(0)]).err().unwrap();
        return println!("{error}");
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = String::from_utf8(again.env(variable, value).output().unwrap().stdout).unwrap();
    assert!(output.contains(words), "{output}");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn one_of_several_ranks_does_not_train_alone_for_want_of_the_feature() {
    refuses("OMPI_COMM_WORLD_SIZE", "2", "built without its `mpi` feature");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_rank_whose_launcher_gives_no_size_does_not_train_alone() {
    refuses("PMIX_RANK", "1", "rank 1 of a job, says PMIX_RANK");
}

#[test]
fn a_timeout_that_is_no_time_is_refused() {
    refuses("CANTUS_TIMEOUT", "-1", "CANTUS_TIMEOUT must be a positive number");
}
