//! A back end around a real one, CPU or CUDA, that lets a test watch, delay or fail each of its calls.

use std::cell::Cell;
use std::sync::Arc;

use cantus_runtime::op::{Direction, Fused, Program};
use cantus_runtime::probe::{MakeBackend, intercept};
use cantus_runtime::trace::Timed;
use cantus_runtime::{
    Allocator, Backend, Check, Device, Epilogue, Error, Fence, Op, Operand, Result, Tuning,
};
use parking_lot::Mutex;

/// What a back end is asked to do.
pub enum Kind<'a> {
    Op(&'a Op),
    Chain(&'a Program),
    Fused(&'a Fused, Direction),
    Transfer,
    /// The writing half of a commit. Its operands are not listed.
    Update,
}

pub struct Work<'a> {
    pub kind: Kind<'a>,
    pub inputs: &'a [Operand<'a>],
    pub outputs: &'a [Operand<'a>],
}

/// The test's side of a tap.
pub trait Listener: Send + Sync {
    /// Stands in for one call, which `run` makes. A product and its epilogue are two works.
    fn call(&self, works: &[Work], run: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// While a trace is recorded, this comes before each job allocates.
    fn job_begins(&self) {}

    /// Comes once that job has run or failed.
    fn job_ends(&self) {}

    /// Why the device is lost, if it is.
    fn loss(&self) -> Option<Error> {
        None
    }
}

type MakeListener = Box<dyn FnOnce(Device) -> Arc<dyn Listener>>;

thread_local! {
    static NEXT: Cell<Option<(Option<Tuning>, MakeListener)>> = const { Cell::new(None) };
}

static TAPPED: Mutex<Vec<(Device, Arc<dyn Listener>)>> = Mutex::new(Vec::new());

/// Opens a device that is not open yet, behind a tap, and with `tuning` in place of its own.
pub fn open(
    name: &str,
    tuning: Option<Tuning>,
    listener: impl FnOnce(Device) -> Arc<dyn Listener> + 'static,
) -> (cantus::Device, Device) {
    intercept(wrap);
    NEXT.set(Some((tuning, Box::new(listener))));
    let device = name.parse().unwrap();
    assert!(NEXT.take().is_none(), "{name} was open already");
    (device, TAPPED.lock().last().unwrap().0)
}

static WEIGHER: Mutex<Option<Arc<dyn Listener>>> = Mutex::new(None);

/// Puts a tap on the device that `DataParallel` starts for weighing the losses of GPUs.
pub fn listen_to_weighing(listener: Arc<dyn Listener>) {
    intercept(wrap);
    *WEIGHER.lock() = Some(listener);
}

fn wrap(device: Device, make: MakeBackend) -> MakeBackend {
    if let Some(listener) = WEIGHER.lock().clone().filter(|_| device.name() == "cpu:weights") {
        // Untuned, it runs every op on its actor.
        let _ = device.tuned(Tuning::default());
        return Box::new(|| Box::new(Tap { inner: make(), listener }));
    }
    let Some((tuning, listener)) = NEXT.take() else { return make };
    let listener = listener(tuning.map_or(device, |tuning| device.tuned(tuning)));
    TAPPED.lock().push((device, listener.clone()));
    Box::new(|| Box::new(Tap { inner: make(), listener }))
}

/// The CPU's kernels for a caller's own thread, behind the tap of the device that owns `scratch`.
pub fn on_caller(
    op: &Op,
    inputs: &[Operand],
    output: Operand,
    scratch: &'static Allocator,
) -> Result<()> {
    let owns = |(device, _): &&(Device, _)| std::ptr::eq(device.allocator(), scratch);
    let listener = TAPPED.lock().iter().find(owns).unwrap().1.clone();
    Tap { inner: Box::new(cantus_cpu::Cpu), listener }.launch(op, inputs, output, scratch)
}

struct Tap {
    inner: Box<dyn Backend>,
    listener: Arc<dyn Listener>,
}

impl Tap {
    fn call(
        &mut self,
        kind: Kind,
        [inputs, outputs]: [&[Operand]; 2],
        run: impl Fn(&mut dyn Backend) -> Result<()>,
    ) -> Result<()> {
        self.listener.call(&[Work { kind, inputs, outputs }], &mut || run(&mut *self.inner))
    }
}

impl Backend for Tap {
    fn launch(
        &mut self,
        op: &Op,
        inputs: &[Operand],
        output: Operand,
        scratch: &'static Allocator,
    ) -> Result<()> {
        let kind = if let Op::Map(program) = op { Kind::Chain(program) } else { Kind::Op(op) };
        self.call(kind, [inputs, &[output]], |inner| inner.launch(op, inputs, output, scratch))
    }

    fn launch_chain(
        &mut self,
        program: &Program,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<()> {
        self.call(Kind::Chain(program), [inputs, outputs], |inner| {
            inner.launch_chain(program, inputs, outputs)
        })
    }

    fn launch_then(
        &mut self,
        op: &Op,
        inputs: &[Operand],
        output: Operand,
        chain: Epilogue,
        scratch: &'static Allocator,
    ) -> Result<()> {
        let works = [
            Work { kind: Kind::Op(op), inputs, outputs: &[output] },
            Work { kind: Kind::Chain(chain.program), inputs: chain.inputs, outputs: chain.outputs },
        ];
        self.listener.call(&works, &mut || {
            self.inner.launch_then(op, inputs, output, Epilogue { ..chain }, scratch)
        })
    }

    fn launch_fused(
        &mut self,
        op: &Fused,
        direction: Direction,
        inputs: &[Operand],
        outputs: &[Operand],
        scratch: &'static Allocator,
    ) -> Result<()> {
        self.call(Kind::Fused(op, direction), [inputs, outputs], |inner| {
            inner.launch_fused(op, direction, inputs, outputs, scratch)
        })
    }

    fn take_check(&mut self) -> Option<Check> {
        self.inner.take_check()
    }

    fn update_all(
        &mut self,
        program: &Program,
        lists: &[Vec<Operand>],
        condition: Option<Operand>,
    ) -> Result<()> {
        self.call(Kind::Update, [&[], &[]], |inner| inner.update_all(program, lists, condition))
    }

    fn upload(&mut self, source: Operand, target: Operand) -> Result<()> {
        self.call(Kind::Transfer, [&[source], &[target]], |inner| inner.upload(source, target))
    }

    fn download(&mut self, source: Operand, target: Operand) -> Result<()> {
        self.call(Kind::Transfer, [&[source], &[target]], |inner| inner.download(source, target))
    }

    fn fetch(&mut self, peer: Device, source: Operand, target: Operand) -> Result<()> {
        self.call(Kind::Transfer, [&[source], &[target]], |inner| inner.fetch(peer, source, target))
    }

    fn start_timing(&mut self) {
        self.inner.start_timing();
        self.listener.job_begins();
    }

    fn stop_timing(&mut self, timed: Timed) {
        self.listener.job_ends();
        self.inner.stop_timing(timed);
    }

    fn poll(&mut self) {
        self.inner.poll();
    }

    fn fence(&mut self) -> Option<Fence> {
        let Some(loss) = self.listener.loss() else { return self.inner.fence() };
        let (fence, signal) = Fence::new();
        signal.reached(Err(loss));
        Some(fence)
    }
}
