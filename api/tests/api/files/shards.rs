//! A sharded save takes the place of its own set, and of nothing else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use cantus::io::{self, Saving, State};
use cantus::prelude::*;

use super::{Folder, assert_fails, bits, load, state};

const NAME: &str = "m.safetensors";
const INDEX: &str = "m.safetensors.index.json";
const FIRST: &str = "m-00001-of-00002.safetensors";

fn filled(value: i32) -> State {
    state(["a", "b"].map(|name| (name, Tensor::from(value))))
}

fn save(folder: &Folder, name: &str, value: i32) -> Result<()> {
    io::save_with(folder.at(name), &filled(value), Saving::new().shard_size(1))
}

#[track_caller]
fn assert_holds(folder: &Folder, name: &str, value: i32) {
    assert_eq!(bits(&load(folder.at(name)).unwrap()), bits(&filled(value)));
}

fn protect(folder: &Folder, name: &str) -> Result<()> {
    let mut permissions = fs::metadata(folder.at(name))?.permissions();
    permissions.set_readonly(true);
    Ok(fs::set_permissions(folder.at(name), permissions)?)
}

#[test]
fn files_that_only_look_like_its_shards_stay() -> Result<()> {
    let folder = Folder::new();
    let foreign = [FIRST, "m-00002-of-00002-b.safetensors", "m-01000-of-10000.safetensors"];
    let foreign = foreign.map(|name| folder.write(name, "mine"));
    for value in 0..4 {
        save(&folder, NAME, value)?;
        assert_holds(&folder, NAME, value);
        assert_eq!(folder.names().len(), 6, "{:?}", folder.names());
    }
    let mut bad = filled(9);
    bad.insert("b".into(), super::failing_later(&Device::cpu(0)));
    assert!(io::save_with(folder.at(NAME), &bad, Saving::new().shard_size(1)).is_err());
    io::save(folder.at(NAME), &filled(5))?;
    assert_eq!(folder.names().len(), 4);
    assert!(foreign.iter().all(|path| fs::read(path).unwrap() == b"mine"));
    Ok(())
}

#[test]
fn a_set_whose_index_was_renamed_or_copied_stays() -> Result<()> {
    let folder = Folder::new();
    save(&folder, NAME, 1)?;
    fs::rename(folder.at(INDEX), folder.at("best.safetensors.index.json"))?;
    for (value, copy) in [(2, "second.json"), (3, "m.safetensors.index.json.bak")] {
        save(&folder, NAME, value)?;
        fs::copy(folder.at(INDEX), folder.at(copy))?;
    }
    io::save(folder.at(NAME), &filled(4))?;
    assert_holds(&folder, "best.safetensors", 1);
    assert_holds(&folder, "second.json", 2);
    assert_holds(&folder, "m.safetensors.index.json.bak", 3);

    // A gap in another set is not filled, and a save under that set's name replaces it.
    fs::remove_file(folder.at(FIRST))?;
    fs::remove_file(folder.at("m-00002-of-00002.safetensors"))?;
    save(&folder, NAME, 5)?;
    assert_fails(load(folder.at("best.safetensors")), &[FIRST]);
    fs::rename(folder.at(INDEX), folder.at("best.safetensors.index.json"))?;
    let count = folder.names().len();
    save(&folder, "best.safetensors", 6)?;
    assert_eq!(folder.names().len(), count);
    Ok(())
}

#[test]
fn nothing_that_is_read_only_is_replaced_or_removed() -> Result<()> {
    let folder = Folder::new();
    save(&folder, NAME, 1)?;
    protect(&folder, FIRST)?;
    let old = fs::read(folder.at(FIRST))?;
    (2..5).try_for_each(|value| save(&folder, NAME, value))?;
    assert_eq!((fs::read(folder.at(FIRST))?, folder.names().len()), (old, 4));

    protect(&folder, INDEX)?;
    let names = folder.names();
    assert_fails(save(&folder, NAME, 5), &["index", "read-only"]);
    assert_eq!(folder.names(), names);
    assert_holds(&folder, NAME, 4);

    io::save(folder.at("whole.safetensors"), &filled(6))?;
    protect(&folder, "whole.safetensors")?;
    assert_fails(save(&folder, "whole.safetensors", 7), &["read-only"]);
    assert_holds(&folder, "whole.safetensors", 6);
    Ok(())
}

#[test]
fn files_that_an_index_merely_gathers_stay() -> Result<()> {
    let folder = Folder::new();
    io::save(folder.at("base.safetensors"), &filled(1))?;
    folder.write(INDEX, r#"{"weight_map": {"a": "base.safetensors"}}"#);
    save(&folder, NAME, 2)?;
    assert_holds(&folder, "base.safetensors", 1);
    Ok(())
}

#[test]
#[cfg(unix)]
fn a_linked_index_leaves_the_set_that_it_led_to() -> Result<()> {
    let folder = Folder::new();
    save(&folder, "best.safetensors", 1)?;
    std::os::unix::fs::symlink("best.safetensors.index.json", folder.at(INDEX))?;
    save(&folder, NAME, 2)?;
    assert_holds(&folder, "best.safetensors", 1);
    assert_holds(&folder, NAME, 2);
    Ok(())
}

#[test]
#[cfg(unix)]
fn private_weights_stay_private_in_either_form() -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    let folder = Folder::new();
    io::save(folder.at(NAME), &filled(0))?;
    fs::set_permissions(folder.at(NAME), fs::Permissions::from_mode(0o640))?;
    // Only root can do this.
    let _ = chown(folder.at(NAME), Some(1234), Some(4321));
    let access =
        |name: &str| fs::metadata(folder.at(name)).map(|it| [it.mode(), it.uid(), it.gid()]);
    let wanted = access(NAME)?;
    for is_sharded in [true, true, false, false] {
        if is_sharded { save(&folder, NAME, 1) } else { io::save(folder.at(NAME), &filled(1)) }?;
        for name in folder.names() {
            assert_eq!(access(&name)?, wanted, "{name}");
        }
    }
    Ok(())
}

#[test]
fn writers_take_turns_and_a_reader_sees_one_save() -> Result<()> {
    let (folder, done) = (&Folder::new(), AtomicBool::new(false));
    save(folder, NAME, 0)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let found = load(folder.at(NAME)).unwrap();
                assert_eq!(bits(&found), bits(&filled(found["a"].item().unwrap())));
            }
        });
        let writers = [1, 2, 3].map(|writer| {
            scope.spawn(move || (0..30).try_for_each(|n| save(folder, NAME, 100 * writer + n)))
        });
        let outcomes = writers.map(|writer| writer.join());
        done.store(true, Ordering::Relaxed);
        outcomes.into_iter().try_for_each(Result::unwrap)
    })?;
    assert_eq!(folder.names().len(), 3, "{:?}", folder.names());
    Ok(())
}
