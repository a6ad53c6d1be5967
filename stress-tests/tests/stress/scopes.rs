//! Scopes, transforms and custom kernels in programs that use rayon.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use cantus::transform::Scope;
use cantus::{ErrorKind, prelude::*};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::watchdog::watch;

fn pool(threads: usize) -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
}

/// Whether ops are recorded here, and the dtype of a product.
fn settings(weight: &Param) -> (bool, DType) {
    let product = weight.tensor().matmul(&weight.tensor());
    (product.is_tracked(), product.dtype().unwrap())
}

const PLAIN: (bool, DType) = (true, DType::F32);
const SCOPED: (bool, DType) = (false, DType::BF16);

fn scoped<T>(body: impl FnOnce() -> T) -> T {
    no_grad(|| autocast(DType::BF16, body))
}

fn weight() -> Param {
    Param::new(Tensor::from([[1f32]])).unwrap()
}

/// The second worker is kept in the scope's own task, so the first has to steal the foreign one.
#[test]
fn a_task_that_is_stolen_inside_a_scope_is_not_in_it() {
    let (pool, weight) = (pool(2), weight());
    for pause in [0, 30] {
        let (is_stolen, (tell, told)) = (Barrier::new(2), mpsc::channel());
        let (pool, weight, is_stolen) = (&pool, &weight, &is_stolen);
        let keep_busy = move || {
            is_stolen.wait();
            std::thread::sleep(Duration::from_millis(pause));
            let weight = weight.clone();
            rayon::spawn(move || tell.send(settings(&weight)).unwrap());
            told.recv().unwrap()
        };
        let both = || scoped(|| (rayon::join(|| is_stolen.wait(), keep_busy).1, settings(weight)));
        assert_eq!(watch("the join", || pool.install(both)), (PLAIN, SCOPED));
    }
}

#[test]
fn an_older_task_of_the_same_worker_is_not_in_its_scope() {
    let ([outer, inner], weight) = ([pool(1), pool(1)], weight());
    let (tell, told) = mpsc::channel();
    let waits = || scoped(|| (inner.install(move || told.recv().unwrap()), settings(&weight)));
    let both = || rayon::join(waits, || tell.send(settings(&weight)).unwrap()).0;
    assert_eq!(watch("the join", || outer.install(both)), (PLAIN, SCOPED));
}

/// Each of the older tasks takes a turn of its own, and each wait ends with the first.
#[test]
fn a_wait_in_an_inner_scope_leaves_the_outer_one_guarded() {
    let ([outer, inner], weight) = ([pool(1), pool(1)], weight());
    let (tell, told) = mpsc::channel();
    let told = std::sync::Mutex::new(told);
    let task = || {
        tell.send(settings(&weight)).unwrap();
        std::thread::sleep(Duration::from_millis(30));
    };
    let wait = || inner.install(|| told.lock().unwrap().recv().unwrap());
    let waits = || no_grad(|| [autocast(DType::BF16, wait), wait(), wait()]);
    let all = || rayon::join(|| rayon::join(|| rayon::join(waits, task).0, task).0, task).0;
    assert_eq!(watch("the joins", || outer.install(all)), [PLAIN; 3]);
}

#[test]
fn tasks_that_nest_parallel_work_in_their_scopes_keep_their_gradients() {
    let (pool, weight) = (pool(8), weight());
    let wait = |_| Tensor::ones([64, 64], &Device::cpu(0)).sum_all().item::<f32>().unwrap();
    let example = |_| {
        let gradients =
            grad_at(&weight, |own| own.tensor() * (0..4).into_par_iter().map(wait).sum::<f32>());
        assert_eq!(gradients.unwrap().wrt(&weight).item::<f32>().unwrap(), 16384.0);
        let constant = no_grad(|| weight.tensor() * (0..8).into_par_iter().map(wait).sum::<f32>());
        weight.tensor() + constant
    };
    for _ in 0..10 {
        let losses: Vec<_> = pool.install(|| (0..64).into_par_iter().map(example).collect());
        let gradients = Tensor::stack(&losses, 0).sum_all().backward().unwrap();
        assert_eq!(gradients.wrt(&weight).item::<f32>().unwrap(), 64.0);
    }
}

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|threads| threads.spawn(work).join().unwrap())
}

#[test]
fn a_transform_fails_if_its_function_reads_a_parameter_on_another_thread() {
    let weight = weight();
    let functions: [&dyn Fn(&Param) -> Tensor; 4] = [
        &|own| elsewhere(|| own.tensor()),
        &|own| elsewhere(|| own.tensor()).reshape([1, 1]) + own.tensor(),
        &|own| elsewhere(|| own.tensor() * 2).softmax(-1) * own.tensor(),
        &|own| grad(|x| x * elsewhere(|| own.tensor().exp()))(&own.tensor()),
    ];
    for function in functions {
        let outcomes = || {
            let forward = jvp(&weight, &Gradients::new(), function).map(drop);
            [grad_at(&weight, function).map(drop), forward]
        };
        for error in outcomes().into_iter().chain(no_grad(outcomes)).map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Autograd);
            assert!(error.to_string().contains("Scope::current()"), "{error}");
        }
    }
}

#[test]
fn a_transform_leaves_other_threads_their_own_use_of_its_parameters() -> Result<()> {
    let weight = weight();
    let earlier = weight.tensor() * 3;
    let function = |own: &Param| {
        let slope = elsewhere(|| (own.tensor().square() * 5).backward().map(|all| all.wrt(own)))?;
        let constant = elsewhere(|| own.tensor() * 7);
        Ok(own.tensor() * (slope + &earlier + constant.detach() + no_grad(|| constant + 0)))
    };
    assert_eq!(grad_at(&weight, function)?.wrt(&weight).item::<f32>()?, 27.0);
    Ok(())
}

#[test]
fn a_carried_scope_holds_on_other_threads() -> Result<()> {
    let weight = weight();
    let scope = scoped(Scope::current);
    assert!((0..32).into_par_iter().all(|_| scope.run(|| settings(&weight)) == SCOPED));
    assert_eq!(futures_executor::block_on(scope.run_async(async { settings(&weight) })), SCOPED);
    assert_eq!(settings(&weight), PLAIN);

    let spread = |own: &Param| {
        let scope = Scope::current();
        let terms: Vec<_> =
            (1..=4).into_par_iter().map(|n| scope.run(|| own.tensor().pow(n))).collect();
        Tensor::stack(&terms, 0).sum_all()
    };
    assert_eq!(grad_at(&weight, spread)?.wrt(&weight).item::<f32>()?, 10.0);
    assert_eq!(
        hvp(&weight, &grad_at(&weight, Param::tensor)?, spread)?.wrt(&weight).item::<f32>()?,
        20.0
    );
    Ok(())
}

#[test]
fn a_scope_that_is_carried_out_of_a_checkpoint_updates_once_and_cannot_draw() -> Result<()> {
    let (weight, count) = (weight(), Param::buffer(Tensor::from(0))?);
    let factor = Param::buffer(Tensor::from(3f32))?;
    let (own, read) = (count.clone(), factor.clone());
    let counted = checkpoint(&weight.tensor(), move |x| {
        let scope = Scope::current();
        elsewhere(|| scope.run(|| own.set(&(own.tensor() + 1)).map(|()| x * read.tensor())))
            .map(|y| y.square())
    })?;
    factor.set(&Tensor::from(100f32))?;
    assert_eq!(counted.backward()?.wrt(&weight).item::<f32>()?, 18.0);
    assert_eq!(count.tensor().item::<i32>()?, 1);
    let drawn = checkpoint(&weight.tensor(), |x| Scope::current().run(|| x.dropout(0.5)));
    assert!(drawn.shape().unwrap_err().to_string().contains("cannot repeat a random draw"));
    Ok(())
}

#[test]
fn a_draw_on_another_thread_fails_a_checkpoint_that_uses_it_and_no_other() -> Result<()> {
    let x = Tensor::ones(256, &Device::cpu(0)).requires_grad();
    for generator in [Generator::global(), Generator::new(3)] {
        let used = checkpoint(&x, move |x| elsewhere(|| x.dropout_with(0.5, &generator)).square());
        let error = used.sum_all().backward().unwrap_err().to_string();
        assert!(error.contains("had other results when it was recomputed"), "{error}");
    }
    let beside = checkpoint(&x, |x| {
        drop(elsewhere(|| Tensor::rand(1, &Device::cpu(0))));
        x.dropout(0.5).square()
    });
    let gradient = beside.sum_all().backward()?.wrt(&x);
    assert_eq!(gradient.to_vec::<f32>()?, (beside * 2).to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_draw_for_a_batched_tensor_needs_the_scope_of_its_vmap() -> Result<()> {
    let x = Tensor::ones([2, 256], &Device::cpu(0));
    let options = || Vmap::new().randomness(Randomness::Different);
    let error = vmap_with(&x, options(), |x| elsewhere(|| x.dropout(0.5))).unwrap_err();
    assert!(error.to_string().contains("Scope::current()"), "{error}");
    let masks = vmap_with(&x, options(), |x| {
        let scope = Scope::current();
        elsewhere(|| scope.run(|| x.dropout(0.5)))
    })?;
    assert_ne!(masks.at(0).to_vec::<f32>()?, masks.at(1).to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_kernel_may_use_rayon_while_every_worker_waits_for_it() {
    static SPAWNED: AtomicUsize = AtomicUsize::new(0);
    let x = Tensor::ones(4096, &Device::cpu(0));
    let doubled = |_| {
        let y = Tensor::kernel(&[&x], 4096, DType::F32, |inputs, output| {
            let pairs =
                output.as_mut_slice::<f32>()?.par_iter_mut().zip(inputs[0].as_slice::<f32>()?);
            pairs.for_each(|(y, x)| *y = 2.0 * x);
            rayon::scope(|scope| scope.spawn(|_| _ = SPAWNED.fetch_add(1, Relaxed)));
            Ok(())
        });
        y.sum_all().item::<f32>().unwrap()
    };
    let total: f32 = watch("the kernels", || (0..64).into_par_iter().map(doubled).sum());
    assert_eq!((total, SPAWNED.load(Relaxed)), (64.0 * 8192.0, 64));
}

#[test]
fn a_read_in_a_kernels_task_is_an_error_on_any_of_its_threads() {
    let x = Tensor::ones((), &Device::cpu(0));
    let captured = x.clone();
    let y = Tensor::kernel(&[&x], (), DType::F32, move |_, _| {
        let reads = rayon::broadcast(|_| captured.wait());
        reads.into_iter().reduce(Result::or).unwrap()
    });
    assert_eq!(y.wait().unwrap_err().kind(), ErrorKind::Kernel);
}

#[test]
fn datasets_and_replicas_may_use_rayon_while_every_worker_waits_for_them() {
    fn ten() -> f32 {
        (0..5u8).into_par_iter().map(f32::from).sum()
    }
    struct Tens;
    impl Dataset for Tens {
        type Item = Tensor;

        fn len(&self) -> usize {
            4
        }

        fn get(&self, _: usize, _: &Generator) -> Result<Tensor> {
            Ok(Tensor::from(ten()))
        }
    }
    let model = DataParallel::new(weight(), &[Device::cpu(0), Device::cpu(1)]).unwrap();
    let task = |_| {
        let batch = data::Loader::new(Tens, 4).batches()?.next().unwrap()?;
        model.backward([&batch], |own, [x]| (own.tensor() * x).mean_all() * ten())?.0.item()
    };
    let tasks = || (0..4 * rayon::current_num_threads()).into_par_iter().map(task).collect();
    let losses: Result<Vec<f32>> = watch("the tasks", tasks);
    assert!(losses.unwrap().iter().all(|&loss| loss == 100.0));
}
