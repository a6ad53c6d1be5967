//! What becomes of state after a failure must not depend on whether that failure is known yet.

use cantus::ErrorKind;
use cantus::io::Stateful;
use cantus::prelude::*;

use crate::gate::gate;
use crate::process::{on_gpu, on_this_machine};

/// Makes the device's own queue set its memory limit, between the ops before and after, if the result is kept.
fn queue_limit(device: &Device, bytes: usize) -> Tensor {
    let own = device.clone();
    Tensor::kernel(&[Tensor::zeros(0, device)], 0, DType::F32, move |_, _| {
        own.set_memory_limit(bytes);
        Ok(())
    })
}

#[test]
fn a_step_that_has_no_memory_for_its_state_is_the_only_one_skipped() {
    on_this_machine(&[], || {
        let device = Device::cpu(0);
        for is_known in [false, true] {
            let x = Param::new(Tensor::ones(100_000, &device)).unwrap();
            let mut optimizer = optim::Adam::new([x.clone()], 0.25);
            let gradients = x.tensor().sum_all().backward().unwrap();
            let (_held, open) = gate(&device);
            let open = (!is_known).then_some(open);
            let _lowered = queue_limit(&device, 0);
            optimizer.step(&gradients).unwrap();
            let _lifted = queue_limit(&device, usize::MAX);
            if is_known {
                x.tensor().wait().unwrap();
            }
            optimizer.step(&gradients).unwrap();
            drop(open);
            assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::OutOfMemory);
            device.synchronize().unwrap();
            assert!((x.tensor().at(0).item::<f32>().unwrap() - 0.75).abs() < 1e-6);
            assert_eq!(optimizer.state().unwrap()["0.step"].item::<f64>().unwrap(), 1.0);
        }
    });
}

fn assignment_revives_a_failed_parameter(device: &Device) {
    let fresh = || Tensor::new([3f32], device);
    for is_known in [false, true] {
        let (zero, open) = gate(&Device::cpu(0));
        let open = (!is_known).then_some(open);
        let table = Tensor::new([1f32, 2.0], device) + zero.to(device);
        let bad = || table.index_select(0, &Tensor::new([5], device));
        let [set, shared, skipped, guarded] = [(); 4].map(|()| Param::new(bad()).unwrap());
        let (old, elsewhere) = (shared.tensor(), Device::cpu(2));
        let sound = Param::new(fresh().to(&elsewhere)).unwrap();
        if is_known {
            guarded.tensor().wait().unwrap_err();
        }
        set.set(&fresh()).unwrap();
        Param::update_all(&[(&shared, &fresh())]).unwrap();
        Param::update_all(&[(&skipped, &fresh()), (&sound, &bad().to(&elsewhere))]).unwrap();
        Param::update_all_if(&Tensor::new(false, device), &[(&guarded, &fresh())]).unwrap();
        drop(open);
        for param in [set, shared, sound] {
            assert_eq!((param.tensor() + 1.0).item::<f32>().unwrap(), 4.0);
        }
        for failed in [old, skipped.tensor(), guarded.tensor()] {
            assert_eq!(failed.wait().unwrap_err().op(), Some("index_select"));
        }
    }
}

#[test]
fn assignment_revives_a_failed_parameter_on_a_cpu() {
    on_this_machine(&[], || assignment_revives_a_failed_parameter(&Device::cpu(1)));
}

#[test]
fn assignment_revives_a_failed_parameter_on_a_gpu() {
    on_gpu(assignment_revives_a_failed_parameter);
}

#[test]
fn a_replica_whose_loss_fails_and_reaches_no_parameter_stops_the_step() {
    on_this_machine(&[], || {
        let devices = [Device::cpu(0), Device::cpu(1)];
        let model = DataParallel::new(Param::new(Tensor::from(1f32)).unwrap(), &devices).unwrap();
        let x = Tensor::ones(2, &devices[0]).requires_grad();
        let loss = |scale: &Param, [x]: [&Tensor; 1]| match scale.device() == devices[0] {
            true => (x * scale.tensor()).sum_all(),
            false => x.index_select(0, &Tensor::new([7], &devices[1])).sum_all(),
        };
        let (_, gradients) = model.backward([&x], loss).unwrap();
        optim::Sgd::new(model.params(), 0.5).step(&gradients).unwrap();
        assert_eq!(devices[0].synchronize().unwrap_err().op(), Some("index_select"));
        assert!(model.replicas().all(|scale| scale.tensor().item::<f32>().unwrap() == 1.0));
    });
}
