//! Writes Chrome's JSON trace format, in which a device is a process and a lane is a thread.
//!
//! Viewers drop slices that overlap without nesting. So a stream on which several threads work at once
//! gets as many lanes as it needs.

use std::collections::{BTreeMap, HashMap};
use std::io::{Result, Write};
use std::ops::Range;
use std::time::Duration;

use cantus_runtime::sort_by_key;
use serde_json::{Map, Value, json};

use super::{Event, EventKind, Trace, label};
use crate::DType;

/// From the top of a device's lanes to the bottom.
const STREAMS: [&str; 7] =
    ["compute", "upload", "download", "communication", "launches", "callers", "failures"];

/// An event, or its launch, in its lane.
#[derive(Clone, Copy, Default)]
struct Slice {
    pid: usize,
    tid: usize,
    start: Duration,
    end: Duration,
}

impl Slice {
    /// Where arrows start and end: clear of its neighbours, however a viewer rounds.
    fn middle(&self) -> Duration {
        (self.start + self.end) / 2
    }
}

struct Writer<W> {
    sink: W,
    is_first: bool,
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

pub(super) fn write(trace: &Trace, mut sink: impl Write) -> Result<()> {
    write!(sink, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    let (mut writer, events) = (Writer { sink, is_first: true }, trace.events());
    let slices = writer.lanes(events)?;
    let mut memory = HashMap::new();
    for (event, [own, launch]) in events.iter().zip(&slices) {
        writer.slice(event, own, category(event.kind), details(event))?;
        if event.launch.is_some() {
            writer.slice(event, launch, "launch", json!({ "site": event.location.to_string() }))?;
        }
        if let Some(bytes) = event.memory
            && memory.insert(own.pid, bytes) != Some(bytes)
        {
            let ts = micros(event.launch.as_ref().unwrap_or(&event.time).end);
            let args = json!({ "bytes": bytes });
            writer.put(
                json!({ "ph": "C", "name": "memory", "pid": own.pid, "ts": ts, "args": args }),
            )?;
        }
    }
    let pairs = events.iter().zip(&slices).flat_map(|(event, [to, _])| {
        event.needs.iter().map(|&at| &slices[at][0]).map(move |from| (from, to))
    });
    // Two GPUs' clocks can disagree by more than a tiny op takes, and an arrow cannot point back.
    for (id, (from, to)) in pairs.filter(|(from, to)| from.middle() < to.middle()).enumerate() {
        for (phase, end) in [("s", from), ("f", to)] {
            writer.put(json!({
                "ph": phase, "bp": "e", "id": id + 1, "name": "input", "cat": "dependency",
                "pid": end.pid, "tid": end.tid, "ts": micros(end.middle()),
            }))?;
        }
    }
    if let Some(note) = trace.cut_off() {
        let ts = micros(events.last().map_or(Duration::ZERO, |event| event.time.start));
        writer.put(json!({ "ph": "i", "s": "g", "name": note, "cat": "trace", "ts": ts }))?;
    }
    writeln!(writer.sink, "\n]}}")
}

impl<W: Write> Writer<W> {
    fn put(&mut self, entry: Value) -> Result<()> {
        let comma = if std::mem::take(&mut self.is_first) { "" } else { "," };
        write!(self.sink, "{comma}\n{entry}")
    }

    /// Names the lanes, and gives the slices of each event and of its launch.
    fn lanes(&mut self, events: &[Event]) -> Result<Vec<[Slice; 2]>> {
        type Entries<'a> = Vec<(&'a Range<Duration>, usize, usize)>;
        let mut devices = BTreeMap::<_, BTreeMap<_, Entries>>::new();
        let ranked = |stream| (STREAMS.iter().position(|&known| known == stream), stream);
        for (at, event) in events.iter().enumerate() {
            // By length, so that `cpu:10` follows `cpu:9`.
            let key = (event.device == "host", event.device.len(), event.device);
            let streams = devices.entry(key).or_default();
            streams.entry(ranked(event.stream)).or_default().push((&event.time, at, 0));
            if let Some(launch) = &event.launch {
                streams.entry(ranked("launches")).or_default().push((launch, at, 1));
            }
        }
        let mut slices = vec![[Slice::default(); 2]; events.len()];
        // No thread has the number of a process, or viewers would take it for a main thread.
        let mut tid = devices.len();
        for (pid, ((_, _, device), streams)) in (1..).zip(devices) {
            self.name("process", pid, pid, device)?;
            for ((_, stream), mut entries) in streams {
                sort_by_key(&mut entries, |(time, ..)| (time.start, time.end));
                // Each lane's number, and when it is free.
                let mut lanes = Vec::<(usize, Duration)>::new();
                for (&Range { start, end }, at, which) in entries {
                    let lane = lanes.iter().position(|lane| lane.1 <= start).unwrap_or(lanes.len());
                    if lane == lanes.len() {
                        tid += 1;
                        lanes.push((tid, end));
                        let number =
                            if lane == 0 { String::new() } else { format!(" #{}", lane + 1) };
                        self.name("thread", pid, tid, &format!("{stream}{number}"))?;
                    }
                    lanes[lane].1 = end;
                    slices[at][which] = Slice { pid, tid: lanes[lane].0, start, end };
                }
            }
        }
        Ok(slices)
    }

    fn name(&mut self, what: &str, pid: usize, tid: usize, name: &str) -> Result<()> {
        let entries =
            [("name", json!({ "name": name })), ("sort_index", json!({ "sort_index": tid }))];
        entries.into_iter().try_for_each(|(key, args)| {
            let name = format!("{what}_{key}");
            self.put(json!({ "ph": "M", "name": name, "pid": pid, "tid": tid, "args": args }))
        })
    }

    fn slice(&mut self, event: &Event, slice: &Slice, category: &str, args: Value) -> Result<()> {
        let mut entry = json!({
            "name": label(event), "cat": category, "pid": slice.pid, "tid": slice.tid,
            "ts": micros(slice.start), "args": args,
        });
        if event.kind == EventKind::Failure {
            (entry["ph"], entry["s"]) = ("i".into(), "t".into());
        } else {
            // Rounding must not make it overlap a slice that begins at its very end.
            let length = (slice.end - slice.start).saturating_sub(Duration::from_nanos(2));
            (entry["ph"], entry["dur"]) = ("X".into(), micros(length).into());
        }
        self.put(entry)
    }
}

fn category(kind: EventKind) -> &'static str {
    match kind {
        EventKind::Transfer => "transfer",
        EventKind::Collective => "collective",
        EventKind::Commit => "commit",
        EventKind::Failure => "failure",
        _ => "op",
    }
}

fn details(event: &Event) -> Value {
    let list = |operands: &[(DType, Vec<usize>)]| {
        let each = operands.iter().map(|(dtype, shape)| format!("{dtype}{shape:?}"));
        each.collect::<Vec<_>>().join(", ")
    };
    let all = [
        ("primitive", json!(event.primitive)),
        ("site", json!(event.location.to_string())),
        ("inputs", json!(list(&event.inputs))),
        ("outputs", json!(list(&event.outputs))),
        ("bytes", json!(event.bytes)),
        ("source", json!(event.source)),
        ("error", json!(event.error)),
    ];
    let given = all.into_iter().filter(|(_, value)| !value.is_null() && value != "");
    let mut details = Map::new();
    details.extend(given.map(|(key, value)| (key.to_owned(), value)));
    details.into()
}
