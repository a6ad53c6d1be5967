//! Runs the example on its sample, and on small data sets that are sound or damaged.

use std::fs;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::*;
use crate::networks::PIXELS;

pub const IMAGES: &str = "train-images-idx3-ubyte";
pub const LABELS: &str = "train-labels-idx1-ubyte";

/// The example's stdout, or its error.
pub fn run(arguments: &[&str]) -> Result<String, String> {
    let mut out = Vec::new();
    let options = Options::parse_from(["train"].iter().chain(arguments));
    train(&options, &mut out).map_err(|error| error.to_string())?;
    Ok(String::from_utf8(out).unwrap())
}

pub fn idx(shape: &[u32], elements: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0, 0, 8, shape.len() as u8];
    bytes.extend(shape.iter().flat_map(|length| length.to_be_bytes()));
    bytes.extend(elements);
    bytes
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn pixels(count: u32) -> Vec<u8> {
    (0..count as usize * PIXELS).map(|at| (at % 251) as u8).collect()
}

pub fn classes(count: u32) -> Vec<u8> {
    (0..count).map(|at| (at % 10) as u8).collect()
}

/// Four sound files, with `count` records each.
pub fn folder(count: u32) -> TempDir {
    let folder = TempDir::new().unwrap();
    for split in ["train", "t10k"] {
        let write = |kind, bytes| fs::write(folder.path().join(format!("{split}-{kind}")), bytes);
        write("images-idx3-ubyte", idx(&[count, 28, 28], &pixels(count))).unwrap();
        write("labels-idx1-ubyte", idx(&[count], &classes(count))).unwrap();
    }
    folder
}

pub fn path(folder: &TempDir) -> &str {
    folder.path().to_str().unwrap()
}

#[track_caller]
fn assert_refused(arguments: &[&str], phrases: &[&str]) {
    let error = run(arguments).unwrap_err();
    assert_eq!(error.lines().count(), 1, "{error}");
    for phrase in phrases {
        assert!(error.contains(phrase), "{error:?} does not say {phrase:?}");
    }
}

#[track_caller]
fn assert_damaged(name: &str, bytes: &[u8], problem: &str) {
    let folder = folder(3);
    fs::write(folder.path().join(name), bytes).unwrap();
    assert_refused(&["--data", path(&folder)], &[name, problem]);
}

#[test]
fn one_epoch_on_the_sample_learns() {
    let out = run(&["--epochs", "1"]).unwrap();
    let accuracy = out.lines().last().unwrap().strip_prefix("test accuracy: ").unwrap();
    assert_eq!(accuracy.len(), "0.xxxx".len());
    assert!(accuracy.parse::<f64>().unwrap() > 0.6, "{out}");
}

#[test]
fn the_seed_decides_the_output() {
    let folder = folder(300);
    let seeded = |seed| run(&["--data", path(&folder), "--epochs", "2", "--seed", seed]).unwrap();
    assert_eq!(seeded("1"), seeded("1"));
    assert_ne!(seeded("1"), seeded("2"));
}

#[test]
fn a_last_batch_smaller_than_the_devices_trains_as_on_one_device() {
    let folder = folder(129);
    let last_loss = |devices| {
        let out = run(&["--data", path(&folder), "--epochs", "2", "--devices", devices]).unwrap();
        let loss = out.lines().find_map(|line| line.strip_prefix("epoch 2: loss "));
        loss.unwrap().parse::<f64>().unwrap()
    };
    assert!((last_loss("cpu:0") - last_loss("cpu:0,cpu:1,cpu:2")).abs() < 1e-3);
}

#[test]
fn either_spelling_is_read_gzipped_or_not_whatever_its_suffix() {
    let plain = idx(&[3, 28, 28], &pixels(3));
    let two_members = [gzip(&plain[..100]), gzip(&plain[100..])].concat();
    for stem in [IMAGES, "train-images.idx3-ubyte"] {
        for suffix in ["", ".gz"] {
            for bytes in [&plain, &gzip(&plain), &two_members] {
                let folder = folder(3);
                fs::remove_file(folder.path().join(IMAGES)).unwrap();
                fs::write(folder.path().join(format!("{stem}{suffix}")), bytes).unwrap();
                let Examples { images, labels } = Dataset::open(folder.path()).unwrap().train;
                assert_eq!((images, labels), (pixels(3), classes(3)));
            }
        }
    }
}

#[test]
fn a_missing_file_or_folder_is_named() {
    let folder = folder(3);
    let name = "t10k-labels-idx1-ubyte";
    fs::remove_file(folder.path().join(name)).unwrap();
    assert_refused(&["--data", path(&folder)], &[name, "no such file"]);
    let absent = format!("{}/absent", path(&folder));
    assert_refused(&["--data", &absent], &[&absent, "no such folder"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let plain = idx(&[3], &classes(3));
    for length in 0..plain.len() {
        assert_damaged(
            LABELS,
            &plain[..length],
            if length < 8 { "cut short" } else { "promises 3" },
        );
    }
    let gzipped = gzip(&plain);
    for length in 0..gzipped.len() {
        assert_damaged(LABELS, &gzipped[..length], "cut short");
    }
}

#[test]
fn a_false_count_is_refused() {
    let short = idx(&[3, 28, 28], &pixels(2));
    assert_damaged(IMAGES, &short, "promises 3 records, but it holds 2");
    assert_damaged(IMAGES, &gzip(&short), "promises 3 records, but it holds 2");
    assert_damaged(IMAGES, &idx(&[3, 28, 28], &pixels(4)), "more than the 3 records");
}

#[test]
fn headers_are_checked_before_the_rest_is_inflated() {
    // Inflating all of it would end in another error.
    let huge = |shape: &[u32]| [gzip(&idx(shape, &pixels(100))), b"no gzip".into()].concat();
    let images = huge(&[u32::MAX, 28, 28]);
    assert_damaged(IMAGES, &images, "3 labels for the 4294967295 images");
    assert_damaged(LABELS, &huge(&[u32::MAX]), "4294967295 labels for the 3 images");
    // Elsewhere the size of the memory is not known.
    if cfg!(target_os = "linux") {
        let folder = folder(3);
        fs::write(folder.path().join(IMAGES), images).unwrap();
        fs::write(folder.path().join(LABELS), huge(&[u32::MAX])).unwrap();
        assert_refused(&["--data", path(&folder)], &[IMAGES, "4294967295 images do not fit"]);
    }
}

#[test]
fn a_wrong_checksum_is_refused() {
    let mut gzipped = gzip(&idx(&[3, 28, 28], &pixels(3)));
    let checksum = gzipped.len() - 8;
    gzipped[checksum] ^= 1;
    assert_damaged(IMAGES, &gzipped, "checksum");
}

#[test]
fn another_kind_of_file_is_refused() {
    assert_damaged(IMAGES, b"<html>Not Found</html>", "not the idx code");
    assert_damaged(IMAGES, &idx(&[3], &classes(3)), "not the idx code");
    assert_damaged(IMAGES, &idx(&[3, 14, 56], &pixels(3)), "[14, 56]");
    assert_damaged(IMAGES, &idx(&[u32::MAX; 3], &[]), "not [28, 28]");
}

#[test]
fn labels_must_fit_the_images_and_the_classes() {
    assert_damaged(LABELS, &idx(&[2], &[0, 1]), "2 labels for the 3 images");
    assert_damaged(LABELS, &idx(&[3], &[9, 10, 0]), "label 10 at index 1");
}

#[test]
fn an_empty_set_is_refused() {
    assert_refused(&["--data", path(&folder(0))], &[IMAGES, "no records"]);
}

#[test]
fn an_unknown_device_is_named() {
    assert_refused(&["--devices", "cpu:0,tpu:3"], &["unknown device", "tpu:3"]);
    assert_refused(&["--devices", ""], &["unknown device"]);
}

#[test]
fn a_killed_run_resumes_to_the_same_bits() {
    killing::play_the_victim(run);
    let folder = folder(25);
    let small = ["--model", "cnn", "--data", path(&folder), "--epochs", "7", "--batch-size", "4"];
    let stops = killing::assert_survives_kills(run, &small);
    assert!(stops.iter().any(|step| step % 7 != 0), "none of {stops:?} is within an epoch");
}

#[test]
fn a_checkpoint_of_other_settings_is_refused_and_kept() {
    let [data, larger, relabelled] = [3, 4, 3].map(folder);
    fs::write(relabelled.path().join(LABELS), idx(&[3], &[2, 1, 0])).unwrap();
    let checkpoint = format!("{}/run", path(&data));
    let with = |option, value| {
        let mut options = std::collections::BTreeMap::from([("--data", path(&data))]);
        options.extend([("--epochs", "1"), ("--checkpoint", &checkpoint), (option, value)]);
        Vec::from_iter(options.into_iter().flat_map(<[&str; 2]>::from))
    };
    let out = run(&with("--devices", "cpu:0")).unwrap();
    let saved = fs::read(&checkpoint).unwrap();
    for (option, value, problem) in [
        ("--model", "cnn", "--model mlp, not train --model cnn"),
        ("--batch-size", "2", "--batch-size 128, not --batch-size 2"),
        ("--epochs", "2", "--epochs 1, not --epochs 2"),
        ("--seed", "1", "--seed 0, not --seed 1"),
        ("--data", path(&larger), "not --data of 4 images"),
        ("--data", path(&relabelled), "not --data of 3 images"),
    ] {
        assert_refused(&with(option, value), &[&checkpoint, problem]);
    }
    let again = run(&with("--devices", "cpu:0,cpu:1,cpu:2")).unwrap();
    assert!(again.lines().skip(1).eq(out.lines().skip(1)), "{again}");
    assert!(fs::read(&checkpoint).unwrap() == saved);
}

#[test]
fn a_run_resumes_on_other_devices() {
    /// Takes the first line and the first epoch's, and then fails, which stops the run.
    struct Closing(usize);

    impl Write for Closing {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.iter().filter(|&&byte| byte == b'\n').count();
            if self.0 > 2 { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(bytes.len()) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let folder = folder(20);
    let checkpoint = format!("{}/run", path(&folder));
    let small = ["--data", path(&folder), "--epochs", "3", "--batch-size", "5"];
    let saving = [&small[..], &["--checkpoint", &checkpoint, "--checkpoint-every", "3"]].concat();
    let on_one = Options::parse_from([&["train", "--devices", "cpu:0"], &saving[..]].concat());
    train(&on_one, &mut Closing(0)).unwrap_err();
    let step = &cantus::io::load(&checkpoint, &Device::cpu(0)).unwrap()["schedule/position"];
    assert_eq!(step.item::<i64>().unwrap(), 6);

    let resumed = run(&[&saving[..], &["--devices", "cpu:0,cpu:1,cpu:2"]].concat()).unwrap();
    let unbroken = run(&small).unwrap();
    let last_number = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert_eq!(resumed.lines().count(), 5);
    for (ours, theirs) in resumed.lines().zip(unbroken.lines()).skip(1) {
        assert!((last_number(ours) - last_number(theirs)).abs() < 1e-3, "{resumed}{unbroken}");
    }
}

#[test]
fn the_saved_weights_are_the_trained_ones() {
    let (folder, cpu) = (folder(3), Device::cpu(0));
    let [weights, checkpoint] = ["new/weights", "run"].map(|it| format!("{}/{it}", path(&folder)));
    run(&["--data", path(&folder), "--save", &weights, "--checkpoint", &checkpoint]).unwrap();
    let [weights, run] = [weights, checkpoint].map(|file| cantus::io::load(file, &cpu).unwrap());
    let names = ["first", "out", "second"].map(|it| [format!("{it}.bias"), format!("{it}.weight")]);
    assert!(weights.keys().eq(names.as_flattened()));
    for (name, weight) in weights {
        let trained = run[&format!("model/{name}")].to_vec::<f32>().unwrap();
        assert!(weight.to_vec::<f32>().unwrap() == trained, "{name}");
    }
}

#[test]
fn a_bad_output_path_is_refused_before_training() {
    let folder = folder(3);
    let [labels, in_a_file, new] =
        [LABELS, &format!("{LABELS}/run"), "new"].map(|it| format!("{}/{it}", path(&folder)));
    let refused = |options: &[&str]| {
        let (mut out, data) = (Vec::new(), ["train", "--data", path(&folder)]);
        let error = train(&Options::parse_from([&data, options].concat()), &mut out).unwrap_err();
        assert!(out.is_empty() && error.to_string().contains(options[1]), "{error}");
    };
    for option in ["--save", "--checkpoint"] {
        refused(&[option, path(&folder)]);
        refused(&[option, &in_a_file]);
        refused(&[option, &format!("{new}-folder/")]);
    }
    refused(&["--save", &new, "--checkpoint", &new]);
    refused(&["--checkpoint", &labels]);
    assert_eq!(fs::read(labels).unwrap(), idx(&[3], &classes(3)));
}
