//! Ops that make tensors from numbers.

use anyhow::Result;
use cantus::Tensor;
use cantus::args::Creation;
use cantus::options::Spacing;

use super::{Outputs, outputs};
use crate::arguments::Arguments;

pub fn call(op: &str, a: &Arguments) -> Outputs {
    let creation = || -> Result<Creation> { Ok((a.device, a.dtype()?).into()) };
    let spaced = |make: fn(f64, f64, i64, Spacing, Creation) -> Tensor, options: Spacing| {
        let options = options.endpoint(a.get("endpoint")?);
        anyhow::Ok(make(a.float("start")?, a.float("end")?, a.int("steps")?, options, creation()?))
    };
    outputs([match op {
        "arange" => {
            Tensor::arange(a.scalar("start")?, a.scalar("end")?, a.scalar("step")?, creation()?)
        }
        "linspace" => spaced(Tensor::linspace_with, Spacing::new())?,
        "geomspace" => spaced(Tensor::geomspace_with, Spacing::new())?,
        "logspace" => spaced(Tensor::logspace_with, Spacing::new().base(a.float("base")?))?,
        "eye" => Tensor::eye(a.int("rows")?, a.int("cols")?, a.int("diagonal")?, creation()?),
        "tri" => Tensor::tri(a.int("rows")?, a.int("cols")?, a.int("diagonal")?, creation()?),
        _ => return Ok(None),
    }])
}
