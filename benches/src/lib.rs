//! The workloads that Cantus is timed on, written through its public API, and how they are timed.
//!
//! `peer.py` holds the same workloads in PyTorch, and `compare.py` runs the two side by side.

mod models;
mod timing;
mod workloads;

pub use timing::{Step, median_seconds};
pub use workloads::{WORKLOADS, Workload};
