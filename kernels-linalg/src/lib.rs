//! Factorisations of one matrix with `faer`, and Fourier transforms of rows with `rustfft`. `cantus-cpu` deals
//! out the batches.
//!
//! This crate is internal and changes without notice; use `cantus`. Nothing public in it is generic, so those
//! libraries' code is generated here, once, while the other kernels compile.

#![allow(unsafe_code)]

mod eigen;
mod exp;
mod fft;
mod field;
mod lu;
mod qr;
mod schur;
mod svd;
mod task;
mod team;
mod triangular;

pub use fft::FftPlan;
pub use task::{Operands, Task};
pub use team::with_all_threads;
