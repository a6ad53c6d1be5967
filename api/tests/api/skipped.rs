//! A skipped update is reported once, to its owner.

use std::process::Command;
use std::thread;

use cantus::{ErrorKind, io, prelude::*};

use crate::fixtures::{gated, own_device, values};

/// A number that fails on `device`, with a cause of its own.
fn failing(device: &Device) -> Tensor {
    Tensor::zeros(1, device).index_select(0, &Tensor::new([7], device)).reshape(())
}

fn param(device: &Device) -> Param {
    Param::new(Tensor::ones((), device)).unwrap()
}

fn set_well(param: &Param) -> Result<()> {
    param.set(&(param.tensor().detach() + 1))
}

#[track_caller]
fn assert_is_the_skip(outcome: Result<()>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index);
    assert!(error.to_string().contains("an update was skipped"), "{error}");
}

#[test]
fn the_update_after_the_next_reports_it_and_does_nothing() -> Result<()> {
    let device = own_device();
    let (own, other) = (param(&device), param(&device));
    own.set(&failing(&device))?;
    (0..4).try_for_each(|_| set_well(&other))?;
    set_well(&own)?;
    assert_is_the_skip(set_well(&own));
    (0..3).try_for_each(|_| set_well(&own))?;
    assert_eq!(values(&own.tensor()), [5.0]);
    device.synchronize()
}

#[test]
fn steps_and_assignments_report_each_others_skips() -> Result<()> {
    let device = own_device();
    let weight = param(&device);
    let mut optimizer = optim::Sgd::new([weight.clone()], 0.1);
    let mut step = |factor: Tensor| optimizer.step(&(weight.tensor() * factor).backward()?);
    let one = || Tensor::ones((), &device);
    step(failing(&device))?;
    set_well(&weight)?;
    assert_is_the_skip(set_well(&weight));
    weight.set(&failing(&device))?;
    step(one())?;
    assert_is_the_skip(step(one()));
    (0..3).try_for_each(|_| step(one()))?;
    device.synchronize()
}

#[test]
fn it_is_not_told_to_other_threads_or_to_saves_of_other_tensors() -> Result<()> {
    let (device, folder) = (own_device(), tempfile::tempdir()?);
    let (own, other) = (param(&device), param(&device));
    own.set(&failing(&device))?;
    thread::scope(|threads| threads.spawn(|| device.synchronize()).join().unwrap())?;
    own_device().synchronize()?;
    io::save_module(folder.path().join("other"), &other)?;
    io::save_npy(folder.path().join("other.npy"), &other.tensor())?;
    assert_is_the_skip(device.synchronize());
    device.synchronize()
}

#[test]
fn every_way_to_save_its_parameters_reports_it_on_any_thread() -> Result<()> {
    let (device, folder) = (own_device(), tempfile::tempdir()?);
    let (own, path) = (param(&device), folder.path().join("saved"));
    let saves: [&(dyn Fn() -> Result<()> + Sync); 5] = [
        &|| io::save_module(&path, &own),
        &|| io::save(&path, &io::state_of(&own)?),
        &|| io::save_npz(&path, &io::state_of(&own)?),
        &|| io::save_npy(&path, &own.tensor()),
        &|| io::Checkpoint::new().model("model", &own).save(&path),
    ];
    for save in saves {
        own.set(&failing(&device))?;
        set_well(&own)?;
        assert_is_the_skip(thread::scope(|threads| threads.spawn(save).join().unwrap()));
        save()?;
    }
    device.synchronize()
}

#[test]
fn a_load_does_not_fail_for_it_and_leaves_it_to_be_reported() -> Result<()> {
    let device = own_device();
    let own = param(&device);
    let state = io::state_of(&own)?;
    own.set(&failing(&device))?;
    (0..4).try_for_each(|_| io::load_module(&state, &own))?;
    assert_is_the_skip(device.synchronize());
    Ok(())
}

#[test]
fn one_cause_is_reported_once_however_many_updates_it_skips() -> Result<()> {
    let devices = [own_device(), own_device()];
    let norms = vec![nn::BatchNorm::new(1, &devices[0])?, nn::BatchNorm::new(1, &devices[0])?];
    let model = DataParallel::new(norms, &devices)?;
    let of = |at: usize| model.replicas().flat_map(move |net| net[at].params());
    let mut optimizers = [0, 1].map(|at| optim::Sgd::new(of(at), 0.1));
    let mut reports = 0;
    for step in 0..6 {
        let mut x = Tensor::randn([4, 1], &devices[0]);
        if step == 0 {
            x += failing(&devices[0]);
        }
        let (loss, gradients) =
            model.backward([&x], |net, [x]| x.apply(&net[0]).apply(&net[1]).mean_all())?;
        assert_eq!(loss.wait().is_err(), step == 0);
        reports += optimizers.iter_mut().filter_map(|own| own.step(&gradients).err()).count();
    }
    assert_eq!(reports, 1);
    devices.iter().try_for_each(Device::synchronize)
}

#[test]
fn a_cause_that_lasts_is_reported_again() {
    let device = own_device();
    let (own, bad) = (param(&device), failing(&device));
    let outcomes = Vec::from_iter((0..6).map(|_| own.set(&bad).is_err()));
    assert_eq!(outcomes, [false, false, true, false, false, true]);
}

#[test]
fn updates_of_buffers_and_those_under_a_permit_never_wait() -> Result<()> {
    let device = own_device();
    let (own, buffer) = (param(&device), Param::buffer(Tensor::zeros((), &device))?);
    let (late, open) = gated(&Tensor::ones((), &device));
    (0..4).try_for_each(|_| buffer.set(&late))?;
    futures_executor::block_on(device.permit()).run(|| {
        own.set(&(&late + failing(&device)))?;
        (0..4).try_for_each(|_| set_well(&own))
    })?;
    drop(open);
    assert_is_the_skip(set_well(&own));
    Ok(())
}

#[test]
fn what_nobody_has_asked_about_is_printed_at_exit() -> Result<()> {
    const CHILD: &str = "CANTUS_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        let device = own_device();
        param(&device).set(&failing(&device))?;
        assert_is_the_skip(device.synchronize());
        // These are still queued at exit, and have one cause.
        let slow = Tensor::kernel(&[Tensor::ones((), &device)], (), DType::F32, |_, _| {
            thread::sleep(std::time::Duration::from_millis(50));
            Err(cantus::Error::new(ErrorKind::Argument, "the last batch is bad"))
        });
        return (0..2).try_for_each(|_| param(&device).set(&slow));
    }
    let name = thread::current().name().unwrap().to_owned();
    let output =
        Command::new(std::env::current_exe()?).args([&name, "--exact"]).env(CHILD, "1").output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.lines().count() == 1, "{stderr}");
    assert!(stderr.starts_with("cantus: an update was skipped: the last batch is bad"), "{stderr}");
    Ok(())
}

#[test]
fn an_optimizer_fails_if_a_part_of_its_model_was_replaced() -> Result<()> {
    let (device, other) = (own_device(), own_device());
    type Change<'a> = &'a dyn Fn(&mut Param) -> Result<()>;
    let changes: [Change; 4] = [
        &|part| part.move_to(&other),
        &|part| part.cast_to(DType::F64),
        &|part| part.move_to(&other).and_then(|()| part.move_to(&device)),
        &|part| io::load_module_to(&io::state_of(part)?, part, &device),
    ];
    for change in changes {
        let mut model = [param(&device), param(&device)];
        let mut optimizer = optim::Sgd::new(model.params(), 0.5);
        let gradients = |model: &[Param]| {
            model
                .iter()
                .map(|p| p.tensor().to(&device).cast(DType::F32))
                .reduce(|a, b| a + b)
                .unwrap()
                .backward()
        };
        // A changed clone, as for evaluating, leaves the model itself as it was.
        let mut clone = model[1].clone();
        change(&mut clone)?;
        optimizer.step(&gradients(&model[..1])?)?;
        optimizer.step(&gradients(&model)?)?;
        let old = model[1].clone();
        change(&mut model[1])?;
        // As when it was tied to another layer, the old cell may still be in use.
        assert!(optimizer.step(&gradients(&[old, model[1].clone()])?).is_err());
        let error = optimizer.step(&gradients(&model)?).unwrap_err().to_string();
        assert!(error.contains("was moved, cast or loaded"), "{error}");
        assert_eq!(model.each_ref().map(|p| values(&p.tensor())), [[0.0], [0.5]]);
    }
    Ok(())
}

#[test]
fn a_batch_that_overflows_leaves_all_running_statistics_as_they_were() -> Result<()> {
    let device = own_device();
    let cases = [
        (DType::F32, f32::INFINITY),
        (DType::F32, f32::NAN),
        (DType::F32, 1e30),
        (DType::F16, 6e4),
    ];
    for ((dtype, bad), momentum) in
        cases.into_iter().flat_map(|case| [(case, Some(0.1)), (case, None)])
    {
        let options = nn::BatchNormOptions::new().momentum(momentum);
        let [disturbed, calm] = [(); 2]
            .map(|()| nn::BatchNorm::new_with(2, options.clone(), (&device, dtype)).unwrap());
        let batch = |last: f32| Tensor::new([[1f32, 5.0], [3.0, last]], &device).cast(dtype);
        [2.0, bad, 4.0].into_iter().try_for_each(|last| batch(last).apply(&disturbed).wait())?;
        [2.0, 4.0].into_iter().try_for_each(|last| batch(last).apply(&calm).wait())?;
        for ((name, got), (_, want)) in disturbed.named_buffers().iter().zip(calm.named_buffers()) {
            assert_eq!(values(&got.tensor()), values(&want.tensor()), "{name}");
        }
    }
    device.synchronize()
}
