//! A device that makes every choice that a GPU would, and computes nothing. Its tensors take no memory, and
//! read as zeros.

use std::sync::atomic::{AtomicUsize, Ordering};

use cantus_runtime::op::Program;
use cantus_runtime::{
    Backend, Capabilities, Device, Fence, Launch, Memory, Residence, Result, TensorRef, TensorRefs,
};

use crate::kernels;
use crate::launcher::Launcher;

/// Hands out addresses with nothing behind them, aligned as the driver's are.
struct Addresses(AtomicUsize);

const ALIGNMENT: usize = 256;

impl Memory for Addresses {
    fn allocate(&self, bytes: usize, _alignment: usize) -> Option<usize> {
        Some(self.0.fetch_add(bytes.next_multiple_of(ALIGNMENT), Ordering::Relaxed))
    }

    fn release(&self, _address: usize, _bytes: usize, _alignment: usize) {}

    fn capacity(&self) -> usize {
        isize::MAX as usize
    }
}

struct Dry<L>(L);

impl<L: Launcher> Backend for Dry<L> {
    fn launch(&mut self, launch: &Launch<'_>) -> Result<()> {
        kernels::launch(&mut self.0, launch)
    }

    fn update_all(
        &mut self,
        program: &Program,
        lists: &[TensorRefs<'_>],
        condition: Option<TensorRef<'_>>,
    ) -> Result<()> {
        kernels::update(&mut self.0, program, lists, condition)
    }

    fn upload(&mut self, _source: TensorRef<'_>, _target: TensorRef<'_>) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _source: TensorRef<'_>, target: TensorRef<'_>) -> Result<()> {
        let start = std::ptr::with_exposed_provenance_mut::<u8>(target.address());
        // SAFETY: the target is packed, new and in host memory.
        unsafe { start.write_bytes(0, target.layout().len() * target.dtype().size()) };
        Ok(())
    }

    fn fence(&mut self) -> Option<Fence> {
        None
    }
}

/// Starts one whose launches go to `launcher`. A real GPU has [`kernels::CAPABILITIES`].
pub fn spawn(launcher: impl Launcher + Send + 'static, capabilities: Capabilities) -> Device {
    let memory = Residence::Linked(Box::new(Addresses(AtomicUsize::new(ALIGNMENT))), "dry");
    Device::spawn("dry", memory, || Box::new(Dry(launcher))).with_capabilities(capabilities)
}
