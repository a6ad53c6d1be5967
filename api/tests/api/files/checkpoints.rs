//! A run is restored whole or not at all, from a layout that never changes unannounced.

use std::fs;
use std::path::Path;

use cantus::io::{self, Checkpoint, State};
use cantus::prelude::*;

use super::{Folder, assert_fails, bits, failing_later, safetensors, state};
use crate::fixtures::{Mlp, batch, own_device, values, weights};

struct Run {
    model: Mlp,
    optimizer: Box<dyn Optimizer>,
    generator: Generator,
    step: usize,
    losses: Vec<f64>,
    note: String,
    last: Tensor,
    extras: State,
}

impl Run {
    fn new() -> Self {
        let (model, generator) = (Mlp::new(&own_device()), Generator::new(u64::MAX));
        let (step, losses, note, extras) = Default::default();
        let last = Tensor::zeros((), &model.params()[0].device());
        let optimizer = Box::new(optim::AdamW::new(model.params(), 0.1));
        Self { model, optimizer, generator, step, losses, note, last, extras }
    }

    fn train(&mut self, steps: usize) {
        let device = self.model.params()[0].device();
        for _ in 0..steps {
            let [_, labels] = batch(5, self.step as u64, &device);
            let x = Tensor::randn([5, 4], (&device, DType::F64, &self.generator));
            self.last = self.model.loss([&x, &labels]);
            self.optimizer.step(&self.last.backward().unwrap()).unwrap();
            self.losses.push(self.last.item().unwrap());
            self.extras.insert(format!("x/{}", self.step), x);
            self.note.push('é');
            self.step += 1;
        }
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        Checkpoint::new()
            .model("model", &self.model)
            .part("optimizer", &mut self.optimizer)
            .part("generator", &mut self.generator)
            .part("step", &mut self.step)
            .part("losses", &mut self.losses)
            .part("note", &mut self.note)
            .part("last", &mut self.last)
            .part("extras", &mut self.extras)
    }

    fn saved(&mut self, path: &Path) -> Vec<u8> {
        self.checkpoint().save(path).unwrap();
        fs::read(path).unwrap()
    }
}

#[test]
fn a_resumed_run_saves_the_same_bytes_as_one_that_never_stopped() {
    let folder = Folder::new();
    let (mut straight, mut resumed, path) = (Run::new(), Run::new(), folder.at("run"));
    straight.train(3);
    straight.saved(&path);
    resumed.checkpoint().load(&path).unwrap();
    assert_eq!((resumed.step, &*resumed.note, resumed.extras.len()), (3, "ééé", 3));
    assert_eq!(resumed.last.device().unwrap(), resumed.model.params()[0].device());
    straight.train(3);
    resumed.train(3);
    assert_eq!(resumed.losses, straight.losses);
    assert_eq!(resumed.saved(&path), straight.saved(&path));
}

#[test]
fn one_bad_part_or_model_restores_nothing() {
    let folder = Folder::new();
    let (mut trained, mut fresh, path) = (Run::new(), Run::new(), folder.at("run"));
    trained.train(2);
    let (first, second) = (&trained.model, &trained.model.out);
    let saved = Checkpoint::new().model("a", first).model("b", second);
    saved.part("step", &mut trained.step).part("note", &mut trained.note).save(&path).unwrap();

    let before = weights(&fresh.model);
    let mut wrong = 0f32;
    let mut parts = Checkpoint::new().model("a", &fresh.model).part("step", &mut fresh.step);
    assert_fails(parts.load(&path), &["model \"b\" is not asked for", "part \"note\""]);
    let mut parts = parts.model("b", &fresh.model.hidden).part("note", &mut wrong);
    assert_fails(
        parts.load(&path),
        &["\"b/weight\" is saved as", "part \"note\": it is saved as u8"],
    );
    let mut parts = Checkpoint::new().model("a", &fresh.model).part("other", &mut fresh.step);
    assert_fails(parts.load_only(&path), &["no part \"other\""]);
    assert_eq!((weights(&fresh.model), fresh.step), (before, 0));

    assert_fails(io::load_module(&path, &fresh.model), &["load_only"]);
    Checkpoint::new().model("a", &fresh.model).load_only(&path).unwrap();
    assert_eq!(weights(&fresh.model), weights(&trained.model));
}

#[test]
fn parts_that_would_be_lost_are_refused() {
    let folder = Folder::new();
    let (path, model) = (folder.at("run"), Mlp::new(&Device::cpu(0)));
    let with = |name: &str, part: &dyn Module| {
        Checkpoint::new().model("model", &model).model(name, part).save(&path)
    };
    assert_fails(with("step", &7usize), &["\"step\"", "no parameters"]);
    assert_fails(with("model", &model), &["both named"]);
    assert_fails(with("a/b", &model), &["'/'"]);
    assert!(folder.names().is_empty());
}

#[test]
fn a_skipped_step_or_a_failed_tensor_is_reported_and_the_old_file_stays() {
    let folder = Folder::new();
    let (mut run, path) = (Run::new(), folder.at("run"));
    let old = run.saved(&path);
    run.train(1);
    let device = run.model.params()[0].device();
    let [x, labels] = batch(5, 0, &device);
    run.optimizer.step(&run.model.loss([&x, &(labels + 9)]).backward().unwrap()).unwrap();
    assert_fails(run.checkpoint().save(&path), &["cannot save", "skipped"]);

    let good = std::mem::replace(&mut run.last, failing_later(&device));
    assert_fails(run.checkpoint().save(&path), &["last/value"]);
    assert_eq!((fs::read(&path).unwrap(), folder.names().len()), (old.clone(), 1));
    run.last = good;
    assert_ne!(run.saved(&path), old);
}

/// A checkpoint of version 1, with its checksum from Python's `zlib`. It must load for good.
fn version_1() -> Vec<u8> {
    let header = concat!(
        r#"{"__metadata__":{"cantus.checkpoint":"1","cantus.crc32":"490e62a9","cantus.parts":"#,
        r#""{\"net\":\"model\",\"random\":\"part\",\"step\":\"part\"}"},"#,
        r#""random/value":{"dtype":"U64","shape":[2],"data_offsets":[0,16]},"#,
        r#""step/value":{"dtype":"U64","shape":[],"data_offsets":[16,24]},"#,
        r#""net/0":{"dtype":"F32","shape":[1],"data_offsets":[24,28]}}"#,
    );
    let data = [[7, 3, 500].map(u64::to_le_bytes).as_flattened(), &1.5f32.to_le_bytes()].concat();
    safetensors(&format!("{header:0$}", header.len().next_multiple_of(8)), &data)
}

fn load_small(path: &Path) -> Result<(Vec<f64>, [u64; 2], usize)> {
    let (net, mut random, mut step) = ([Param::new(Tensor::from([0f32]))?], Generator::new(0), 0);
    let parts = Checkpoint::new().model("net", &net).part("random", &mut random);
    let mut parts = parts.part("step", &mut step);
    parts.load(path)?;
    parts.save(path)?;
    Ok((values(&net[0].tensor()), random.position(), step))
}

#[test]
fn version_1_is_read_and_written_as_specified() {
    let folder = Folder::new();
    let path = folder.write("run", version_1());
    assert_eq!(load_small(&path).unwrap(), (vec![1.5], [7, 3], 500));
    assert_eq!(fs::read(&path).unwrap(), version_1());
    assert_eq!(bits(&super::load(&path).unwrap()).len(), 3);
}

#[test]
fn any_flipped_bit_a_newer_version_and_plain_weights_are_refused() {
    let folder = Folder::new();
    for bit in 0..8 * version_1().len() {
        let mut bytes = version_1();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(super::load(folder.write("run", bytes)).is_err(), "bit {bit}");
        let error = load_small(&folder.at("run")).unwrap_err();
        assert_eq!(error.kind(), cantus::ErrorKind::Format, "{error}");
    }
    let newer = safetensors(r#"{"__metadata__":{"cantus.checkpoint":"2"}}"#, &[]);
    assert_fails(load_small(&folder.write("run", newer)), &["version 2", "upgrade"]);
    io::save(folder.at("run"), &state([("0", Tensor::from([1f32]))])).unwrap();
    assert_fails(load_small(&folder.at("run")), &["not a checkpoint"]);
}

#[test]
fn only_salvage_reads_a_damaged_checkpoint() -> Result<()> {
    let (folder, cpu, mut bytes) = (Folder::new(), Device::cpu(0), version_1());
    *bytes.last_mut().unwrap() ^= 0x80;
    let path = folder.write("run.safetensors", bytes);
    let (archive, words) = (io::Archive::open(&path)?, ["checksum", "`Archive::salvage`"]);
    assert_fails(io::load(&path, &cpu), &words);
    assert_fails(io::load(folder.path(), &cpu), &words);
    for name in archive.names() {
        assert_fails(archive.tensor(name, &cpu), &words);
    }
    assert_fails(archive.tensors(&cpu), &words);
    let rescued = io::Archive::salvage(&path)?.tensors(&cpu)?;
    assert_eq!(
        (values(&rescued["net/0"]), rescued["step/value"].item::<u64>()?),
        (vec![-1.5], 500)
    );
    Ok(())
}

#[test]
fn a_checkpoints_metadata_is_saved_only_with_its_tensors() -> Result<()> {
    let folder = Folder::new();
    let (archive, copy) =
        (io::Archive::open(folder.write("run", version_1()))?, folder.at("a.safetensors"));
    let options =
        archive.metadata().iter().fold(io::Saving::new(), |all, (k, v)| all.metadata(k, v));
    let mut tensors = archive.tensors(&Device::cpu(0))?;
    io::save_with(&copy, &tensors, options.clone().shard_size(1))?;
    tensors.remove("step/value");
    assert_fails(io::save_with(&copy, &tensors, options), &["leave out"]);
    assert_eq!(load_small(&copy)?, (vec![1.5], [7, 3], 500));
    Ok(())
}

#[test]
fn models_may_share_a_parameter() {
    let folder = Folder::new();
    let (mut trained, fresh, path) = (Run::new(), Run::new(), folder.at("run"));
    trained.train(2);
    Checkpoint::new()
        .model("a", &trained.model)
        .model("b", &trained.model.out)
        .save(&path)
        .unwrap();
    Checkpoint::new().model("a", &fresh.model).model("b", &fresh.model.out).load(&path).unwrap();
    assert_eq!(weights(&fresh.model), weights(&trained.model));
}

#[test]
fn a_restored_optimizer_forgets_the_failures_of_the_run_it_leaves() {
    let (folder, device) = (Folder::new(), crate::fixtures::own_device());
    let model = nn::Linear::new(2, 2, &device).unwrap();
    let mut optimizer = optim::Sgd::new(model.params(), 0.1);
    let gradients = |label: i64| {
        let logits = Tensor::ones([1, 2], &device).apply(&model);
        logits.cross_entropy(&Tensor::new([label], &device)).backward().unwrap()
    };
    let path = folder.at("run");
    Checkpoint::new().model("m", &model).part("o", &mut optimizer).save(&path).unwrap();
    optimizer.step(&gradients(9)).unwrap();
    Checkpoint::new().model("m", &model).part("o", &mut optimizer).load(&path).unwrap();
    (0..3).for_each(|_| optimizer.step(&gradients(0)).unwrap());
    device.synchronize().unwrap();
}

#[test]
fn a_header_of_countless_values_is_refused_unparsed() {
    let (folder, header) =
        (Folder::new(), format!(r#"{{"x":{{"shape":[{}0]}}}}"#, "0,".repeat(1 << 20)));
    let path = folder.at("lying");
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    assert_fails(cantus::io::load(&path, &Device::cpu(0)), &["values"]);
}
