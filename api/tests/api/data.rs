//! The loader: its order, shards, position and workers.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use cantus::ErrorKind;
use cantus::data::{Loader, Position, Selection, Tensors};
use cantus::io::Stateful;
use cantus::prelude::*;

use crate::fixtures::values;

/// A dataset of this length, whose examples a closure makes.
struct Made<F>(usize, F);

impl<F: Fn(usize, &Generator) -> Result<Tensor> + Send + Sync + 'static> Dataset for Made<F> {
    type Item = Tensor;

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize, random: &Generator) -> Result<Tensor> {
        self.1(index, random)
    }
}

/// Each example is its index plus a random fraction.
fn noisy(len: usize) -> impl Dataset<Item = Tensor> {
    Made(len, |index, random: &Generator| {
        Ok(Tensor::rand((), (&Device::cpu(0), random)).cast(DType::F64) + index as f64)
    })
}

fn counting(len: usize) -> Tensors<Tensor> {
    Tensors::new(Tensor::from_vec((0..len as i64).collect(), len, &Device::cpu(0))).unwrap()
}

fn epoch(loader: &mut Loader<impl Dataset<Item = Tensor>>) -> Vec<Vec<f64>> {
    loader.batches().unwrap().map(|batch| values(&batch.unwrap())).collect()
}

#[test]
fn batches_come_in_order_on_the_device_with_or_without_the_tail() {
    let mut loader = Loader::new(counting(5), 2).device(&Device::cpu(1));
    assert_eq!(epoch(&mut loader), [vec![0.0, 1.0], vec![2.0, 3.0], vec![4.0]]);
    assert_eq!(
        loader.batches().unwrap().next().unwrap().unwrap().device().unwrap(),
        Device::cpu(1)
    );
    assert_eq!(loader.position(), Position { epoch: 1, batch: 1 });
    assert_eq!(epoch(&mut Loader::new(counting(5), 2).drop_last(true)), [[0.0, 1.0], [2.0, 3.0]]);
    assert_eq!(epoch(&mut Loader::new(counting(2), usize::MAX)), [[0.0, 1.0]]);
}

/// Checkpoints rely on these numbers, which a separate implementation of the algorithm gave.
#[test]
fn the_order_and_the_seeds_never_change() {
    let mut loader = Loader::new(counting(10), 10).shuffle(7);
    assert_eq!(epoch(&mut loader), [[0., 4., 2., 5., 6., 8., 7., 1., 3., 9.]]);
    assert_eq!(epoch(&mut loader), [[9., 4., 5., 6., 2., 7., 8., 1., 3., 0.]]);

    struct Huge;
    impl Dataset for Huge {
        type Item = Tensor;
        fn len(&self) -> usize {
            1_000_000_000_000
        }
        fn get(&self, _: usize, _: &Generator) -> Result<Tensor> {
            unreachable!("`batch` does not call it")
        }
        fn batch(&self, chosen: &Selection) -> Result<Tensor> {
            let [example, batch] =
                [chosen.generator_of(3), chosen.generator()].map(|g| g.position()[0]);
            Ok(Tensor::from([
                chosen.indices()[0] as u64,
                chosen.indices()[1] as u64,
                example,
                batch,
            ]))
        }
    }
    let first = Loader::new(Huge, 2).shuffle(7).batches().unwrap().next().unwrap().unwrap();
    let pinned = [619842341657, 316585244173, 18065100485298936447, 16816259574212131497];
    assert_eq!(first.to_vec::<u64>().unwrap(), pinned);
}

#[test]
fn every_order_of_a_small_dataset_is_about_as_likely() {
    let (mut loader, mut counts) = (Loader::new(counting(4), 4).shuffle(1), [0f64; 256]);
    for _ in 0..720 {
        counts[epoch(&mut loader)[0].iter().fold(0, |code, &at| code * 4 + at as usize)] += 1.0;
    }
    let seen: Vec<_> = counts.into_iter().filter(|&count| count > 0.0).collect();
    let chi_squared: f64 = seen.iter().map(|count| (count - 30.0).powi(2) / 30.0).sum();
    // With 23 degrees of freedom, chance exceeds 49.7 once in a thousand times.
    assert!(seen.len() == 24 && chi_squared < 49.7, "{seen:?}");
}

#[test]
fn ranks_share_each_batch_and_lose_or_repeat_nothing() {
    for (len, size, ranks) in
        [(12, 4, 2), (13, 4, 3), (14, 5, 3), (17, 4, 4), (3, 8, 3), (300, 64, 5)]
    {
        let loader = || Loader::new(noisy(len), size).shuffle(3);
        let whole = epoch(&mut loader());
        let mut indices: Vec<usize> = whole.concat().iter().map(|&x| x as usize).collect();
        indices.sort_unstable();
        assert!(indices.into_iter().eq(0..len));

        let mut shards: Vec<_> = (0..ranks).map(|rank| loader().shard(rank, ranks)).collect();
        let shares: Vec<_> = shards.iter_mut().map(epoch).collect();
        let batches = shards[0].batches_per_epoch();
        assert!(shares.iter().all(|own| own.len() == batches && own.iter().all(|x| !x.is_empty())));
        let joined: Vec<Vec<f64>> = (0..batches)
            .map(|at| shares.iter().flat_map(|own| own[at].clone()).collect())
            .collect();
        assert_eq!(joined.concat(), whole.concat());
        assert_eq!(joined == whole, !(1..ranks).contains(&(len % size)));
        let last = shares[0][batches - 1].len() as f64 / joined[batches - 1].len() as f64;
        assert_eq!(shards[0].fraction(), last);
    }
}

#[test]
fn a_run_resumes_from_inside_the_loop_with_any_workers() {
    let mut loader = Loader::new(noisy(10), 3).shuffle(5).prefetch(4);
    let (mut seen, mut states) = (Vec::new(), Vec::new());
    while loader.position().epoch < 2 {
        for batch in loader.batches().unwrap() {
            seen.push(values(&batch.unwrap()));
            states.push(loader.state().unwrap());
        }
    }
    assert!(seen[..4].concat().iter().all(|x| !seen[4..].concat().contains(x)));
    for (done, state) in states.iter().enumerate() {
        let mut resumed = Loader::new(noisy(10), 3).shuffle(99).workers(1 + done).prefetch(1);
        resumed.prepare(state).unwrap()();
        let mut rest = Vec::new();
        while resumed.position().epoch < 2 {
            rest.extend(epoch(&mut resumed));
        }
        assert_eq!(rest, seen[done + 1..]);
    }
    let message = Loader::new(noisy(9), 5).prepare(&states[2]).err().unwrap().to_string();
    for part in ["`examples` was 10", "`batch_size` was 3", "`shuffle` was true", "no batch 3"] {
        assert!(message.contains(part), "{part} is not in: {message}");
    }
}

#[test]
fn errors_and_panics_arrive_in_their_batch_s_place() {
    let dataset = Made(10, |index, _: &Generator| match index {
        2 => Err(cantus::Error::new(ErrorKind::Argument, "a torn page")),
        4 => panic!("a bad day"),
        6 => Ok(Tensor::from([1, 2])),
        _ => Ok(Tensor::from(1)),
    });
    let batches = Loader::new(dataset, 2).workers(2).batches().unwrap();
    let outcomes: Vec<_> =
        batches.map(|b| b.map_or_else(|e| format!("{e:?}"), |_| "ok".into())).collect();
    let expected = [
        "ok",
        "Argument: batch 1 of epoch 0: a torn page",
        "Dataset: batch 2 of epoch 0: the dataset panicked: a bad day",
        "stack",
        "ok",
    ];
    assert_eq!(outcomes.len(), expected.len());
    assert!(outcomes.iter().zip(expected).all(|(got, want)| got.contains(want)), "{outcomes:?}");
}

#[test]
fn workers_stay_within_their_prefetch_and_stop_when_dropped() {
    let ((fetched, log), gate) = (mpsc::channel(), Arc::new(std::sync::RwLock::new(())));
    let (shut, their_gate) = (gate.write().unwrap(), gate.clone());
    let dataset = Made(1000, move |index, _: &Generator| {
        fetched.send(index).unwrap();
        if index == 1 {
            drop(their_gate.read());
        }
        Ok(Tensor::from(0))
    });
    let mut loader = Loader::new(dataset, 1).workers(2).prefetch(3);
    let batches = loader.batches().unwrap();
    let next = || log.recv_timeout(Duration::from_secs(60));
    let mut started = [(); 4].map(|()| next().unwrap());
    started.sort_unstable();
    assert_eq!(started, [0, 1, 2, 4]);
    assert!(log.recv_timeout(Duration::from_millis(50)).is_err());
    assert_eq!(loader.position(), Position::default());
    // One worker is stuck in the dataset, and the other on a full channel.
    drop((batches, loader));
    drop(shut);
    assert_eq!(next(), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn an_iterator_ends_with_an_error_once_the_loader_has_moved() {
    let mut loader = Loader::new(counting(6), 2);
    let mut stale = loader.batches().unwrap();
    loader.seek(Position { epoch: 3, batch: 2 }).unwrap();
    assert!(stale.next().unwrap().is_err() && stale.next().is_none());
    assert_eq!(epoch(&mut loader), [[4.0, 5.0]]);
    assert!(loader.seek(Position { epoch: 0, batch: 3 }).is_err());
}

#[test]
fn bad_settings_are_errors() {
    let new = |len, size| Loader::new(counting(len), size);
    for (mut loader, cause) in [
        (new(0, 2), "empty"),
        (new(4, 0), "batch size"),
        (new(4, 5).drop_last(true), "drop_last"),
        (new(4, 2).shard(2, 2), "no rank 2"),
        (new(4, 2).shard(0, 0), "no rank 0"),
        (new(4, 2).shard(0, 3), "cannot share"),
        (new(4, 2).workers(0), "worker"),
        (new(4, 2).prefetch(0), "prefetch"),
    ] {
        assert!(loader.batches().err().unwrap().to_string().contains(cause), "{cause}");
    }
    assert!(Tensors::new([Tensor::from([1, 2]), Tensor::from([1])]).is_err());
    assert!(Tensors::new(Tensor::from(1)).is_err() && Tensors::new(Vec::<Tensor>::new()).is_err());
    assert!(counting(2).get(2, &Generator::new(0)).is_err());
}
