//! Names and paths stay text in every file that Cantus writes.

use cantus::io::{self, Archive, Saving};
use cantus::prelude::*;
use cantus_runtime::Call;

use super::{Folder, bits, load, state};

const ODD: &str = "a\"]; b -> c [\\N&lt;<b>\n\r\u{1b}東京";

#[test]
fn a_tensor_keeps_any_name() {
    let folder = Folder::new();
    let tensors = state([ODD, "../../up", "/", "", "x.npy"].map(|name| (name, Tensor::from(1))));
    let path = folder.at("東 京's #1%.safetensors");
    for save in [io::save, io::save_npz, io::save_npz_compressed] {
        save(&path, &tensors).unwrap();
        assert_eq!(bits(&load(&path).unwrap()), bits(&tensors));
    }
    io::save_with(&path, &tensors, Saving::new().shard_size(8).metadata(ODD, ODD)).unwrap();
    assert_eq!(bits(&load(&path).unwrap()), bits(&tensors));
    assert_eq!(Archive::open(&path).unwrap().metadata()[ODD], ODD);
    assert_eq!(folder.names().len(), 4);
}

/// An op's name and the path of its source file are parts of one label.
#[test]
fn a_label_stays_text_in_dot() {
    let x = Tensor::from(1.0).requires_grad();
    let y = Call { name: ODD, ..Call::current_or("") }.serve(|| x.sin());
    let dot = y.graph().unwrap().to_dot();
    let start = r#"    n1 [label="a\"]; b -> c [\\N&amp;lt;<b>\n\\r\\u{1b}東京: "#;
    assert!(dot.lines().any(|line| line.starts_with(start)), "{dot}");
    assert!(!dot.replace('\n', "").contains(char::is_control));
}
