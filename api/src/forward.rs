//! Layers and functions from one tensor to another.

use crate::Tensor;
use crate::tensor::composed;

/// A layer, or any function, from one tensor to another. See [`Tensor::apply`].
pub trait Forward {
    /// Its output for `x`.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor;
}

impl<F: Fn(&Tensor) -> Tensor> Forward for F {
    fn forward(&self, x: &Tensor) -> Tensor {
        // An op that is passed by name, like `Tensor::relu`, cannot see the line that calls it through
        // `Fn`, so it is served from here. The ops of other functions have lines of their own.
        let path = std::any::type_name::<F>().strip_prefix("cantus::tensor::");
        match path.and_then(|path| path.rsplit_once("::")) {
            Some((_, name)) => composed(name, [x], |_| Ok(self(x))),
            None => self(x),
        }
    }
}
