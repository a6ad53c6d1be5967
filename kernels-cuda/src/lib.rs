//! The CUDA back end of Cantus. This crate is internal and changes without notice; use `cantus`.

#![allow(unsafe_code)]

pub mod kernels;
pub mod launcher;
