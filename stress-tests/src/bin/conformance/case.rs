//! The format of a case, and reading a folder of them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use serde::Deserialize;

use crate::stored::Stored;

/// One call, and what it must give.
#[derive(Deserialize)]
pub struct Case {
    pub id: String,
    pub op: String,
    pub args: BTreeMap<String, serde_json::Value>,
    pub out: Option<Vec<Expected>>,
    /// Whether the call must be refused.
    #[serde(default)]
    pub error: bool,
    pub grad: Option<Derivatives>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Derivatives {
    /// Names of arguments; `tensors.1` is an item of a list.
    pub wrt: Vec<String>,
    /// One for each of the leading floating-point or complex outputs.
    pub cotangents: Vec<Stored>,
    /// One for each of `wrt`.
    #[serde(default)]
    pub tangents: Vec<Stored>,
    pub vjp: Vec<Expected>,
    pub jvp: Option<Vec<Expected>>,
    pub hvp: Option<Vec<Expected>>,
}

/// A right answer, and how far from it a result may be.
#[derive(Deserialize)]
pub struct Expected {
    #[serde(flatten)]
    pub tensor: Stored,
    pub rtol: f64,
    pub atol: f64,
}

/// The cases of every `*.jsonl.gz` in `folder`, in the order of the files' names.
pub fn load(folder: &Path) -> Result<Vec<Case>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(".jsonl.gz"));
    paths.sort();
    let mut cases = Vec::new();
    for path in paths {
        cases.extend(load_file(&path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok(cases)
}

/// Of each op, at most `count` cases with a result and `count` refusals, evenly spaced.
pub fn sample(cases: Vec<Case>, count: usize) -> Vec<Case> {
    let mut groups = BTreeMap::<_, Vec<Case>>::new();
    for case in cases {
        groups.entry((case.op.clone(), case.error)).or_default().push(case);
    }
    let spaced = |group: Vec<Case>| {
        let step = group.len().div_ceil(count);
        // An op's first case tends to be a scalar or empty, so each stretch gives its middle.
        group.into_iter().skip(step / 2).step_by(step)
    };
    groups.into_values().flat_map(spaced).collect()
}

fn load_file(path: &Path) -> Result<Vec<Case>> {
    let lines = BufReader::new(MultiGzDecoder::new(File::open(path)?)).lines();
    lines
        .zip(1..)
        .map(|(line, number)| serde_json::from_str(&line?).context(format!("line {number}")))
        .collect()
}
