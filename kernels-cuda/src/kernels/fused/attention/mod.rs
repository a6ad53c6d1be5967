//! Attention: by cuDNN where that takes it and has passed its trial, else by tiles, else by the plain
//! path.
//!
//! All agree on `stats`, so any may go backward from another's forward pass.

mod library;
mod plain;
mod tiled;
mod trial;

use cantus_runtime::op::Direction;
use cantus_runtime::{Allocator, Result};

use crate::kernels::strided::Strided;
use crate::launcher::Launcher;

#[derive(Clone, Copy)]
pub struct Attention {
    pub scale: f64,
    pub causal: bool,
    pub direction: Direction,
    pub scratch: &'static Allocator,
}

impl Attention {
    pub fn run(
        self,
        launcher: &mut dyn Launcher,
        inputs: &[Strided],
        outputs: &[Strided],
    ) -> Result<()> {
        let solved = library::suits(self, inputs)
            && launcher.can_solve(&library::problem(self, inputs))?
            && trial::passes(self, launcher, inputs)?
            && library::run(self, launcher, inputs, outputs)?;
        match tiled::width(inputs) {
            _ if solved => Ok(()),
            Some(width) => tiled::run(self, launcher, width, inputs, outputs),
            None => plain::run(self, launcher, inputs, outputs),
        }
    }
}
