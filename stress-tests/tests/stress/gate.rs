//! Holds a CPU device at a known point.

use std::sync::{Mutex, mpsc};

use cantus::prelude::*;

/// A zero that holds `device` up until the sender is dropped.
pub fn gate(device: &Device) -> (Tensor, mpsc::Sender<()>) {
    let (open, gate) = mpsc::channel();
    let gate = Mutex::new(gate);
    let zero = Tensor::kernel(&[Tensor::zeros((), device)], (), DType::F32, move |_, _| {
        let _ = gate.lock().unwrap().recv();
        Ok(())
    });
    (zero, open)
}
