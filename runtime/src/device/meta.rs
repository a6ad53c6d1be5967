//! The device that has shapes, dtypes and memory figures, but no data.

use crate::op::Program;
use crate::{
    Backend, Capabilities, Device, Fence, Fusion, Launch, Residence, Result, TensorRef, TensorRefs,
    bail,
};

pub(crate) struct Meta;

impl Device {
    /// Starts a device that computes nothing.
    pub fn spawn_meta() -> Self {
        let capabilities = Capabilities {
            has_kernel: |_, _, _, fusion| fusion == Fusion::None,
            ..Default::default()
        };
        Self::spawn("meta", Residence::Nowhere, || Box::new(Meta)).with_capabilities(capabilities)
    }
}

impl crate::Memory for Meta {
    fn allocate(&self, _: usize, _: usize) -> Option<usize> {
        Some(0)
    }

    fn release(&self, _: usize, _: usize, _: usize) {}

    fn capacity(&self) -> usize {
        isize::MAX as usize
    }
}

impl Backend for Meta {
    fn launch(&mut self, _: &Launch) -> Result<()> {
        Ok(())
    }

    fn update_all(&mut self, _: &Program, _: &[TensorRefs], _: Option<TensorRef>) -> Result<()> {
        Ok(())
    }

    fn upload(&mut self, _: TensorRef, _: TensorRef) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _: TensorRef, _: TensorRef) -> Result<()> {
        bail!(Device, "a tensor on the meta device has no data")
    }

    fn fence(&mut self) -> Option<Fence> {
        None
    }
}
