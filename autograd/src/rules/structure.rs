//! The transposes of views and of placing.

use cantus_runtime::op::{Place, Reduction, Write};
use cantus_runtime::{Result, View};

use super::Cotangent;
use crate::{Spec, Value, Values};

pub fn view_transpose(view: &View, input: &Spec, cotangent: Value) -> Result<Cotangent> {
    let whole = match view {
        View::Reshape(_) => cotangent.reshape(&input.shape),
        View::Permute(order) => cotangent.unpermute(order),
        View::Broadcast(shape) => {
            let stretched = (0..shape.len()).filter(|&axis| shape[axis] != input.shape[axis]);
            cotangent.reduce(Reduction::Sum, stretched.fold(0, |axes, axis| axes | 1 << axis))
        }
        View::Slice(_) | View::Diagonal => return Ok(Cotangent::Window(view.clone(), cotangent)),
    };
    whole.map(Cotangent::Whole)
}

pub fn place_transpose(place: &Place, position: usize, cotangent: Value) -> Result<Value> {
    if let Some(window) = position.checked_sub(place.has_base.into()) {
        return cotangent.view(place.windows[window].clone());
    }
    if place.write == Write::Add {
        return Ok(cotangent);
    }
    // What was overwritten did not reach the output.
    let zeros = Value::zeros(&cotangent.spec())?;
    let blanks = place.windows.iter().map(|window| zeros.clone().view(window.clone()));
    let inputs = [Ok(cotangent)].into_iter().chain(blanks).collect::<Result<Values>>()?;
    Value::place(place.clone(), inputs)
}
