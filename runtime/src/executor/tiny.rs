//! Runs a tiny op on its caller, where posting it would cost more than computing it.
//!
//! Nothing is handed over: the inputs are filled, so they never change again; the kernel has no state;
//! and the output is filled before anyone else has its handle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::panicked;
use crate::memory::BufferSlot;
use crate::sched::Slot;
use crate::trace::{self, Work};
use crate::{Array, Call, DType, Device, Launch, Layout, Op, TensorRef, waiting};

/// The most elements that it touches of any operand.
const MOST_ELEMENTS: usize = 1024;

/// The filled slot of the output, or `None` if the op has to be queued.
#[inline]
pub(crate) fn run(
    op: &Op,
    inputs: &mut [Array],
    layout: &Layout,
    dtype: DType,
    device: Device,
) -> Option<Arc<BufferSlot>> {
    let kernel = device.capabilities().on_caller?;
    let is_tiny = |layout: &Layout| (1..=MOST_ELEMENTS).contains(&layout.len());
    let is_there = |input: &Array| matches!(input.slot.get(), Some(Ok(_)));
    let read_whole = match op {
        Op::Map(_) | Op::Reduce(..) | Op::Fill(..) | Op::Copy => &inputs[..],
        Op::Gather(_) => &inputs[1..],
        _ => return None,
    };
    if !(is_tiny(layout)
        && inputs.iter().all(is_there)
        && read_whole.iter().all(|x| is_tiny(x.layout())))
    {
        return None;
    }
    let open = trace::is_on().then(|| Work::begin_tiny(op, inputs, (dtype, layout), device));
    let (bytes, allocator) = (layout.len() * dtype.size(), device.allocator());
    let donors = op.donors(inputs.len()).end;
    let (donor, buffer) = match Array::claim_any(&mut inputs[..donors], dtype, bytes) {
        Some((donor, buffer)) => (Some(donor), buffer),
        // Without memory now, the actor may still find some once earlier ops have run.
        None => (None, allocator.allocate(bytes).ok()?),
    };
    let address = buffer.address();
    let launch = || {
        let operands = Array::operands::<3>(inputs, donor.map(|at| (at, address)))?;
        let outputs = &[TensorRef { address, layout, dtype }];
        kernel(&Launch {
            op,
            inputs: &operands,
            outputs,
            prologue: None,
            epilogue: None,
            scratch: allocator,
        })
    };
    let launched =
        catch_unwind(AssertUnwindSafe(launch)).unwrap_or_else(|panic| Err(panicked(&*panic)));
    let result = launched.map(|()| buffer).map_err(|error| {
        let operands = inputs.iter().map(Array::describe);
        let error = error.during(Call::current_or("a primitive"), operands, Some(device));
        waiting::report_if_synchronous(&error);
        error
    });
    let slot = match donor {
        Some(i) => {
            Slot::refill(&mut inputs[i].slot, result);
            inputs[i].slot.clone()
        }
        None => Slot::filled(result),
    };
    if let Some(Some(open)) = open {
        Work::end_tiny(open, &slot, device);
    }
    Some(slot)
}
