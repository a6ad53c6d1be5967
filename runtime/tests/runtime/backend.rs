//! A back end for `i64` tensors, in two forms. The host form computes on the actor. The remote form
//! only launches: its work runs later, in order, on a stream thread, and a gather leaves a check.

#![allow(unsafe_code)]

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use cantus_runtime::op::{Arg, Fill, Program, ScalarOp};
use cantus_runtime::{
    Backend, Check, DType, Device, Fence, Launch, Layout, Memory, Op, Residence, Result, Shape,
    TensorRef, TensorRefs, bail, ensure, error,
};

pub fn host() -> Device {
    Device::spawn("host", Residence::Host, || Box::new(Kernels { stream: None, check: None }))
}

pub fn remote() -> Device {
    losable_remote().0
}

/// A remote device that fetches from others of its kind without going through the host.
pub fn linked() -> Device {
    late(Residence::Linked(Box::new(Leaky), "test")).0
}

/// Every fence that is reached after the flag is set reports that the device is lost.
pub fn losable_remote() -> (Device, Arc<AtomicBool>) {
    static FAMILIES: AtomicUsize = AtomicUsize::new(0);
    let own_family = FAMILIES.fetch_add(1, Ordering::Relaxed).to_string().leak();
    late(Residence::Linked(Box::new(Leaky), own_family))
}

fn late(residence: Residence) -> (Device, Arc<AtomicBool>) {
    let (work, queue) = channel::<Work>();
    std::thread::spawn(move || queue.into_iter().for_each(|work| work()));
    let lost = Arc::new(AtomicBool::new(false));
    let kernels = Kernels { stream: Some(Stream { work, lost: lost.clone() }), check: None };
    (Device::spawn("remote", residence, || Box::new(kernels)), lost)
}

/// The buffer position of each element, in row-major order.
pub fn positions(layout: &Layout) -> Vec<usize> {
    let mut all = vec![layout.offset()];
    for (&len, &stride) in layout.shape().iter().zip(layout.strides()) {
        let along = |&start: &usize| (0..len as isize).map(move |i| start as isize + i * stride);
        all = all.iter().flat_map(along).map(|position| position.try_into().unwrap()).collect();
    }
    all
}

/// Never frees, so a block outlives the work that was launched on it.
struct Leaky;

impl Memory for Leaky {
    fn allocate(&self, bytes: usize, _: usize) -> Option<usize> {
        Some(vec![0i64; bytes / 8].leak().as_mut_ptr().expose_provenance())
    }

    fn release(&self, _: usize, _: usize, _: usize) {}

    fn capacity(&self) -> usize {
        1 << 30
    }
}

/// An operand that can travel to the stream.
struct Span {
    address: usize,
    shape: Shape,
    positions: Vec<usize>,
}

impl Span {
    fn of(operand: &TensorRef) -> Self {
        assert_eq!(operand.dtype(), DType::I64);
        let (address, shape) = (operand.address(), operand.shape().into());
        Self { address, shape, positions: positions(operand.layout()) }
    }

    fn load(&self) -> Vec<i64> {
        let start = with_exposed_provenance::<i64>(self.address);
        // SAFETY: the runtime keeps an operand's elements alive until its work has finished.
        self.positions.iter().map(|&position| unsafe { start.add(position).read() }).collect()
    }

    fn store(&self, values: impl IntoIterator<Item = i64>) {
        let start = with_exposed_provenance_mut::<i64>(self.address);
        for (&position, value) in self.positions.iter().zip(values) {
            // SAFETY: as in `load`, and nothing else uses an output meanwhile.
            unsafe { start.add(position).write(value) };
        }
    }
}

/// Runs a program of additions, and writes result `i` to `outputs[i]`.
fn evaluate(program: &Program, inputs: &[Span], outputs: &[Span]) {
    let inputs: Vec<_> = inputs.iter().map(Span::load).collect();
    let value = |arg, steps: &[Vec<i64>]| match arg {
        Arg::Input(i) => inputs[usize::from(i)].clone(),
        Arg::Constant(i) => vec![program.constants()[usize::from(i)].to(); inputs[0].len()],
        Arg::Step(i) => steps[usize::from(i)].clone(),
    };
    let mut steps = Vec::new();
    for step in program.steps() {
        assert_eq!(step.op, ScalarOp::Add);
        let (a, b) = (value(step.args()[0], &steps), value(step.args()[1], &steps));
        steps.push(a.iter().zip(b).map(|(a, b)| a + b).collect());
    }
    for (&result, output) in program.results().iter().zip(outputs) {
        output.store(value(result, &steps));
    }
}

fn compute(op: &Op, inputs: &[Span], output: Span) -> Result<()> {
    match op {
        Op::Fill(Fill::Constant(value), ..) => output.store(std::iter::repeat(value.to())),
        Op::Copy => output.store(inputs[0].load()),
        Op::Map(program) => evaluate(program, inputs, &[output]),
        Op::Gather(0) => {
            let (values, indices) = (inputs[0].load(), inputs[1].load());
            for &index in &indices {
                let fits = (0..values.len() as i64).contains(&index);
                ensure!(fits, Index, "index {index} is out of range");
            }
            output.store(indices.iter().map(|&index| values[index as usize]));
        }
        Op::Custom(kernel) => {
            let loaded: Vec<_> = inputs.iter().map(Span::load).collect();
            let elements: Vec<_> = std::iter::zip(&loaded, inputs)
                .map(|(data, span)| {
                    cantus_runtime::elements(bytemuck::cast_slice(data), &span.shape, DType::I64)
                })
                .collect();
            let mut values = vec![0i64; output.positions.len()];
            let bytes = bytemuck::cast_slice_mut(&mut values);
            let cantus_runtime::op::Code::Host(code) = &kernel.code else { unreachable!() };
            code(&elements, &mut [cantus_runtime::elements_mut(bytes, &output.shape, DType::I64)])?;
            output.store(values);
        }
        _ => bail!(Device, "this back end has no kernel for `{}`", op.name()),
    }
    Ok(())
}

type Work = Box<dyn FnOnce() + Send>;

struct Stream {
    work: Sender<Work>,
    lost: Arc<AtomicBool>,
}

struct Kernels {
    stream: Option<Stream>,
    check: Option<Check>,
}

impl Kernels {
    fn run(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let Some(stream) = &self.stream else { return work() };
        stream.work.send(Box::new(|| work().unwrap())).unwrap();
        Ok(())
    }
}

impl Backend for Kernels {
    fn launch(&mut self, &Launch { op, inputs, outputs, .. }: &Launch) -> Result<()> {
        let inputs: Vec<_> = inputs.iter().map(Span::of).collect();
        let (op, output) = (op.clone(), Span::of(&outputs[0]));
        if self.stream.is_none() || !matches!(op, Op::Gather(_)) {
            return self.run(move || compute(&op, &inputs, output));
        }
        let (check, signal) = Check::new();
        self.check = Some(check);
        self.run(move || {
            signal.resolve(compute(&op, &inputs, output));
            Ok(())
        })
    }

    fn take_check(&mut self) -> Option<Check> {
        self.check.take()
    }

    fn update_all(
        &mut self,
        program: &Program,
        lists: &[TensorRefs],
        condition: Option<TensorRef>,
    ) -> Result<()> {
        let lists =
            Vec::from_iter(lists.iter().map(|list| Vec::from_iter(list.iter().map(Span::of))));
        let flag = condition.map(|flag| flag.address() + flag.layout().offset());
        let program = program.clone();
        self.run(move || {
            // SAFETY: the condition is one live `bool`.
            if flag.is_none_or(|flag| unsafe { with_exposed_provenance::<bool>(flag).read() }) {
                lists.iter().for_each(|operands| evaluate(&program, operands, operands));
            }
            Ok(())
        })
    }

    fn upload(&mut self, source: TensorRef, target: TensorRef) -> Result<()> {
        let size = source.dtype().size();
        let from = source.address() + source.layout().offset() * size;
        let (to, bytes) = (target.address(), source.layout().len() * size);
        self.run(move || {
            let (from, to) = (with_exposed_provenance::<u8>(from), with_exposed_provenance_mut(to));
            // SAFETY: both are contiguous, distinct, and kept alive until the next fence.
            unsafe { from.copy_to_nonoverlapping(to, bytes) };
            Ok(())
        })
    }

    fn download(&mut self, source: TensorRef, target: TensorRef) -> Result<()> {
        self.upload(source, target)
    }

    fn fetch(&mut self, _: Device, source: TensorRef, target: TensorRef) -> Result<()> {
        self.upload(source, target)
    }

    fn fence(&mut self) -> Option<Fence> {
        let lost = self.stream.as_ref()?.lost.clone();
        let (fence, signal) = Fence::new();
        let reach = move || {
            let is_lost = lost.load(Ordering::Relaxed);
            signal.reached(if is_lost {
                // Not `DeviceLost`, which the executor must make of any failed fence.
                Err(error!(Device, "the device is lost"))
            } else {
                Ok(())
            });
            Ok(())
        };
        self.run(reach).unwrap();
        Some(fence)
    }
}
