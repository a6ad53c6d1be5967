//! Collectives made of the runtime's own transfers and additions.
//!
//! Each sum is computed once, in the order of the members, so all get the same bits even on devices of
//! different kinds. CPU devices read each other's buffers, and copy nothing.

use cantus_runtime::collective::Kind;
use cantus_runtime::{Device, Result, Span, bail};

use crate::Value;

/// Below this, sharing out the work of a sum costs more in ops than it saves in traffic.
const SHARED_OUT_BYTES: usize = 256 << 10;

pub(super) fn run(kind: Kind, mut inputs: Vec<Value>) -> Result<Vec<Value>> {
    let devices: Vec<Device> = inputs.iter().map(Value::device).collect();
    let to_all = |value: Value| devices.iter().map(|&to| value.clone().shared_with(to)).collect();
    let (shape, len) = (inputs[0].spec().shape, inputs[0].numel());
    match kind {
        Kind::Broadcast(root) => to_all(inputs.swap_remove(root)),
        Kind::AllGather => {
            gather(inputs.into_iter().map(|x| x.repeat_front(1)).collect::<Result<_>>()?, &devices)
        }
        Kind::ReduceScatter => {
            let sums = scatter(&inputs, &devices, |member| Span::run(member, 1))?;
            sums.into_iter().map(|sum| sum.reshape(&shape[1..])).collect()
        }
        Kind::AllReduce
            if share_memory(&devices) || len * inputs[0].dtype().size() < SHARED_OUT_BYTES =>
        {
            to_all(Value::sum_on(devices[0], inputs)?)
        }
        Kind::AllReduce => {
            let flat = inputs.into_iter().map(|x| x.reshape(&[len])).collect::<Result<Vec<_>>>()?;
            let start = |member: usize| (len.div_ceil(devices.len()) * member).min(len);
            let share = |member| Span::run(start(member), start(member + 1) - start(member));
            let whole = gather(scatter(&flat, &devices, share)?, &devices)?;
            whole.into_iter().map(|sum| sum.reshape(&shape)).collect()
        }
    }
}

fn share_memory(devices: &[Device]) -> bool {
    devices.iter().all(|&device| device.is_host()) || devices.iter().all(|&d| d == devices[0])
}

/// For each member, the sum of its span of the first axis.
fn scatter(
    inputs: &[Value],
    devices: &[Device],
    span: impl Fn(usize) -> Span,
) -> Result<Vec<Value>> {
    let sum = |(member, &device)| {
        let parts = inputs.iter().map(|input| input.clone().slice(0, span(member)));
        Value::sum_on(device, parts.collect::<Result<_>>()?)
    };
    devices.iter().enumerate().map(sum).collect()
}

/// `parts`, joined along their first axis, on each device.
fn gather(parts: Vec<Value>, devices: &[Device]) -> Result<Vec<Value>> {
    let join = |device: Device| {
        let local = parts.iter().map(|part| part.clone().shared_with(device));
        Value::concatenate(local.collect::<Result<_>>()?, 0)
    };
    if !share_memory(devices) {
        return devices.iter().copied().map(join).collect();
    }
    let whole = join(devices[0])?;
    devices.iter().map(|&device| whole.clone().shared_with(device)).collect()
}

impl Value {
    /// The same values on `device`, which no derivative follows. CPU devices share the buffer.
    pub fn shared_with(self, device: Device) -> Result<Self> {
        self.array()?.clone().shared_with(device).map(Self::from)
    }

    /// The sum of `parts`, in their order, computed on `device`. No derivative follows it.
    pub fn sum_on(device: Device, parts: Vec<Self>) -> Result<Self> {
        let (count, mut parts) = (parts.len(), parts.into_iter());
        let Some(first) = parts.next() else { bail!(Argument, "there is nothing to sum") };
        // Two terms round only once anyway.
        let (dtype, wide) = (first.dtype(), first.dtype().widened());
        let term =
            |part: Self| part.shared_with(device)?.cast(if count > 2 { wide } else { dtype });
        parts.try_fold(term(first)?, |sum, part| sum.plus(term(part)?))?.cast(dtype)
    }
}
