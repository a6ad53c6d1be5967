//! Pairing stored tensors with the cells of modules, and changing all of those cells or none.

use std::collections::{HashMap, HashSet};

use cantus_runtime::{ensure, error, sort_by};

use super::failure::of_tensor;
use super::{Archive, State, Unmatched, listing};
use crate::{BlockFormat, DType, Device, Error, ErrorKind, Module, Param, Result, Tensor};

/// Batch norm's count of passes, which older files of PyTorch and many converted ones lack.
const COUNT: &str = "num_batches_tracked";

/// The path of the layer, if `name` is that of a [`COUNT`].
fn counting_layer(name: &str) -> Option<&str> {
    name.strip_suffix(COUNT).filter(|layer| layer.is_empty() || layer.ends_with(['.', '/']))
}

/// Whether a cast to `dtype` does no more to `value` than round a floating-point number.
fn survives_cast(value: &Tensor, dtype: DType) -> Result<bool> {
    let own = value.dtype()?;
    let kept = match dtype.is_inexact() {
        true if own.is_complex() && !dtype.is_complex() => value.imag().eq(0),
        false if own != dtype => {
            let wide = if own.is_complex() { DType::C128 } else { DType::F64 };
            value.cast(dtype).cast(wide).eq(value.cast(wide))
        }
        _ => return Ok(true),
    };
    kept.all(..).item()
}

/// One value of a module: under several names if it is tied, in several places if it is replicated.
#[derive(Default)]
pub(super) struct Cell {
    pub names: Vec<String>,
    replicas: Vec<Param>,
}

impl Cell {
    pub fn first(&self) -> &Param {
        &self.replicas[0]
    }

    /// The replica that was written last, whose value the next pass gives to all.
    pub fn newest(&self) -> &Param {
        let newest = self.replicas.iter().rev().max_by_key(|own| own.version().last_write);
        newest.unwrap_or(self.first())
    }
}

pub(super) fn cells_of(module: &(impl Module + ?Sized)) -> Result<Vec<Cell>> {
    let (mut cells, mut clash) = (Vec::<Cell>::new(), None);
    let (mut by_origin, mut by_name) = (HashMap::new(), HashMap::new());
    module.visit("", &mut |name, param| {
        let position = *by_origin.entry(param.origin()).or_insert_with(|| {
            cells.push(Cell::default());
            cells.len() - 1
        });
        let cell = &mut cells[position];
        match by_name.insert(name.to_owned(), position) {
            None => cell.names.push(name.to_owned()),
            Some(earlier) if earlier != position => clash = Some(name.to_owned()),
            Some(_) => {}
        }
        if cell.replicas.iter().all(|replica| replica.id() != param.id()) {
            cell.replicas.push(param.clone());
        }
    });
    if let Some(name) = clash {
        return Err(error!(Argument, "two different parameters are both named {name:?}"));
    }
    ensure!(
        !cells.is_empty(),
        Argument,
        "the module has no parameters or buffers; a number or a generator is a checkpoint's `part`"
    );
    Ok(cells)
}

/// Tensors that may not have been read yet.
#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    File(&'a Archive),
    Memory(&'a State),
}

impl<'a> Stored<'a> {
    fn names(self) -> Vec<&'a str> {
        match self {
            Self::File(file) => file.names().collect(),
            Self::Memory(state) => state.keys().map(String::as_str).collect(),
        }
    }

    fn contains(self, name: &str) -> bool {
        match self {
            Self::File(file) => file.entry(name).is_ok(),
            Self::Memory(state) => state.contains_key(name),
        }
    }

    fn describe(self, name: &str) -> Result<(DType, &'a [usize])> {
        match self {
            Self::File(file) => {
                let description = &file.entry(name)?.1.description;
                Ok((description.dtype, &description.shape))
            }
            Self::Memory(state) => {
                let tensor = state[name].valid().map_err(of_tensor(name))?;
                Ok((tensor.dtype(), tensor.shape()))
            }
        }
    }

    /// The format and the unpacked shape, if blocks are stored for the matrix `param`.
    fn blocks_for(self, name: &str, param: &Param) -> Option<(BlockFormat, Vec<usize>)> {
        let (dtype, shape) = self
            .describe(name)
            .ok()
            .filter(|_| param.shape().len() == 2 && param.dtype().is_float())?;
        let own = self.format(name).map(|format| (format, shape.to_vec()));
        own.or_else(|| BlockFormat::of(dtype, shape).ok().filter(|_| shape.len() == 3))
    }

    fn format(self, name: &str) -> Option<BlockFormat> {
        if let Self::File(file) = self { file.entry(name).ok()?.1.format() } else { None }
    }

    /// The value that `param` would get on `device`, once it is known not to have failed. Blocks stay as they are
    /// if it `keeps_blocks`.
    fn value_for(
        self,
        name: &str,
        param: &Param,
        device: &Device,
        keeps_blocks: bool,
    ) -> Result<Tensor> {
        let has_blocks = self.blocks_for(name, param).is_some();
        let value = match self {
            Self::File(file) if has_blocks && self.format(name).is_some() => {
                file.fetch_blocks(name, device)?
            }
            Self::File(file) => file.fetch(name, device)?,
            Self::Memory(state) => state[name].detach().to(device),
        };
        if has_blocks {
            let value = if keeps_blocks { value } else { value.dequantize(param.dtype()) };
            return value.wait().map(|()| value).map_err(of_tensor(name));
        }
        let dtype = param.dtype();
        // Averaging checkpoints leaves fractions in a count, where they mean nothing.
        if device.0.has_data() && counting_layer(name).is_none() {
            ensure!(
                survives_cast(&value, dtype).map_err(of_tensor(name))?,
                DType,
                "{name:?} is saved as {}, with values that the module's {dtype} cannot hold; \
                 `load` the file and `cast` it if that is meant",
                value.dtype()?
            );
        }
        let value = value.cast(dtype).reshape(param.shape());
        value.wait().map(|()| value).map_err(of_tensor(name))
    }
}

/// A load in the making. Nothing changes before [`commit`](Self::commit).
pub(super) struct Matching<'a> {
    stored: Stored<'a>,
    /// With only the names that are stored.
    found: Vec<Cell>,
    /// The counts of batch norms that are stored without theirs.
    counts: Vec<Param>,
    unmatched: Unmatched,
    misfits: Vec<Error>,
}

impl<'a> Matching<'a> {
    pub fn new(stored: Stored<'a>) -> Self {
        let (found, counts, unmatched, misfits) = Default::default();
        Self { stored, found, counts, unmatched, misfits }
    }

    /// Pairs `module` with the tensors whose names start with `prefix`.
    pub fn add(&mut self, prefix: &str, module: &(impl Module + ?Sized)) -> Result<()> {
        let mut left: HashSet<&str> =
            self.stored.names().into_iter().filter(|name| name.starts_with(prefix)).collect();
        let earlier = self.found.len();
        for mut cell in cells_of(module)? {
            cell.names.iter_mut().for_each(|name| name.insert_str(0, prefix));
            let first = cell.names[0].clone();
            cell.names.retain(|name| left.remove(name.as_str()));
            for name in &cell.names {
                self.misfits.extend(self.check_fit(name, cell.first()).err());
            }
            let origin = cell.first().origin();
            let is_count = counting_layer(&first)
                .is_some_and(|layer| self.stored.contains(&format!("{layer}running_mean")));
            match self.found[..earlier].iter_mut().find(|own| own.first().origin() == origin) {
                _ if cell.names.is_empty() && is_count => self.counts.push(cell.first().clone()),
                _ if cell.names.is_empty() => self.unmatched.missing.push(first),
                // Two models of a checkpoint may share a parameter.
                Some(own) => {
                    cell.replicas.retain(|new| own.replicas.iter().all(|old| old.id() != new.id()));
                    own.names.append(&mut cell.names);
                    own.replicas.append(&mut cell.replicas);
                }
                None => self.found.push(cell),
            }
        }
        let mut left = Vec::from_iter(left.into_iter().map(str::to_owned));
        sort_by(&mut left, Ord::cmp);
        self.unmatched.unexpected.append(&mut left);
        Ok(())
    }

    /// Adds a problem from elsewhere to those that [`check`](Self::check) reports.
    pub fn object(&mut self, problem: Error) {
        self.misfits.push(problem);
    }

    /// Fails with every problem that names and shapes show.
    pub fn check(&self, strict: bool) -> Result<Unmatched> {
        let Unmatched { missing, unexpected } = &self.unmatched;
        let lenient = !strict && !self.found.is_empty();
        if self.misfits.is_empty() && (lenient || missing.is_empty() && unexpected.is_empty()) {
            return Ok(self.unmatched.clone());
        }
        let mut text = "the saved tensors do not fit, and nothing was loaded:".to_owned();
        for (what, names) in [("missing", missing), ("unexpected", unexpected)] {
            if !names.is_empty() {
                text += &format!("\n  {what}: {}", listing::names(names));
            }
        }
        if let Some(advice) = listing::prefix_advice(missing, unexpected) {
            text += &format!("\n  {advice}");
        }
        if !self.misfits.is_empty() {
            text += &format!("\n  {}", listing::first_of(&self.misfits, "\n  "));
        }
        if lenient {
            text +=
                "\n  to leave a value out, `load` the file and remove its name from the `State`";
        }
        Err(Error::new(self.misfits.first().map_or(ErrorKind::Argument, Error::kind), text))
    }

    /// Reads the values, sets all cells or none, and waits for the outcome.
    pub fn commit(self) -> Result<()> {
        for Cell { names, replicas } in &self.found {
            ensure!(
                replicas.iter().all(|replica| replica.device().0.has_data()),
                Device,
                "{:?} is on the meta device, which holds no values; `load_module_to` loads weights \
                 into such a module",
                names[0]
            );
            if let Some(format) = replicas[0].format() {
                ensure!(
                    self.stored
                        .blocks_for(&names[0], &replicas[0])
                        .is_some_and(|own| own.0 == format),
                    DType,
                    "{:?} is quantised as {format} in the module, and not in what is saved; `load_module_to` takes it as saved",
                    names[0]
                );
            }
        }
        let mut changes = Vec::new();
        for cell in &self.found {
            let value =
                self.value_of(cell, &cell.first().device(), cell.first().format().is_some())?;
            for replica in &cell.replicas {
                let change =
                    replica.replacement(&value.to(&replica.device()).cast(replica.spec().dtype))?;
                if replica.partition().is_some() {
                    // The whole value is gone before the next is read.
                    Tensor::of(change.operands[0].clone().into())
                        .wait()
                        .map_err(of_tensor(&cell.names[0]))?;
                }
                changes.push(change);
            }
        }
        Param::commit_and_wait(changes)
    }

    /// Reads the values into new cells on `device`, which take their places in `module`.
    pub fn replace(self, module: &mut (impl Module + ?Sized), device: &Device) -> Result<()> {
        let mut successors = HashMap::new();
        for cell in &self.found {
            let is_alone = cell.replicas.len() == 1 && !cell.first().is_bound_to_group();
            ensure!(is_alone, Argument, "replicas keep their devices; use `load_module`");
            ensure!(
                cell.first().slices().is_none(),
                Argument,
                "a split layer keeps its devices; use `load_module`"
            );
            let (old, value) = (cell.first(), self.value_of(cell, device, true)?);
            let successor = match self.stored.blocks_for(&cell.names[0], old) {
                Some(_) => Param::quantized(value, old.dtype())?,
                None if old.format().is_some() => {
                    Param::new(value).inspect(|new| new.set_trainable(old.lora_role().is_none()))?
                }
                None => old.like(&value)?,
            };
            successor.stored().wait().map_err(of_tensor(&cell.names[0]))?;
            successors.insert(cell.first().id(), successor);
        }
        for count in &self.counts {
            let value = match count.device().0.has_data() {
                true => count.stored().to(device),
                false => Tensor::zeros(count.shape(), (device, count.dtype())),
            };
            let successor = count.like(&value)?;
            successor.stored().wait()?;
            successors.insert(count.id(), successor);
        }
        crate::module::replace(module, |old| Ok(successors.get(&old.id()).unwrap_or(old).clone()))
    }

    fn check_fit(&self, name: &str, param: &Param) -> Result<()> {
        let ((dtype, shape), own) = (self.stored.describe(name)?, param.shape());
        let unpacked = self.stored.blocks_for(name, param);
        let shape = unpacked.as_ref().map_or(shape, |own| &own.1);
        // Some formats have no scalars, and PyTorch once had none.
        ensure!(
            shape == own || shape == [1] && own.is_empty(),
            Shape,
            "{name:?} is saved as {dtype}{shape:?}, but the module has {}{own:?}",
            param.dtype()
        );
        Ok(())
    }

    fn value_of(&self, cell: &Cell, device: &Device, keeps_blocks: bool) -> Result<Tensor> {
        let (name, param) = (&cell.names[0], cell.first());
        let value = self.stored.value_for(name, param, device, keeps_blocks)?;
        for other in cell.names[1..].iter().filter(|_| device.0.has_data()) {
            let twin = self.stored.value_for(other, param, device, keeps_blocks)?;
            ensure!(
                value.read().wait()?.as_bytes() == twin.read().wait()?.as_bytes(),
                Argument,
                "{name:?} and {other:?} are tied in the module, but their saved values differ"
            );
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::{load_module, state_of};

    /// Visits all its parameters under one name.
    struct Replicas(Vec<Param>);

    impl Module for Replicas {
        fn visit(&self, _: &str, visitor: &mut dyn FnMut(&str, &Param)) {
            self.0.iter().for_each(|param| visitor("weight", param));
        }

        fn visit_mut(&mut self, visitor: &mut dyn FnMut(&mut Param)) {
            self.0.iter_mut().for_each(visitor);
        }

        fn set_training(&mut self, _: bool) {}
    }

    #[test]
    fn replicas_are_saved_once_and_all_loaded() -> Result<()> {
        let first = Param::new(Tensor::from(1f32))?;
        let module = Replicas(vec![first.replica_on(&Device::cpu(1))?, first]);
        assert_eq!(state_of(&module)?.len(), 1);
        load_module(&State::from([("weight".into(), Tensor::from(2f32))]), &module)?;
        for replica in &module.0 {
            assert_eq!(replica.tensor().item::<f32>()?, 2.0);
        }
        Ok(())
    }
}
