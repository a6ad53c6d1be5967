//! Cantus's half of `scripts/interop/round_trip.py`.

use std::path::PathBuf;
use std::{env, fs};

use cantus::io::{self, Checkpoint, Saving, State};
use cantus::prelude::*;

/// Saves each file of `given/` again in every format, in a folder of its name under `made/`.
#[test]
#[ignore = "scripts/interop/round_trip.py runs it"]
fn rewrites_what_python_saved() -> Result<()> {
    let Some(root) = env::var_os("CANTUS_TEST_FOLDER").map(PathBuf::from) else { return Ok(()) };
    for given in fs::read_dir(root.join("given")).unwrap().map(Result::unwrap) {
        let made = root.join("made").join(given.file_name());
        let all = match super::load(given.path()) {
            Ok(all) => all,
            Err(error) => {
                fs::write(made.with_added_extension("error"), error.to_string()).unwrap();
                continue;
            }
        };
        let without = |dtype| -> State {
            all.clone().into_iter().filter(|(_, x)| x.dtype().unwrap() != dtype).collect()
        };
        let (mut safe, numpy) = (without(DType::C128), without(DType::BF16));
        io::save(made.join("whole.safetensors"), &safe)?;
        let options = Saving::new().shard_size(200).metadata("format", "pt");
        io::save_with(made.join("model.safetensors"), &safe, options)?;
        Checkpoint::new().part("run", &mut safe).save(made.join("checkpoint"))?;
        io::save_npz(made.join("stored.npz"), &numpy)?;
        io::save_npz_compressed(made.join("compressed.npz"), &numpy)?;
        for (name, tensor) in &numpy {
            io::save_npy(made.join(format!("{name}.npy")), tensor)?;
        }
        // Bytes that were only passed through would hide a dtype that is mistaken both ways.
        let widened = all.iter().map(|(name, x)| (name.clone(), x.cast(DType::C128)));
        io::save_npz(made.join("widened.npz"), &widened.collect())?;
    }
    Ok(())
}
