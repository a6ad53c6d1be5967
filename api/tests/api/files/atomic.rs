//! A save replaces all of a file or none of it, however it ends.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cantus::io::{self, Saving, State};
use cantus::prelude::*;

use super::{Folder, assert_fails, bits, failing_later, load, state};

fn filled(value: i32) -> State {
    state(["a", "b", "c"].map(|name| (name, Tensor::from(vec![value; 50_000]))))
}

#[track_caller]
fn assert_whole(state: &State) -> i32 {
    let value = state["a"].to_vec::<i32>().unwrap()[0];
    assert!(bits(state) == bits(&filled(value)), "two saves are mixed");
    value
}

fn save_both(folder: &std::path::Path, value: i32) {
    io::save(folder.join("one"), &filled(value)).unwrap();
    let options = Saving::new().shard_size(1);
    io::save_with(folder.join("model.safetensors"), &filled(value), options).unwrap();
}

#[test]
#[ignore = "the process that the next test kills"]
fn keeps_saving() {
    let Some(folder) = env::var_os("CANTUS_TEST_FOLDER") else { return };
    (1..5000).for_each(|value| save_both(folder.as_ref(), value));
}

#[test]
fn a_killed_writer_leaves_whole_files_and_the_next_save_clears_up() {
    let folder = Folder::new();
    for round in 0..10 {
        save_both(folder.path(), 0);
        assert_eq!(folder.names().len(), 5, "{:?}", folder.names());
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--ignored", "--exact", "files::atomic::keeps_saving"])
            .env("CANTUS_TEST_FOLDER", folder.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let start = Instant::now();
        while assert_whole(&load(folder.at("one")).unwrap()) == 0 {
            assert!(start.elapsed().as_secs() < 120, "the child saved nothing");
        }
        thread::sleep(Duration::from_micros(round * 1700));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_whole(&load(folder.at("one")).unwrap());
        assert_whole(&load(folder.path()).unwrap());
    }
}

#[test]
fn writers_in_one_folder_do_not_take_each_others_files_for_leftovers() {
    let folder = Folder::new();
    folder.write(".cantus-dead.partial", "left by a crash");
    let path = &folder.at("x");
    thread::scope(|scope| {
        for value in 0..4 {
            scope.spawn(move || (0..10).for_each(|_| io::save(path, &filled(value)).unwrap()));
        }
    });
    assert_whole(&load(path).unwrap());
    assert_eq!(folder.names(), ["x"]);
}

#[test]
fn a_failed_save_leaves_the_old_files_in_every_format() {
    let folder = Folder::new();
    save_both(folder.path(), 1);
    let (before, one) = (folder.names(), folder.at("one"));
    let mut bad = filled(2);
    bad.insert("c".into(), failing_later(&Device::cpu(0)));
    for save in [io::save, io::save_npz, io::save_npz_compressed] {
        assert_fails(save(&one, &bad), &["cannot save", "tensor \"c\""]);
    }
    assert_fails(io::save_npy(&one, &bad["c"]), &["cannot save"]);
    let options = Saving::new().shard_size(1);
    assert_fails(io::save_with(folder.at("model.safetensors"), &bad, options), &["tensor \"c\""]);
    assert_fails(io::save(folder.path(), &filled(2)), &["folder"]);
    assert_eq!(folder.names(), before);
    assert_eq!([&one, folder.path()].map(|path| assert_whole(&load(path).unwrap())), [1, 1]);
}

#[test]
#[cfg(unix)]
fn links_are_followed_and_permissions_kept() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::new();
    let (link, real) = (folder.at("link"), folder.at("real"));
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    symlink("real", &link).unwrap();
    io::save(&link, &filled(1)).unwrap();
    assert_eq!(mode(&real), mode(&folder.write("plain", "")));
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    io::save(&link, &filled(2)).unwrap();
    assert!(link.is_symlink() && mode(&real) == 0o640);
    fs::set_permissions(&real, fs::Permissions::from_mode(0o440)).unwrap();
    assert_fails(io::save(&link, &filled(3)), &["read-only"]);
    assert_eq!(assert_whole(&load(&real).unwrap()), 2);
    symlink("loop", folder.at("loop")).unwrap();
    assert_fails(io::save(folder.at("loop"), &filled(3)), &["form a loop"]);
}
