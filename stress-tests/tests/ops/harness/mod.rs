//! What an entry of the table is, and how a check runs over entries.

pub mod derivatives;
mod draw;
mod flaws;
mod grid;
mod number;
pub mod values;
pub mod vmap;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cantus::{DType, Device, Tensor};

pub use draw::{Draw, Rng, Size, round};
use draw::{Input, Recipe};
pub use grid::{Grid, each, replaced};
pub use number::{Num, num, sum};

/// A set of the flags below: the dtypes that an entry takes, and what it is excused from.
pub type Traits = u8;

/// `f32` and `f64`.
pub const WIDE: Traits = 1;
const HALF: Traits = 2;
pub const INT: Traits = 4;
pub const COMPLEX: Traits = 8;
pub const BOOL: Traits = 16;
/// On half types it may round after each step, not only at the end.
pub const STEPWISE: Traits = 32;
/// Its derivative is by design not the slope of its values.
pub const NO_SLOPE: Traits = 64;

pub const FLOAT: Traits = WIDE | HALF;
pub const INEXACT: Traits = FLOAT | COMPLEX;
pub const REAL: Traits = FLOAT | INT;
pub const NUMBER: Traits = REAL | COMPLEX;
pub const ANY: Traits = NUMBER | BOOL;

pub type Verdict<T = ()> = Result<T, Box<dyn std::error::Error>>;
type Call = Arc<dyn Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync>;

/// A call on the inputs in the order in which they were drawn, and its right results.
pub struct Case {
    call: Call,
    expected: Vec<Grid>,
}

pub fn case(call: impl Fn(&[Tensor]) -> Tensor + Send + Sync + 'static, expected: Grid) -> Case {
    Case { call: Arc::new(move |inputs| vec![call(inputs)]), expected: vec![expected] }
}

/// A case with several results.
pub fn cases(
    call: impl Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync + 'static,
    expected: Vec<Grid>,
) -> Case {
    Case { call: Arc::new(call), expected }
}

pub struct Entry {
    /// The functions that it calls, separated by spaces.
    pub names: &'static str,
    traits: Traits,
    draw: Box<dyn Fn(&mut Draw) -> Case>,
}

#[derive(Default)]
pub struct Table(pub Vec<Entry>);

impl Table {
    pub fn op(
        &mut self,
        names: &'static str,
        traits: Traits,
        draw: impl Fn(&mut Draw) -> Case + 'static,
    ) {
        self.0.push(Entry { names, traits, draw: Box::new(draw) });
    }

    /// Runs `check` on every entry, and reports each one's first failure.
    pub fn check(&self, check: fn(&Entry) -> Verdict) {
        let failure = |entry: &Entry| match catch_unwind(AssertUnwindSafe(|| check(entry))) {
            Ok(verdict) => verdict.err().map(|error| format!("`{}`: {error}", entry.names)),
            Err(_) => Some(format!("`{}` panicked", entry.names)),
        };
        let failures: Vec<String> = self.0.iter().filter_map(failure).collect();
        assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    }
}

/// A case with its inputs.
struct Trial {
    recipe: Recipe,
    inputs: Vec<Input>,
    call: Call,
    expected: Vec<Grid>,
}

impl Entry {
    fn has(&self, flag: Traits) -> bool {
        self.traits & flag != 0
    }

    /// Those of `dtypes` that it takes.
    fn among(&self, dtypes: &[DType]) -> Vec<DType> {
        let flag = |dtype: DType| match dtype {
            _ if dtype.is_half() => HALF,
            _ if dtype.is_float() => WIDE,
            _ if dtype.is_complex() => COMPLEX,
            _ if dtype.is_int() => INT,
            _ => BOOL,
        };
        dtypes.iter().copied().filter(|&dtype| self.has(flag(dtype))).collect()
    }

    fn trial(&self, recipe: Recipe) -> Trial {
        let mut draw = Draw::new(self.names, recipe);
        let Case { call, expected } = (self.draw)(&mut draw);
        Trial { recipe, inputs: draw.into_inputs(), call, expected }
    }

    /// Runs `check` on one trial, and adds to a failure what is needed to repeat it.
    fn run<T>(&self, recipe: Recipe, check: impl FnOnce(&Trial) -> Verdict<T>) -> Verdict<T> {
        let trial = self.trial(recipe);
        check(&trial).map_err(|error| {
            let shapes: Vec<_> = trial.inputs.iter().map(|input| &input.grid.shape).collect();
            let Recipe { seed, dtype, size, .. } = recipe;
            format!("seed {seed}, {size:?} {dtype}, shapes {shapes:?}: {error}").into()
        })
    }
}

impl Trial {
    fn tensors(&self, device: &Device) -> Vec<Tensor> {
        self.inputs.iter().map(|input| input.as_view(device)).collect()
    }

    fn dtype_of(&self, grid: &Grid) -> DType {
        grid.dtype.unwrap_or(self.recipe.dtype)
    }

    /// The positions of the inputs that can be differentiated by.
    fn variables(&self) -> Vec<usize> {
        (0..self.inputs.len())
            .filter(|&i| self.dtype_of(&self.inputs[i].grid).is_inexact())
            .collect()
    }

    fn has_inexact_result(&self) -> bool {
        self.expected.iter().any(|grid| self.dtype_of(grid).is_inexact())
    }

    fn is_finite(&self) -> bool {
        let grids = self.inputs.iter().map(|input| &input.grid).chain(&self.expected);
        grids.flat_map(|grid| &grid.data).all(|number| number.value.is_finite())
    }

    fn is_differentiable(&self) -> bool {
        !self.variables().is_empty() && self.has_inexact_result() && self.is_finite()
    }
}

/// A device for each test thread, so that no test waits behind another's large ops.
fn cpu() -> Device {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static NEXT: AtomicUsize = AtomicUsize::new(100);
    thread_local!(static OWN: Device = Device::cpu(NEXT.fetch_add(1, Ordering::Relaxed)));
    OWN.with(Device::clone)
}

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(complaint().into()) }
}
