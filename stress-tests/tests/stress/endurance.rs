//! Long programs: they must neither overflow the stack nor grow.

use cantus::prelude::*;

use crate::heap;
use crate::process::on_this_machine;

/// Runs a test on a 2 MB stack, in a process of its own.
fn alone(test: fn() -> Result<()>) {
    let thread = std::thread::Builder::new().stack_size(2 << 20);
    on_this_machine(&[], || thread.spawn(test).unwrap().join().unwrap().unwrap());
}

#[test]
fn a_chain_of_a_million_ops_runs_differentiates_and_drops() {
    alone(|| {
        let (x, before) = (Tensor::from([1.0, 2.0]).requires_grad(), heap::live());
        let one = Tensor::from([1.0, 1.0]);
        // The product saves an operand, and the sum makes the leaf's gradient count the links.
        let y = (0..500_000).fold(x.clone(), |y, _| y * &one + &x);
        assert_eq!(y.to_vec::<f64>()?, [500_001.0, 1_000_002.0]);
        assert_eq!(y.sum_all().backward()?.wrt(&x).to_vec::<f64>()?, [500_001.0; 2]);
        drop(y);
        assert!(heap::live() < before + (4 << 20), "the graph was not freed");
        Ok(())
    });
}

#[test]
fn long_chains_through_transforms_checkpoints_and_transfers_drop() {
    alone(|| {
        let (x, devices) = (Tensor::from(0.0).requires_grad(), [Device::cpu(0), Device::cpu(1)]);
        // Near zero, sin is the identity, so every derivative is known exactly.
        let slope = grad(|x| (0..50_000).fold(x.clone(), |y, _| y.sin()))(&x);
        assert_eq!(slope.item::<f64>()?, 1.0);
        let blocks = (0..50_000).fold(x.clone(), |y, _| checkpoint(&y, Tensor::sin));
        assert_eq!(
            blocks.backward_with(Backward::new().retain_graph(true))?.wrt(&x).item::<f64>()?,
            1.0
        );
        let hops = (1..=20_000).fold(x.clone(), |y, hop| y.to(&devices[hop % 2]));
        assert_eq!(hops.backward()?.wrt(&x).item::<f64>()?, 1.0);
        Ok(())
    });
}

#[test]
fn a_hundred_thousand_steps_that_read_nothing_run_in_flat_memory() {
    alone(|| {
        let device = Device::cpu(2);
        let layers = vec![nn::Linear::new(8, 16, &device)?, nn::Linear::new(16, 2, &device)?];
        let mut optimizer = optim::AdamW::new(layers.params(), 1e-3);
        let loss = || {
            let x = Tensor::randn([4, 8], &device);
            x.apply(&layers[0])
                .relu()
                .apply(&layers[1])
                .cross_entropy(&x.select(1, 0).gt(0).cast(DType::I64))
        };
        let mut peak_of = |steps: usize| -> Result<usize> {
            heap::take_peak();
            (0..steps).try_for_each(|_| optimizer.step(&loss().backward()?))?;
            Ok(heap::take_peak())
        };
        let (early, late) = (peak_of(5000)?, peak_of(95_000)?);
        // A leak of three bytes a step would show.
        assert!(late <= early + (256 << 10), "the heap's peak grew from {early} to {late} bytes");
        assert!(loss().item::<f32>()? < 0.1, "the steps were not applied");
        Ok(())
    });
}
