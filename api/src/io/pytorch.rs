//! What `torch.save` writes. `pytorch-reader` interprets the pickle as data, and calls nothing that it names.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use cantus_runtime::{bail, ensure, error};
use pytorch_reader::{DType as Stored, PickleValue, PytorchReader};
use zip::ZipArchive;

use super::entry::{Description, Encoding, Entry};
use super::npz::MAX_RATIO;
use super::safetensors::Entries;
use super::source::Source;
use crate::maps::map_of;
use crate::{DType, Result};

/// Tensors are read from `path` when they are asked for.
pub(super) fn parse(file: &Source, path: Option<&Path>) -> Result<Entries> {
    let path =
        path.ok_or_else(|| error!(Format, "a PyTorch pickle can be read only from a file"))?;
    let unreadable = |cause| {
        error!(
            Format,
            "it is no PyTorch pickle that can be read: {cause}; if it holds more than a state_dict, save that alone"
        )
    };
    let tensors = PytorchReader::new(path).map_err(unreadable)?.into_tensors();
    ensure!(!tensors.is_empty(), Format, "it is a pickle that holds no named tensor");
    let pickle = PytorchReader::read_pickle_data(path, None).map_err(unreadable)?;
    if let Some(name) = repeated_name(&pickle, &mut Vec::new(), &mut HashSet::new()) {
        bail!(Format, "two tensors are both named {name:?} once nested keys are joined by dots");
    }
    ensure!(
        !has_negated_view(file),
        Format,
        "a tensor is saved with its negative bit set; save its `resolve_neg()`"
    );
    // Expanded views may claim any size.
    let bytes = tensors.values().fold(0u64, |sum, own| sum.saturating_add(own.byte_len() as u64));
    ensure!(
        bytes / MAX_RATIO <= file.len,
        Format,
        "it claims {bytes} bytes, in a file of {}",
        file.len
    );
    let describe = |tensor: pytorch_reader::Tensor| {
        let description = Description::of(dtype_of(tensor.dtype()), tensor.shape().to_vec());
        description.bytes()?;
        Ok(Entry { encoding: Encoding::Pickled(tensor), ..Entry::plain(description, 0..0) })
    };
    Ok(map_of(tensors.into_iter().map(|(name, tensor)| (name, describe(tensor)))))
}

/// A name that two tensors within `value` get, as in `{"a.b": x, "a": {"b": y}}`. The reader would keep either.
fn repeated_name(
    value: &PickleValue,
    path: &mut Vec<String>,
    seen: &mut HashSet<String>,
) -> Option<String> {
    let items: Vec<_> = match value {
        PickleValue::Dict(items) => items.iter().map(|(key, item)| (key.clone(), item)).collect(),
        PickleValue::List(items) => (0usize..).map(|at| at.to_string()).zip(items).collect(),
        PickleValue::Unsupported(kind) if kind == "torch.Tensor" => {
            return seen.replace(path.join("."));
        }
        _ => return None,
    };
    items.into_iter().find_map(|(key, item)| {
        path.push(key);
        let repeated = repeated_name(item, path, seen);
        path.pop();
        repeated
    })
}

/// Whether a tensor's arguments end with `{"neg": True}`, as those of `z.conj().imag` do. The reader would drop the sign.
fn has_negated_view(file: &Source) -> bool {
    const KEY: &[u8] = b"X\x03\0\0\0neg";
    let pickle = || {
        let (mut zip, mut bytes) = (ZipArchive::new(file.reader(0..file.len)).ok()?, Vec::new());
        let at =
            zip.file_names().position(|name| name.is_ok_and(|own| own.ends_with("/data.pkl")))?;
        zip.by_index(at).ok()?.take(file.len).read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    // The key's place in the memo takes two bytes or five.
    let is_flag = |own: &[u8]| {
        own.starts_with(KEY)
            && [2, 5].iter().any(|memo| own[KEY.len() + memo..].starts_with(b"\x88st"))
    };
    pickle().is_some_and(|own| own.windows(KEY.len() + 8).any(is_flag))
}

fn dtype_of(stored: Stored) -> DType {
    macro_rules! alike {
        ($($name:ident)*) => { match stored { $(Stored::$name => DType::$name,)* } };
    }
    alike!(F64 F32 F16 BF16 I64 I32 I16 I8 U64 U32 U16 U8 Bool)
}
