//! A save that runs out of room at any point, or is killed there, leaves the old files.
//!
//! The writer is a child with a limit on the size of its files. Passing it kills the child, unless that
//! signal is ignored; then the write fails as on a full disk.

#![cfg(unix)]

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use cantus::ErrorKind;
use cantus::io::{self, Checkpoint, Saving};
use cantus::prelude::*;

use super::{Folder, assert_fails, state};
use crate::fixtures::random;

/// The unit of `ulimit -f`.
const BLOCK: u64 = 512;
const FORMATS: [&str; 6] = ["checkpoint", "safetensors", "shards", "npy", "npz", "compressed"];

fn save(format: &str, folder: &Path, seed: u64) -> Result<()> {
    // The second shard is the larger, so that a save can end with the first in place.
    let mut tensors = state([("0", random(&[200], seed)), ("1", random(&[2000], seed))]);
    let path = folder.join("m.safetensors");
    match format {
        "checkpoint" => Checkpoint::new().part("all", &mut tensors).save(path),
        "safetensors" => io::save(path, &tensors),
        "shards" => io::save_with(path, &tensors, Saving::new().shard_size(1)),
        "npy" => io::save_npy(path, &tensors["1"]),
        "npz" => io::save_npz(path, &tensors),
        _ => io::save_npz_compressed(path, &tensors),
    }
}

#[test]
#[ignore = "the process that the other tests start"]
fn saves_without_room() {
    let Ok(format) = env::var("CANTUS_TEST_FORMAT") else { return };
    let error = assert_fails(save(&format, ".".as_ref(), 2), &["cannot save", "m.safetensors"]);
    assert_eq!(error.kind(), ErrorKind::Io, "{error}");
}

fn files(folder: &Folder) -> BTreeMap<String, Vec<u8>> {
    folder
        .names()
        .into_iter()
        .map(|name| (name.clone(), fs::read(folder.at(&name)).unwrap()))
        .collect()
}

/// Saves over good files of each format, with too little room, and shows each outcome to `check`.
fn cut_short(setup: &str, check: impl Fn(Output, &Folder, &BTreeMap<String, Vec<u8>>)) {
    for format in FORMATS {
        let folder = Folder::new();
        save(format, folder.path(), 1).unwrap();
        let old = files(&folder);
        let last = (old.values().map(Vec::len).max().unwrap() as u64 - 50) / BLOCK;
        for blocks in [0, 1, last / 2, last] {
            let child = Command::new("sh")
                .args(["-c", &format!("{setup}; ulimit -f {blocks}; exec \"$@\""), "sh"])
                .arg(env::current_exe().unwrap())
                .args(["--ignored", "--exact", "files::full::saves_without_room"])
                .env("CANTUS_TEST_FORMAT", format)
                .current_dir(folder.path())
                .output();
            check(child.unwrap(), &folder, &old);
        }
        save(format, folder.path(), 2).unwrap();
        assert_eq!(folder.names().len(), old.len(), "{format}: {:?}", folder.names());
    }
}

#[test]
fn a_full_disk_is_an_error_that_changes_no_file() {
    cut_short("trap '' XFSZ", |child, folder, old| {
        let text = String::from_utf8_lossy(&child.stdout);
        assert!(child.status.success() && text.contains(" 1 passed"), "{text}");
        assert_eq!(String::from_utf8_lossy(&child.stderr), "");
        assert!(files(folder) == *old, "{:?}", folder.names());
    });
}

#[test]
fn a_kill_in_the_middle_of_a_write_leaves_the_old_files() {
    cut_short("ulimit -c 0", |child, folder, old| {
        assert_eq!(child.status.code(), None, "it was not killed");
        let now = files(folder);
        assert!(old.iter().all(|(name, bytes)| now.get(name) == Some(bytes)));
        assert_eq!(now.keys().filter(|name| name.ends_with(".partial")).count(), 1);
    });
}
