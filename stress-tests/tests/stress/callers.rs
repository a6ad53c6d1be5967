//! Callers that could make a runtime hang: thread pools, one-threaded executors, wakers and closures
//! that panic, and an exit in mid-flight.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use cantus::prelude::*;
use rayon::prelude::*;

use crate::gate::gate;
use crate::process::{on_gpu_with, on_this_machine};
use crate::watchdog::watch;

/// More ops than a queue holds.
const FLOOD: usize = 3000;

fn alone(body: fn()) {
    on_this_machine(&[], || watch("this test", body));
}

/// Trains with kernels that are split among threads, and fills a queue on the way.
fn train(seed: u64) -> Result<Vec<f32>> {
    let (devices, generator) = ([Device::cpu(0), Device::cpu(1)], Generator::new(seed));
    let layer = nn::Linear::new(256, 256, (&devices[0], &generator))?;
    let model = DataParallel::new(layer, &devices)?;
    let mut optimizer = optim::Sgd::new(model.params(), 0.1);
    let x = Tensor::randn([256, 256], (&devices[0], &generator));
    let mut losses = Vec::new();
    for _ in 0..2 {
        let (loss, gradients) =
            model.backward([&x], |net, [x]| net.forward(x).square().mean_all())?;
        optimizer.step(&gradients)?;
        losses.push((0..FLOOD).fold(loss, |loss, _| loss + 0.0).item()?);
    }
    Ok(losses)
}

#[test]
fn rayon_tasks_that_occupy_every_worker_train_as_one_thread_does() {
    alone(|| {
        let all = || (0..6).into_par_iter().map(|seed| train(seed).unwrap()).collect::<Vec<_>>();
        // First, so that the kernels' own pool is started from inside a task.
        let in_global_pool = all();
        let expected = Vec::from_iter((0..6).map(|seed| train(seed).unwrap()));
        assert_eq!(in_global_pool, expected);
        for threads in [1, 4] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert_eq!(pool.install(all), expected);
        }
    });
}

/// The task that opens the gate runs last, so the test hangs if any other blocks the thread.
fn tasks_share_one_thread(device: &Device) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (zero, open) = gate(&Device::cpu(1));
    let (zero, waiting) = (zero.to(device), Arc::new(AtomicUsize::new(0)));
    let count = |start: usize| {
        let (mut x, device, waiting) = (&zero + start, device.clone(), waiting.clone());
        runtime.spawn(async move {
            waiting.fetch_add(1, Relaxed);
            device.permit().await.run(|| (0..FLOOD).for_each(|_| x += 1));
            let leaf = x.requires_grad();
            let slope = || Ok(leaf.square().backward()?.wrt(&leaf).read());
            let reading: Result<_> = device.permit().await.run(slope);
            reading?.await?.item::<f32>()
        })
    };
    let mut tasks = Vec::from_iter((0..6).map(count));
    runtime.block_on(async {
        while waiting.load(Relaxed) < tasks.len() {
            tokio::task::yield_now().await;
        }
        assert!(!tasks.iter().any(|task| task.is_finished()));
        tasks.pop().unwrap().abort();
        drop(open);
        for (start, task) in tasks.into_iter().enumerate() {
            assert_eq!(task.await.unwrap().unwrap(), 2.0 * (start + FLOOD) as f32);
        }
        // Blocking calls work too: the devices need nothing of this thread.
        assert_eq!((zero + 1).item::<f32>().unwrap(), 1.0);
    });
}

#[test]
fn tasks_of_single_threaded_tokio_wait_for_a_full_cpu_without_blocking() {
    alone(|| tasks_share_one_thread(&Device::cpu(0)));
}

#[test]
fn tasks_of_single_threaded_tokio_wait_for_a_full_gpu_without_blocking() {
    on_gpu_with(&[], || watch("this test", || tasks_share_one_thread(&Device::cuda(0).unwrap())));
}

struct Panicking;

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        panic!("a waker panics on purpose");
    }
}

#[test]
fn a_waker_that_panics_stops_neither_the_device_nor_other_waiters() {
    struct Telling(mpsc::Sender<()>);
    impl Wake for Telling {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    alone(|| {
        let ((tell, told), device) = (mpsc::channel(), Device::cpu(0));
        let (mut x, open) = gate(&device);
        futures_executor::block_on(device.permit()).run(|| (0..FLOOD).for_each(|_| x += 1));
        let (mut reading, mut permit) = (pin!(x.read()), pin!(device.permit()));
        for waker in [Waker::from(Arc::new(Panicking)), Waker::from(Arc::new(Telling(tell)))] {
            assert!(reading.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            assert!(permit.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        drop(open);
        assert_eq!(told.iter().count(), 2);
        assert_eq!((&x + 1).item::<f32>().unwrap(), FLOOD as f32 + 1.0);
        device.synchronize().unwrap();
    });
}

#[test]
fn a_kernel_whose_captures_panic_when_dropped_does_not_stop_the_device() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("a capture panics on purpose");
        }
    }
    alone(|| {
        let (zero, open) = gate(&Device::cpu(0));
        let bad = zero.reshape(1).index_select(0, &Tensor::from([5]));
        let [run, skipped] = [&zero, &bad].map(|input| {
            let bomb = Bomb;
            Tensor::kernel(&[input], (), DType::F32, move |_, output| {
                let _ = &bomb;
                output.as_mut_slice::<f32>().map(|output| output.fill(7.0))
            })
        });
        drop(open);
        assert_eq!(run.item::<f32>().unwrap(), 7.0);
        assert_eq!(skipped.wait().unwrap_err().op(), Some("index_select"));
        Device::cpu(0).synchronize().unwrap();
    });
}

/// The check is the parent's: that this process ends in time and with success.
#[test]
fn a_process_exits_while_threads_wait_at_full_queues() {
    on_gpu_with(&[], || {
        let (zero, open) = gate(&Device::cpu(0));
        std::mem::forget(open);
        let queued = Arc::new(AtomicUsize::new(0));
        let devices = [Device::cpu(0), Device::cpu(1), Device::cuda(0).unwrap()];
        for device in &devices {
            let (mut x, queued) = (zero.to(device), queued.clone());
            std::thread::spawn(move || {
                (0..100 * FLOOD).for_each(|_| x += queued.fetch_add(1, Relaxed));
            });
        }
        let (start, mut context) = (Instant::now(), Context::from_waker(Waker::noop()));
        while devices.iter().any(|device| pin!(device.permit()).poll(&mut context).is_ready()) {
            assert!(start.elapsed() < Duration::from_secs(100), "{queued:?} ops fill no queue");
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}
