//! `Send` and `Sync` of the types that have no name, which the record of the API does not show. That this
//! file builds is the test.

#![expect(dead_code, reason = "the compiler makes these checks")]

use cantus::prelude::*;
use cantus::{io, transform};

fn shared(_: impl Send + Sync) {}

fn futures(future: impl Future + Send + Sync + Clone, device: &Device) {
    shared(no_grad_async(future.clone()));
    shared(autocast_async(DType::BF16, future));
    shared(device.permit());
}

/// What is only `Send` stays so.
fn sent(future: impl Future + Send, f: impl Fn(&Tensor) -> Tensor + Send + Clone) -> impl Send {
    (
        no_grad_async(autocast_async(DType::BF16, future)),
        transform::grad(f.clone()),
        transform::value_and_grad(f.clone()),
        transform::vmap(f.clone()),
        transform::jacobian(f.clone()),
        transform::jacobian_forward(f.clone()),
        transform::hessian(f),
    )
}

fn closures(f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + Clone) {
    shared(transform::grad(f.clone()));
    shared(transform::value_and_grad(f.clone()));
    shared(transform::vmap(f.clone()));
    shared(transform::jacobian(f.clone()));
    shared(transform::jacobian_forward(f.clone()));
    shared(transform::hessian(f));
}

fn iterators(model: &DataParallel<impl Module + Sync>, gradients: &Gradients, file: &io::Archive) {
    shared(model.replicas());
    shared(gradients.iter());
    shared(file.names());
}
