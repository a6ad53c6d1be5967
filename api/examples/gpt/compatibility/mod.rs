//! The checkpoint that a release of this example has written, which every later one must resume.

use super::*;

const TEXT: &str =
    "Grüße aus 東京, and a verse that is long enough to have a tenth for validation.\n";

fn file_of(version: &str) -> String {
    format!("{}/examples/gpt/compatibility/{version}.safetensors", env!("CARGO_MANIFEST_DIR"))
}

/// For a text and a checkpoint in `folder`.
fn options(folder: &tempfile::TempDir) -> io::Result<Options> {
    let [text, run] = ["text", "run"].map(|name| format!("{}/{name}", folder.path().display()));
    fs::write(&text, TEXT)?;
    let tiny = "gpt --layers 1 --heads 2 --width 4 --context 4 --steps 150 --sample 0".split(' ');
    Ok(Options::parse_from(tiny.chain(["--text", &text, "--checkpoint", &run])))
}

#[test]
fn the_run_of_0_1_0_goes_on_as_it_would_have() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run");
    fs::write(&path, fs::read(file_of("0.1.0"))?)?;
    train(&options(&folder)?, &mut io::sink())?;
    let mut curve = Vec::<f64>::new();
    cantus::io::Checkpoint::new().part("training_curve", &mut curve).load_only(path)?;
    // The first loss comes from the file, and the last from the nine steps after it.
    let (first, last) = (curve[1], curve[curve.len() - 1]);
    assert!(first == 3.4023900032043457 && (last - 3.154754).abs() < 1e-4, "{first} {last}");
    Ok(())
}

#[test]
#[ignore = "writes the file of this version"]
fn write_fixture() -> Result<(), Box<dyn Error>> {
    let (folder, path) = (tempfile::tempdir()?, file_of(env!("CARGO_PKG_VERSION")));
    assert!(!fs::exists(&path)?, "{path} must stay as it is");
    let options = options(&folder)?;
    let text = Text::open(&options.text, 0)?;
    let mut run = Run::new(&text, &[Device::cpu(0)], &options)?;
    // Other first weights than the seed's, so that a run which started anew would not pass.
    run.model.params()[0].set(&(run.model.params()[0].tensor() * 10.0))?;
    for _ in 0..141 {
        let batch = run.loader.batches()?.next().ok_or("no batch")??;
        run.train_on(batch)?;
    }
    Ok(run.checkpoint().save(path)?)
}
