//! The runtime of Cantus: dtypes, layouts, the primitive ops, and one actor per device.
//!
//! This crate is internal and changes without notice; use `cantus`. It knows no kernel and no
//! gradient: a [`Backend`] supplies the first, and `cantus-autograd` the second.

mod array;
mod backend;
pub mod collective;
mod commit;
mod device;
mod dtype;
mod error;
mod executor;
mod fusion;
mod layout;
mod memory;
pub mod op;
mod sched;
mod sorting;
mod sync;
pub mod trace;

pub use array::deferred::Recipe;
pub use array::read::{Data, Reading, failed_reading};
pub use array::{Array, Arrays};
pub use backend::check::{Check, CheckSignal};
pub use backend::{Backend, Capabilities, Fence, FenceSignal, Fusion, SharedKernel};
pub use backend::{Epilogue, Launch, Pointwise, Prologue, TensorRef, TensorRefs};
pub use commit::{Update, Verdict, commit};
pub use device::registry::{before_exit, note_new_library};
pub use device::standstill::WaitingKernel;
pub use device::waiting::{
    become_actor, may_wait_for_room, report_if_synchronous, without_blocking,
};
pub use device::{Barrier, Device, Residence, probe};
use device::{registry, waiting};
pub use dtype::element::{Element, Elements, ElementsMut, c64, c128, elements, elements_mut};
pub use dtype::scalar::Scalar;
pub use dtype::{Category, DType};
pub use error::call::Call;
pub use error::{Error, ErrorKind, Result, have_one_cause};
pub use half::{bf16, f16};
pub use layout::view::{Span, View};
pub use layout::{Layout, MAX_ELEMENTS, MAX_PARTS, MAX_RANK, Shape, Strides, checked_len};
pub use memory::{Allocator, Buffer, HostData, Outlined, host_vec};
pub use op::{Op, PerOutput};
pub use sched::{Load, Memory, MemoryStats};
pub use sorting::{sort_by, sort_by_key};
