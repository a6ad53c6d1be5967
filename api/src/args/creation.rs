//! Where and how a new tensor is made.

use cantus_autograd::Spec;

use super::sizes_of;
use crate::{DType, Device, Generator, Result};

/// The last argument of everything that makes tensors: `&device`, or a tuple that adds a [`DType`], a
/// [`Generator`], or both.
///
/// ```
/// # use cantus::prelude::*;
/// let (cpu, generator) = (Device::cpu(0), Generator::new(1));
/// assert_eq!(Tensor::zeros([2, 3], &cpu).dtype()?, DType::F32);
/// assert_eq!(Tensor::randn([2, 3], (&cpu, DType::F64, &generator)).dtype()?, DType::F64);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Creation {
    pub(crate) device: Device,
    pub(crate) dtype: Option<DType>,
    pub(crate) generator: Option<Generator>,
}

impl Creation {
    pub(crate) fn dtype_or(&self, default: DType) -> DType {
        self.dtype.unwrap_or(default)
    }

    /// The same, but with this dtype.
    pub(crate) fn of(&self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self.clone() }
    }

    pub(crate) fn spec(&self, shape: &[i64], default: DType) -> Result<Spec> {
        Ok(Spec { shape: sizes_of(shape)?, dtype: self.dtype_or(default), device: self.device.0 })
    }
}

impl From<&Device> for Creation {
    fn from(device: &Device) -> Self {
        Self { device: device.clone(), dtype: None, generator: None }
    }
}

impl From<(&Device, DType)> for Creation {
    fn from((device, dtype): (&Device, DType)) -> Self {
        Self { dtype: Some(dtype), ..device.into() }
    }
}

impl From<(&Device, &Generator)> for Creation {
    fn from((device, generator): (&Device, &Generator)) -> Self {
        Self { generator: Some(generator.clone()), ..device.into() }
    }
}

impl From<(&Device, DType, &Generator)> for Creation {
    fn from((device, dtype, generator): (&Device, DType, &Generator)) -> Self {
        Self { dtype: Some(dtype), ..(device, generator).into() }
    }
}

impl From<&Creation> for Creation {
    fn from(creation: &Creation) -> Self {
        creation.clone()
    }
}
