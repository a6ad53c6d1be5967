//! A trace of a GPU has its streams, with times from the GPU and not from the launches.

use std::time::Duration;

use cantus::parallel::all_reduce;
use cantus::prelude::*;
use cantus::trace::{Event, EventKind};

use crate::oracle::{assert_close, cpu, whole};
use crate::process::{on_double, on_gpu};

fn only<'a>(trace: &'a Trace, device: &str, primitive: &str) -> &'a Event {
    let is_it = |event: &&Event| event.device == device && event.primitive == primitive;
    let found = Vec::from_iter(trace.events().iter().filter(is_it));
    assert_eq!(found.len(), 1, "`{primitive}` on {device} in {:#?}", trace.events());
    found[0]
}

#[test]
fn copies_and_kernels_lie_on_their_streams() {
    on_gpu(|gpu| {
        let x = whole(&[300, 300], DType::F32, 1);
        let (y, trace) = Trace::record(|| x.to(gpu).abs().to(&cpu())).unwrap();
        assert_close(&y, &x.abs(), 0.0, "a traced result");
        let events = ["upload", "abs", "download"].map(|name| only(&trace, "cuda:0", name));
        assert_eq!(events.map(|event| event.stream), ["upload", "compute", "download"]);
        assert_eq!(events.map(|event| event.bytes), [Some(360_000), None, Some(360_000)]);
        for pair in events.windows(2) {
            assert_eq!(trace.events()[pair[1].needs[0]].primitive, pair[0].primitive);
            assert!(pair[0].time.start < pair[1].time.end);
        }
        for event in events {
            assert!(event.launch.as_ref().unwrap().start <= event.time.start);
        }
        let folder = tempfile::tempdir().unwrap();
        trace.save(folder.path().join("gpu.json")).unwrap();
        let text = std::fs::read_to_string(folder.path().join("gpu.json")).unwrap();
        for lane in ["compute", "upload", "download", "launches"] {
            assert!(text.contains(&format!(r#"{{"name":"{lane}"}}"#)), "no lane {lane}");
        }
    });
}

#[test]
fn a_kernel_ends_when_the_gpu_has_run_it() {
    // The double runs nothing until the host has waited for this long.
    const LAG: Duration = Duration::from_millis(50);
    on_double(&[("CUDA_DOUBLE_LAG_US", "50000")], || {
        let x = Tensor::ones(8, &Device::cuda(0).unwrap());
        x.sin().to_vec::<f32>().unwrap();
        let trace = Trace::record(|| x.sin()).unwrap().1;
        let sin = only(&trace, "cuda:0", "sin");
        assert!(sin.time.end >= sin.launch.as_ref().unwrap().end + LAG / 2, "{sin:#?}");
    });
}

#[test]
fn collectives_and_peer_copies_are_tied_to_their_inputs() {
    on_double(&[], || {
        let gpus = [0, 1].map(|index| Device::cuda(index).unwrap());
        let parts = gpus.each_ref().map(|gpu| Tensor::ones(100, gpu));
        let work = || (all_reduce(&[parts[0].sin(), parts[1].cos()]), parts[0].exp().to(&gpus[1]));
        let trace = Trace::record(work).unwrap().1;
        let needs =
            |event: &Event, name| event.needs.iter().any(|&at| trace.events()[at].name == name);
        let sum = only(&trace, "host", "all_reduce");
        assert_eq!((sum.kind, sum.stream), (EventKind::Collective, "communication"));
        assert!(sum.bytes == Some(400) && needs(sum, "sin") && needs(sum, "cos"), "{sum:#?}");
        let copy = only(&trace, "cuda:1", "peer copy");
        assert!(copy.source == Some("cuda:0") && needs(copy, "exp"), "{copy:#?}");
    });
}

#[test]
fn a_bad_index_is_one_failure_however_many_see_it() {
    on_gpu(|gpu| {
        let (x, index) = (Tensor::ones(4, gpu), Tensor::new([9], gpu));
        let work = || {
            let picked = x.index_select(0, &index);
            assert!(picked.to_vec::<f32>().is_err() && picked.sin().to_vec::<f32>().is_err());
        };
        let trace = Trace::record(work).unwrap().1;
        let failures = trace.events().iter().filter(|event| event.kind == EventKind::Failure);
        let failures = Vec::from_iter(failures.map(|event| (&*event.name, event.device)));
        assert_eq!(failures, [("index_select", "cuda:0")]);
    });
}
