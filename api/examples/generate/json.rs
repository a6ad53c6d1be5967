//! A model's JSON files. An error names the file, and the key whose value is wrong.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Outcome;

/// What `parse` makes of the file, which may start with the byte order mark that Windows editors add.
pub fn read<T>(path: &Path, parse: impl FnOnce(&Value) -> Outcome<T>) -> Outcome<T> {
    let read = || {
        let text = fs::read_to_string(path)?;
        parse(&serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    read().map_err(|error| format!("{}: {error}", path.display()).into())
}

pub fn typed<T: DeserializeOwned>(value: &Value) -> Outcome<T> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string().into())
}
