//! Datasets, and a loader that shuffles, shards and prefetches their batches.
//!
//! What a batch holds depends on the seed, the epoch and the batch's number, and never on timing or
//! on the number of workers.
//!
//! ```
//! # use cantus::prelude::*;
//! let cpu = Device::cpu(0);
//! let examples = data::Tensors::new([Tensor::randn([100, 8], &cpu), Tensor::zeros(100, &cpu)])?;
//! let mut loader = data::Loader::new(examples, 32).shuffle(7).device(&Device::best());
//! while loader.position().epoch < 2 {
//!     for batch in loader.batches()? {
//!         let [x, targets] = batch?;
//!         assert_eq!(x.dim(0)?, targets.dim(0)?);
//!     }
//! }
//! # Ok::<(), cantus::Error>(())
//! ```

mod batches;
mod dataset;
mod loader;
mod order;

pub use batches::Batches;
pub use dataset::{Dataset, Tensors};
pub use loader::{Loader, Position};
pub use order::Selection;
