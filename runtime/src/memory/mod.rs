//! Buffers, and the allocator of a device. The runtime's `unsafe` code for memory is all in here.

#![allow(unsafe_code)]

mod buffer;
mod host;
mod outlined;
mod system;

pub(crate) use buffer::BufferSlot;
pub use buffer::{Allocator, Buffer, HostData};
pub use host::host_vec;
pub use outlined::Outlined;
