//! Several devices and several machines: [`DataParallel`], collectives, and the [`World`] of processes.
//!
//! A collective is an ordinary op: it is queued, returns handles at once, and can be differentiated and
//! batched. Distinct GPUs use NCCL where it is installed. Any other list of devices, also a mixed one or
//! one with repeats, uses transfers and additions.
//!
//! ```
//! # use cantus::prelude::*;
//! let parts = [Tensor::new([1, 2], &Device::cpu(0)), Tensor::new([10, 20], &Device::cpu(1))];
//! let sums = cantus::parallel::all_reduce(&parts);
//! assert_eq!((sums[1].to_vec::<i32>()?, sums[1].device()?), (vec![11, 22], Device::cpu(1)));
//! # Ok::<(), cantus::Error>(())
//! ```

mod agreement;
mod buckets;
mod collectives;
pub(crate) mod draws;
mod ledger;
mod means;
mod plan;
mod replica;
mod replicas;
mod shares;
mod step;
mod world;

pub(crate) use agreement::{are_comparable, is_same};
pub use collectives::{all_gather, all_reduce, broadcast, reduce_scatter};
pub(crate) use means::class_mean;
pub(crate) use replica::Replica;
pub use replicas::DataParallel;
pub use world::World;
