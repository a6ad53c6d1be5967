//! A model whose stages lie on different devices.

use std::time::{Duration, Instant};

use cantus::prelude::*;

use crate::fixtures::{Mlp, batch, gated, own_device, values, weights};
use crate::trace::alone;

fn split(first: &Device, second: &Device) -> Mlp {
    let mut model = Mlp::new(first);
    model.out.move_to(second).unwrap();
    model
}

/// The losses and the accumulated gradients of three micro-batches.
fn passes(model: &Mlp, seed: u64) -> (Vec<Tensor>, Gradients) {
    let (first, second) = (model.hidden.weight.device(), model.out.weight.device());
    let (mut losses, mut gradients) = (Vec::new(), Gradients::new());
    for part in 0..3 {
        let [x, labels] = batch(5, 3 * seed + part, &first);
        let hidden = x.apply(&model.hidden).tanh().to(&second);
        let loss = hidden.apply(&model.out).cross_entropy(&labels.to(&second));
        gradients += loss.backward().unwrap();
        losses.push(loss);
    }
    (losses, gradients)
}

#[test]
fn a_split_model_has_the_losses_gradients_and_updates_of_one_device() {
    let (first, second) = (own_device(), own_device());
    let [whole, parted] = [split(&first, &first), split(&first, &second)].map(|model| {
        let (mut optimizer, mut seen) = (optim::AdamW::new(model.params(), 0.05), Vec::new());
        for step in 0..5 {
            let (losses, gradients) = passes(&model, step);
            optimizer.step(&gradients).unwrap();
            seen.extend(losses.iter().map(values));
            for param in model.params() {
                assert_eq!(gradients.wrt(&param).device().unwrap(), param.device());
                seen.push(values(&gradients.wrt(&param)));
            }
        }
        (seen, weights(&model))
    });
    assert_eq!(whole, parted);
    assert_ne!(parted.1, weights(&Mlp::new(&first)));
}

#[test]
fn a_stage_goes_on_to_the_next_micro_batch_while_the_later_stage_has_the_last() {
    alone(|| {
        let (first, second) = (own_device(), own_device());
        let model = split(&first, &second);
        // The micro-batches are told apart by their sizes.
        let batches = [300, 400].map(|size| batch(size, 1, &first));
        let (_gradients, trace) = Trace::record(|| {
            let (mut gate, mut hidden, mut gradients) = (None, Vec::new(), Vec::new());
            for [x, labels] in &batches {
                hidden.push(x.apply(&model.hidden).tanh());
                let arrived = hidden[hidden.len() - 1].to(&second);
                if gate.is_none() {
                    gate = Some(gated(&arrived.cast(DType::F32)));
                }
                let loss = arrived.apply(&model.out).cross_entropy(&labels.to(&second));
                gradients.push(loss.backward().unwrap());
            }
            // This would never come if the first stage kept to the order of its queue.
            let deadline = Instant::now() + Duration::from_secs(60);
            while !hidden[1].is_ready() && Instant::now() < deadline {
                std::thread::yield_now();
            }
            gradients
        })
        .unwrap();
        let start = |device: &Device, backward: bool, rows: usize| {
            let found = trace.events().iter().find(|event| {
                let is_product = event.primitive.starts_with("matmul");
                let has_rows = event.inputs.iter().any(|(_, shape)| shape.contains(&rows));
                is_product
                    && has_rows
                    && event.backward == backward
                    && event.device == device.to_string()
            });
            found.unwrap().time.start
        };
        assert!(start(&first, false, 300) < start(&first, false, 400));
        assert!(start(&first, false, 400) < start(&second, false, 300));
        assert!(start(&second, true, 300) < start(&first, true, 300));
    });
}
