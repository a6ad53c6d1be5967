//! Tensors with automatic differentiation, on devices that work while your code runs ahead.
//!
//! ```
//! use cantus::prelude::*;
//!
//! #[derive(Module)]
//! struct Mlp {
//!     hidden: nn::Linear,
//!     out: nn::Linear,
//! }
//!
//! # fn main() -> Result<()> {
//! let device = Device::best();
//! let model = Mlp { hidden: nn::Linear::new(2, 16, &device)?, out: nn::Linear::new(16, 2, &device)? };
//! let x = Tensor::new([[0f32, 0.], [0., 1.], [1., 0.], [1., 1.]], &device);
//! let labels = Tensor::new([0, 1, 1, 0], &device);
//!
//! let mut optimizer = optim::AdamW::new(model.params(), 0.05);
//! for _ in 0..100 {
//!     let loss = x.apply(&model.hidden).relu().apply(&model.out).cross_entropy(&labels);
//!     optimizer.step(&loss.backward()?)?; // queued, like everything before it
//! }
//! let guesses = no_grad(|| x.apply(&model.hidden).relu().apply(&model.out).argmax(-1));
//! assert_eq!(guesses.to_vec::<i64>()?, [0, 1, 1, 0]); // waits for this value only
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`Tensor`]. Names and results follow PyTorch. Ops neither panic nor return `Result`: one
//! that cannot run gives a failed tensor, and whatever looks at that tensor returns the [`Error`].
//!
//! | For | See |
//! |---|---|
//! | Ops, and the settings of their `_with` forms | [`Tensor`], [`options`] |
//! | Linear algebra, Fourier transforms and special functions | [`linalg`], [`fft`], [`special`] |
//! | Where they run | [`Device`] |
//! | Models | [`Module`](trait@Module), [`Param`], the layers of [`nn`] |
//! | Training | [`Tensor::backward`], [`Gradients`], [`optim`], [`data`] |
//! | Higher derivatives, `vmap`, `no_grad` and mixed precision | [`transform`] |
//! | An op of your own | [`CustomOp`], [`Tensor::kernel`], [`CudaKernel`] |
//! | Weights and checkpoints | [`io`] |
//! | Several devices or machines | [`DataParallel`], [`parallel`] |
//! | Where the time goes | [`Trace`] |
//!
//! # Features
//!
//! - `cuda`, on by default: NVIDIA GPUs. It needs nothing to build, and finds its libraries at run time.
//! - `mpi`: a [`World`] of several processes. It needs an MPI and libclang to build.
//! - `ndarray`: [`Tensor::new`] takes the arrays and views of `ndarray` 0.17, and `Array::try_from` takes a tensor.

#![warn(missing_debug_implementations)]

// So that the derive's paths also resolve inside this crate.
extern crate self as cantus;

#[macro_use]
mod example;

pub mod args;
pub mod data;
mod device;
pub mod fft;
mod forward;
mod generator;
mod gpu;
mod gradients;
pub mod graph;
pub mod io;
pub mod linalg;
mod maps;
mod module;
pub mod nn;
pub mod optim;
pub mod options;
pub mod parallel;
mod param;
mod shard;
pub mod special;
pub mod stablehlo;
mod tensor;
pub mod trace;
pub mod transform;

pub use cantus_derive::Module;
pub use cantus_runtime::op::BlockFormat;
pub use cantus_runtime::{
    DType, Data, Element, Elements, ElementsMut, Error, ErrorKind, MemoryStats, Reading, Result,
    Scalar, bf16, c64, c128, f16,
};
pub use device::{Device, Permit, gpu_libraries, set_threads, threads};
pub use forward::Forward;
pub use generator::{Generator, manual_seed};
pub use gradients::{GradId, GradNorm, Gradients, HasGrad};
pub use module::Module;
pub use parallel::{DataParallel, World};
pub use param::Param;
pub use shard::Sharding;
pub use tensor::{CudaKernel, CudaLaunch, CustomOp, CustomOutput, Tensor};
pub use trace::Trace;

/// Runs the code in the README and the guides as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide/tutorial.md")]
#[doc = include_str!("../docs/guide/derivatives.md")]
#[doc = include_str!("../docs/guide/training.md")]
#[doc = include_str!("../docs/guide/linear-algebra.md")]
#[doc = include_str!("../docs/guide/custom-ops.md")]
#[doc = include_str!("../docs/guide/layers.md")]
#[doc = include_str!("../docs/guide/files.md")]
#[doc = include_str!("../docs/guide/multi-device.md")]
#[doc = include_str!("../docs/guide/tracing.md")]
struct Guides;

/// All that a typical program needs: `use cantus::prelude::*;`.
///
/// It leaves out [`io`] and [`Error`], whose names the standard library has too.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::args::{Ellipsis, NewAxis, keep, span};
    #[doc(no_inline)]
    pub use crate::data::{self, Dataset};
    #[doc(no_inline)]
    pub use crate::optim::Optimizer;
    #[doc(no_inline)]
    pub use crate::options::*;
    #[doc(no_inline)]
    pub use crate::transform::{
        autocast, autocast_async, checkpoint, grad, grad_at, gradcheck, gradcheck_with, hessian,
        hvp, jacobian, jacobian_forward, jvp, no_grad, no_grad_async, value_and_grad,
        value_and_grad_at, vjp, vmap, vmap_at, vmap_with,
    };
    #[doc(no_inline)]
    pub use crate::{
        DType, DataParallel, Device, Forward, Generator, Gradients, Module, Param, Result,
        Sharding, Tensor, Trace, World, manual_seed, nn, optim,
    };
}
