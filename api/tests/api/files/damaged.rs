//! Truncated, lying and foreign files get an error that names the file and the cause.

use std::io::{Cursor, Write};
use std::sync::mpsc;
use std::{fs, thread};

use cantus::ErrorKind;
use cantus::io::{self, Archive};
use cantus::prelude::*;

use super::{Folder, assert_fails, load, npy, safetensors, state};
use crate::fixtures::{own_device, random};

#[track_caller]
fn assert_rejected(bytes: impl AsRef<[u8]>, cause: &str) {
    let folder = Folder::new();
    let error = assert_fails(load(folder.write("given.bin", bytes)), &["given.bin", cause]);
    assert_eq!(error.kind(), ErrorKind::Format, "{error}");
}

fn tensors() -> io::State {
    state([("a", random(&[2, 3], 1)), ("b", Tensor::from([true, false]))])
}

/// Safetensors, `.npy`, and `.npz` without and with compression.
fn samples() -> [Vec<u8>; 4] {
    let folder = Folder::new();
    io::save(folder.at("0"), &tensors()).unwrap();
    io::save_npy(folder.at("1"), &tensors()["a"]).unwrap();
    io::save_npz(folder.at("2"), &tensors()).unwrap();
    io::save_npz_compressed(folder.at("3"), &tensors()).unwrap();
    ["0", "1", "2", "3"].map(|name| fs::read(folder.at(name)).unwrap())
}

/// A compressed zip file of one member, which claims `size` bytes.
fn zipped(name: &str, contents: &[u8], size: u32) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(contents).unwrap();
    let mut bytes = zip.finish().unwrap().into_inner();
    let record = bytes.windows(4).rposition(|four| four == b"PK\x01\x02").unwrap();
    bytes[record + 24..][..4].copy_from_slice(&size.to_le_bytes());
    bytes
}

#[test]
fn every_truncation_is_rejected() {
    for sample in samples() {
        (0..sample.len()).for_each(|len| assert_rejected(&sample[..len], ""));
    }
}

#[test]
fn a_lying_safetensors_header_is_rejected() {
    let field = |name, shape, offsets| {
        format!(r#""{name}":{{"dtype":"U8","shape":{shape},"data_offsets":{offsets}}}"#)
    };
    let file = |fields: &[String]| safetensors(&format!("{{{}}}", fields.join(",")), &[0; 4]);
    assert_rejected([&u64::MAX.to_le_bytes()[..], b"{}"].concat(), "header claims");
    assert_rejected(file(&[field("a", "[1099511627776]", "[0,4]")]), "takes 1099511627776");
    assert_rejected(file(&[field("a", "[1099511627776]", "[0,1099511627776]")]), "truncated");
    assert_rejected(file(&[field("a", "[4294967296,4294967296,0]", "[0,0]")]), "limit");
    assert_rejected(file(&[field("a", "[-4]", "[0,4]")]), "\"shape\" is invalid");
    assert_rejected(file(&[field("a", "[4]", "[4,0]")]), "not a start and an end");
    assert_rejected(file(&[field("a", "[4]", "[0,4]"), field("b", "[2]", "[2,4]")]), "overlaps");
    assert_rejected(file(&[field("a", "[4]", "[0,4]"), field("a", "[4]", "[0,4]")]), "twice");
    assert_rejected(file(&[field("a", "[2]", "[2,4]")]), "gap");
    assert_rejected(file(&[field("a", "[2]", "[0,2]")]), "2 stray bytes");
    assert_rejected(safetensors(&format!("{{\"a\":{}", "[".repeat(99_999)), &[]), "recursion");
}

#[test]
fn numpy_files_that_lie_or_hold_no_numbers_are_rejected() {
    assert_rejected(npy("'<f8'", "False", "(1099511627776,)", &[0; 8]), "truncated");
    assert_rejected(npy("'|u1'", "False", "(1,)", &[0; 8]), "several arrays");
    assert_rejected(npy("'|u1'", "False", "(-1,)", &[0]), "header is invalid");
    assert_rejected(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "header claims 4294967295");
    assert_rejected(b"\x93NUMPY\x04\x00\x00\x00", "version, 4.0");
    for (descr, cause) in [
        ("'|O'", "Python objects"),
        ("'<U1'", "strings"),
        ("'<V2'", "bf16"),
        ("'<M8[s]'", "dates"),
        ("[('x', '<f4')]", "structured"),
    ] {
        assert_rejected(npy(descr, "False", "(1,)", &[0; 4]), cause);
    }
}

#[test]
fn a_zip_is_not_inflated_beyond_its_header_its_data_or_the_memory_limit() {
    let array = |claimed: usize, real: usize| {
        let file = npy("'|u1'", "False", &format!("({claimed},)"), &vec![0; real]);
        zipped("x.npy", &file, (file.len() - real + claimed) as u32)
    };
    assert_rejected(array(4_000_000_000, 10), "cannot hold");
    assert_rejected(array(20_000, 10), "compressed data is damaged");
    assert_rejected(array(10, 4 << 20), "more than its stated size");

    let (folder, device) = (Folder::new(), own_device());
    let bomb = folder.write("bomb.npz", array(4 << 20, 4 << 20));
    assert_eq!(io::load_npy(&bomb, &device).unwrap().shape().unwrap(), [4 << 20]);
    device.set_memory_limit(1 << 20);
    assert_eq!(
        assert_fails(io::load(&bomb, &device), &["bomb.npz"]).kind(),
        ErrorKind::OutOfMemory
    );
}

#[test]
fn a_zip_that_misplaces_its_list_of_members_loses_none_in_silence() {
    let (folder, device) = (Folder::new(), own_device());
    let array = npy("'|u1'", "False", "(1,)", &[7]);
    // Its members end in descriptors.
    let mut zip = zip::ZipWriter::new_stream(Vec::new());
    for name in ["a.npy", "b.npy"] {
        zip.start_file(name, zip::write::SimpleFileOptions::default().large_file(true)).unwrap();
        zip.write_all(&array).unwrap();
    }
    let mut file = zip.finish().unwrap().into_inner();
    assert_eq!(io::load(folder.write("x.npz", &file), &device).unwrap().len(), 2);
    let end = file.len() - 22;
    for count in [0, 1] {
        for start in (0..file.len() as u32).chain([1 << 20]) {
            file[end + 8..][..4].copy_from_slice(&[count, 0, count, 0]);
            file[end + 16..][..4].copy_from_slice(&start.to_le_bytes());
            assert_rejected(&file, "");
        }
    }
    io::save_npz(folder.at("none.npz"), &io::State::new()).unwrap();
    assert!(io::load(folder.at("none.npz"), &device).unwrap().is_empty());
}

#[test]
fn other_kinds_of_file_are_named() {
    assert_rejected(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "pickle");
    assert_rejected(zipped("archive/data.pkl", b".", 1), "pickle");
    assert_rejected("version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS");
    assert_rejected("\n<!DOCTYPE html><title>404</title>", "HTML");
    assert_rejected(r#"{"n_layer": 12}"#, "weight_map");
    assert_rejected("```json\n{}", "not a safetensors file");
    assert_rejected("x,y\n1,2\n3,4\n", "not a safetensors file");
    assert_eq!(assert_fails(load(Folder::new().at("none")), &["none"]).kind(), ErrorKind::Io);
}

#[test]
#[cfg(unix)]
fn an_open_archive_outlives_a_save_and_notices_a_truncation() {
    let (folder, cpu) = (Folder::new(), Device::cpu(0));
    let path = folder.at("x");
    let [first, second] = [1, 2].map(|value| {
        io::save(&path, &state([("x", Tensor::from(vec![value; 10_000]))])).unwrap();
        Archive::open(&path).unwrap()
    });
    fs::File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
    assert_eq!(first.tensor("x", &cpu).unwrap().to_vec::<i32>().unwrap(), [1; 10_000]);
    assert_fails(second.tensor("x", &cpu), &["truncated after it was opened"]);
}

#[test]
fn an_open_archive_notices_that_its_file_was_written_over() -> Result<()> {
    let (folder, cpu) = (Folder::new(), Device::cpu(0));
    for (name, value) in [("x", 1), ("new", 2)] {
        io::save(folder.at(name), &state([("a", value.into()), ("b", value.into())]))?;
    }
    fs::File::options().write(true).open(folder.at("x"))?.set_modified(std::time::UNIX_EPOCH)?;
    let archive = Archive::open(folder.at("x"))?;
    assert_eq!(archive.tensor("a", &cpu)?.item::<i32>()?, 1);
    fs::copy(folder.at("new"), folder.at("x"))?;
    assert_fails(archive.tensor("b", &cpu), &["written to"]);
    Ok(())
}

#[test]
fn a_file_that_is_truncated_during_reads_gives_errors() {
    let (folder, cpu) = (Folder::new(), Device::cpu(0));
    let path = folder.at("x");
    for save in [io::save, io::save_npz] {
        save(&path, &state([("x", Tensor::from(vec![7; 1 << 21]))])).unwrap();
        let (archive, (began, beginning)) = (Archive::open(&path).unwrap(), mpsc::channel());
        let reader = || loop {
            began.send(()).unwrap();
            if let Err(error) = archive.tensor("x", &cpu) {
                break error;
            }
        };
        let error = thread::scope(|scope| {
            let reader = scope.spawn(reader);
            beginning.iter().take(2).for_each(drop);
            fs::File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
            reader.join().unwrap()
        });
        assert_eq!(assert_fails::<()>(Err(error), &["truncated after"]).kind(), ErrorKind::Io);
    }
}

#[test]
fn a_header_or_an_index_beyond_the_limit_is_not_read() {
    let folder = Folder::new();
    for start in [[&100_000_001u64.to_le_bytes()[..], b"{"].concat(), b"{\"weight_map\"".to_vec()] {
        let path = folder.write("x", start);
        fs::File::options().write(true).open(&path).unwrap().set_len(100_000_009).unwrap();
        assert_fails(load(&path), &["over 100000000 bytes"]);
    }
}
