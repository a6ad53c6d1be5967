//! Deals the rows of a contiguous tensor to teams of threads, as `row.cuh` expects.

use cantus_runtime::DType;
use cantus_runtime::op::Direction;

use crate::kernels::kernel::{Kernel, THREADS, WARP};
use crate::kernels::strided::Strided;
use crate::kernels::walk::VECTOR_BYTES;

pub const ROW: &str = include_str!("row.cuh");

/// A row goes to a warp until it has a pack for each thread of a block.
const BLOCK_BYTES: usize = THREADS * VECTOR_BYTES;

pub struct Rows {
    pub count: usize,
    pub len: usize,
    dtype: DType,
    team: usize,
}

impl Rows {
    pub fn of(tensor: &Strided) -> Self {
        let len = tensor.shape[tensor.shape.len() - 1];
        let team = if len * tensor.size() < BLOCK_BYTES { WARP } else { THREADS };
        Self { count: tensor.len() / len, len, dtype: tensor.dtype, team }
    }

    /// A kernel whose `Params` start with the rows.
    pub fn kernel(
        &self,
        name: &'static str,
        parts: &'static [&'static str],
        direction: Direction,
    ) -> Kernel {
        Kernel::new(name, parts)
            .dtype("T", self.dtype)
            .constant("BACKWARD", usize::from(direction == Direction::Backward))
            .counts([self.count, self.len, self.team])
    }

    pub fn blocks(&self) -> usize {
        self.count.div_ceil(THREADS / self.team)
    }
}
