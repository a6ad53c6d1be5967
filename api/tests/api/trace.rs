//! Recording a timeline, and the file and the table that are made of it.

use std::collections::HashMap;
use std::panic::catch_unwind;
use std::process::Command;
use std::sync::{Mutex, mpsc};
use std::{env, fs, thread};

use cantus::prelude::*;
use cantus::trace::{Event, EventKind};
use cantus::{Error, ErrorKind};
use cantus_runtime::Call;
use serde_json::Value;

use crate::fixtures::{Mlp, batch, weights};

/// Runs `body` in a process of its own, since a recording covers every test that runs beside it.
pub fn alone(body: impl FnOnce()) {
    if env::var_os("CANTUS_TEST_CHILD").is_some() {
        return body();
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args([thread::current().name().unwrap(), "--exact"]).env("CANTUS_TEST_CHILD", "1");
    let output = again.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

fn traced<T>(work: impl FnOnce() -> T) -> Trace {
    Trace::record(work).unwrap().1
}

fn named<'a>(trace: &'a Trace, name: &str) -> &'a Event {
    let found = trace.events().iter().find(|event| event.name == name);
    found.unwrap_or_else(|| panic!("no `{name}` in {:#?}", trace.events()))
}

/// The entries of the saved file, once they have passed what viewers demand.
fn saved(trace: &Trace) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    trace.save(&path).unwrap();
    let file: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let entries = file["traceEvents"].as_array().unwrap().clone();
    let of = |phase: &'static str| entries.iter().filter(move |entry| entry["ph"] == phase);
    let number = |entry: &Value, key: &str| entry[key].as_f64().unwrap();
    let lane = |entry: &Value| (entry["pid"].as_u64().unwrap(), entry["tid"].as_u64().unwrap());
    let names = of("M").filter(|entry| entry["name"] == "thread_name");
    let mut lanes: HashMap<_, Vec<[f64; 2]>> = names.map(|name| (lane(name), vec![])).collect();
    for slice in of("X") {
        let (start, length) = (number(slice, "ts"), number(slice, "dur"));
        assert!(start >= 0.0 && length >= 0.0 && slice["name"].is_string(), "{slice}");
        lanes.get_mut(&lane(slice)).unwrap().push([start, start + length]);
    }
    for slices in lanes.values_mut() {
        slices.sort_by(|a, b| a[0].total_cmp(&b[0]));
        assert!(slices.windows(2).all(|pair| pair[0][1] <= pair[1][0]), "slices overlap");
    }
    let mut starts: HashMap<_, _> = of("s").map(|start| (start["id"].as_u64(), start)).collect();
    assert_eq!((starts.len(), of("f").count()), (of("s").count(), of("s").count()));
    for finish in of("f") {
        let start = starts.remove(&finish["id"].as_u64()).unwrap();
        assert!(number(start, "ts") < number(finish, "ts") && start["cat"] == finish["cat"]);
        for end in [start, finish] {
            let holds = |slice: &[f64; 2]| (slice[0]..=slice[1]).contains(&number(end, "ts"));
            assert!(lanes[&lane(end)].iter().any(holds), "{end} lies in no slice");
        }
    }
    entries
}

#[test]
fn ops_and_transfers_have_their_shapes_lines_dependencies_and_memory() {
    alone(|| {
        let x = Tensor::ones([64, 32], &Device::cpu(0));
        // The copy is kept, or a race with its drop would decide how much memory the sum finds in use.
        let moved = || (x.matmul(&x.t()).to(&Device::cpu(1)), line!());
        let work = || {
            let (copy, line) = moved();
            (copy.sum(0), copy, line)
        };
        let ((sums, _copy, line), trace) = Trace::record(work).unwrap();
        assert!(sums.is_ready());
        let [product, copy, sum] = trace.events() else { panic!("{:#?}", trace.events()) };
        assert_eq!(
            (&*product.name, product.device, product.stream),
            ("matmul", "cpu:0", "compute")
        );
        assert_eq!(product.inputs, [(DType::F32, vec![64, 32]), (DType::F32, vec![32, 64])]);
        assert_eq!(product.outputs, [(DType::F32, vec![64, 64])]);
        assert_eq!((product.location.file(), product.location.line()), (file!(), line));
        assert_eq!((copy.kind, copy.bytes), (EventKind::Transfer, Some(64 * 64 * 4)));
        assert_eq!((copy.source, copy.device), (Some("cpu:0"), "cpu:1"));
        assert_eq!((&*sum.name, &*sum.primitive, sum.memory), ("sum", "reduce", Some(65 * 64 * 4)));
        assert_eq!([&product.needs[..], &copy.needs, &sum.needs], [&[][..], &[0], &[1]]);
        assert!(product.time.end <= copy.time.start && sum.time.end <= trace.duration());
        assert_eq!(trace.busy(&Device::cpu(1)), copy.duration() + sum.duration());

        let entries = saved(&trace);
        let count = |phase: &str| entries.iter().filter(|entry| entry["ph"] == phase).count();
        assert_eq!(["X", "s", "C"].map(count), [3, 2, 3]);
        let slice = entries.iter().find(|entry| entry["name"] == "matmul").unwrap();
        assert_eq!(slice["args"]["inputs"], "f32[64, 32], f32[32, 64]");
    });
}

#[test]
fn tiny_ops_chains_and_products_with_chains_appear_as_what_they_are() {
    alone(|| {
        let cpu = Device::cpu(0);
        let (small, large) = (Tensor::ones(4, &cpu), Tensor::ones([256, 256], &cpu));
        let trace = traced(|| (small.sin() * 2.0, large.cos().exp().tanh()));
        let (sin, product) = (named(&trace, "sin"), named(&trace, "mul"));
        assert_eq!(
            (sin.stream, product.stream, &product.needs[..]),
            ("callers", "callers", &[0][..])
        );
        assert_eq!(named(&trace, "cos + exp + tanh").outputs.len(), 1);

        // The actor pairs the two only if it finds both in its mail.
        let trace = traced(|| {
            let (running, started) = mpsc::channel();
            let (gate, closed) = mpsc::channel::<()>();
            let closed = Mutex::new(closed);
            let _held = Tensor::kernel(&[&small], 1, DType::F32, move |_, _| {
                let _ = (running.send(()), closed.lock().unwrap().recv());
                Ok(())
            });
            started.recv().unwrap();
            let y = large.matmul(&large).sin().exp();
            assert!(!y.is_ready());
            drop(gate);
            y
        });
        assert_eq!(named(&trace, "matmul + sin + exp").primitive, "matmul + sin + exp");
    });
}

#[test]
fn training_is_the_same_when_traced_and_its_file_and_table_are_whole() {
    alone(|| {
        let devices = [Device::cpu(0), Device::cpu(1)];
        let train = || {
            let model = DataParallel::new(Mlp::new(&devices[0]), &devices).unwrap();
            let mut optimizer = optim::AdamW::new(model.params(), 0.1);
            for step in 0..3 {
                let batch = batch(600, step, &devices[0]);
                optimizer.step(&model.backward(batch.each_ref(), Mlp::loss).unwrap().1).unwrap();
            }
            weights(&model)
        };
        let (result, trace) = Trace::record(train).unwrap();
        assert_eq!(result, train());
        for (at, event) in trace.events().iter().enumerate() {
            let made_before =
                |&need: &usize| need < at && trace.events()[need].time.end <= event.time.start;
            assert!(event.needs.iter().all(made_before), "{event:#?}");
        }
        let updates = trace.events().iter().filter(|event| event.kind == EventKind::Commit);
        assert_eq!(updates.filter(|event| event.primitive == "update").count(), 3 * 2);
        let slices = saved(&trace).into_iter().filter(|entry| entry["ph"] == "X");
        assert_eq!(slices.count(), trace.events().len());

        let table = format!("{trace:.1000}");
        let count = |label: &str| {
            let row = table.lines().find_map(|row| row.strip_prefix(&format!("{label}  ")));
            row.unwrap().split_whitespace().next().unwrap().to_owned()
        };
        assert_eq!([count("tanh"), count("tanh (backward)")], ["6", "6"], "{table}");
        assert_eq!(count("all_reduce"), (3 * 4).to_string(), "a sum for each step and parameter");
        let shares = table.lines().filter_map(|row| row.strip_suffix('%')?.rsplit(' ').next());
        let total: f64 = shares.map(|share| share.parse::<f64>().unwrap()).sum();
        assert!((total - 100.0).abs() < 2.0, "{table}");
        assert_eq!(format!("{trace:.3}").lines().count(), 1 + 3 + 1 + 1);
    });
}

#[test]
fn callers_that_work_at_once_get_lanes_that_do_not_overlap() {
    alone(|| {
        let x = Tensor::ones(1000, &Device::cpu(0));
        let work = || (0..300).fold(x.clone(), |x, _| x.sin());
        let trace = traced(|| thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work)))));
        assert_eq!(saved(&trace).iter().filter(|entry| entry["ph"] == "s").count(), 4 * 299);
    });
}

#[test]
fn failures_are_marked_and_a_skipped_step_is_still_reported() {
    alone(|| {
        let cpu = Device::cpu(0);
        let model = Mlp::new(&cpu);
        let mut optimizer = optim::Sgd::new(model.params(), 0.1);
        let ([x, _], labels) = (batch(2, 1, &cpu), Tensor::new([0, 7], &cpu));
        let trace = traced(|| {
            optimizer.step(&model.loss([&x, &labels]).backward().unwrap()).unwrap();
            x.matmul(&x)
        });
        let failures = trace.events().iter().filter(|event| event.kind == EventKind::Failure);
        let mut names = Vec::from_iter(failures.map(|event| &*event.name));
        names.sort_unstable();
        assert_eq!(names, ["cross_entropy", "matmul", "step"]);
        assert!(trace.to_string().contains("failures: 3"));
        assert_eq!(saved(&trace).iter().filter(|entry| entry["ph"] == "i").count(), 3);
        traced(|| ());
        assert_eq!(cpu.synchronize().unwrap_err().kind(), ErrorKind::Index);
    });
}

#[test]
fn there_is_one_recording_at_a_time_and_a_panic_ends_it() {
    alone(|| {
        let x = Tensor::ones(4, &Device::cpu(0));
        let (inner, outer) = Trace::record(|| (Trace::record(|| x.cos()), x.sin()).0).unwrap();
        assert!(inner.unwrap_err().to_string().contains("already being recorded"));
        assert_eq!(Vec::from_iter(outer.events().iter().map(|event| &*event.name)), ["sin"]);

        assert!(catch_unwind(|| Trace::record(|| panic!("on purpose"))).is_err());
        let empty = traced(|| ());
        assert!(empty.events().is_empty() && saved(&empty).is_empty());
        assert!(!empty.to_string().contains("NaN"));
        let error = empty.save(env::temp_dir()).unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cannot save"));
    });
}

#[test]
fn a_trace_that_is_cut_off_says_so() {
    alone(|| {
        let x = Tensor::ones(4, &Device::cpu(0));
        let (_, trace) = Trace::record_at_most(10, || (0..25).fold(x, |x, _| x.sin())).unwrap();
        let note = "cut off after 10 events: 15 more were left out";
        assert_eq!((trace.events().len(), trace.dropped()), (10, 15));
        assert!(trace.to_string().ends_with(note));
        assert!(saved(&trace).iter().any(|entry| entry["name"] == note));
    });
}

#[test]
fn odd_names_and_messages_stay_text() {
    const ODD: &str = "a\"},{\\u0041\n\0\u{1b}é";
    alone(|| {
        let x = Tensor::ones(4, &Device::cpu(0));
        let call = Call { name: ODD, ..Call::current_or("") };
        let trace = traced(|| {
            (
                call.serve(|| x.sin()),
                Tensor::kernel(&[&x], 1, DType::F32, |_, _| {
                    Err(Error::new(ErrorKind::Kernel, ODD))
                }),
            )
        });
        let entries = saved(&trace);
        assert!(entries.iter().any(|entry| entry["name"] == ODD));
        let messages = entries.iter().filter_map(|entry| entry["args"]["error"].as_str());
        assert_eq!(messages.filter(|message| message.starts_with(ODD)).count(), 1);
        assert!(!trace.to_string().contains(['\0', '\u{1b}']));
    });
}
