//! The safetensors format: the length of a JSON header, that header, and the tensors' bytes.
//!
//! The `safetensors` crate orders metadata at random, lets a repeated name through, and cannot patch a
//! checksum into a header, so the header is read and written here.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::ops::Range;

use cantus_runtime::{bail, ensure, error, sort_by_key};
use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::{Value, json};

use super::entry::{Description, Encoding, Entry, little_endian};
use super::failure::{of_tensor, system};
use super::float8::Float8;
use super::source::Source;
use crate::{DType, Result, Tensor};

/// The text that a file holds beside its tensors.
pub(super) type Metadata = BTreeMap<String, String>;

/// A file's arrays by name. One of an unsupported type is an error only for those who ask for it.
pub(super) type Entries = BTreeMap<String, Result<Entry>>;

const METADATA: &str = "__metadata__";
/// The format's own limit.
pub(super) const MAX_HEADER: u64 = 100_000_000;

/// A parsed value takes many times the memory of its text. A tensor has about ten.
const MAX_VALUES: usize = 1 << 20;

/// Fails if parsing `json` would make too many values.
pub(super) fn check_values(json: &[u8]) -> Result<()> {
    let (mut values, mut in_text, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_text = !in_text,
            b',' | b'[' | b'{' if !in_text => values += 1,
            _ => {}
        }
    }
    ensure!(values <= MAX_VALUES, Format, "its JSON has over {MAX_VALUES} values");
    Ok(())
}

/// The format's name for `dtype`.
pub(super) fn tag(dtype: DType) -> Result<String> {
    ensure!(dtype != DType::C128, DType, "safetensors has no c128; cast it, or use `save_npz`");
    Ok(dtype.name().to_ascii_uppercase())
}

/// A JSON object in which no key repeats.
struct Object(BTreeMap<String, Value>);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Value>()? {
            if self.0.contains_key(&key) {
                return Err(A::Error::custom(format!("the name {key:?} is there twice")));
            }
            self.0.insert(key, value);
        }
        Ok(self)
    }
}

pub(super) fn parse(file: &Source) -> Result<(Entries, Metadata)> {
    let Ok(length) = file.bytes(0..8)?.try_into() else { bail!(Format, "it is truncated") };
    let (length, present) = (u64::from_le_bytes(length), file.len - 8);
    ensure!(
        length <= present,
        Format,
        "it is truncated or damaged: its header claims {length} bytes, and only {present} follow"
    );
    ensure!(length <= MAX_HEADER, Format, "its header is over {MAX_HEADER} bytes");
    let (start, data) = (8 + length, present - length);
    let header = file.bytes(8..start)?;
    check_values(&header)?;
    let Object(mut fields) = serde_json::from_slice(&header)
        .map_err(|cause| error!(Format, "its safetensors header is invalid: {cause}"))?;
    let metadata: Option<Metadata> =
        serde_json::from_value(fields.remove(METADATA).unwrap_or_default())
            .map_err(|cause| error!(Format, "its metadata is invalid: {cause}"))?;

    let mut placed = Vec::new();
    for (name, field) in fields {
        let (range, description) = describe(&field).map_err(of_tensor(&name))?;
        placed.push((range, name, description));
    }
    sort_by_key(&mut placed, |(range, ..)| (range.start, range.end));
    let (mut end, mut entries) = (0, Entries::new());
    for (range, name, description) in placed {
        ensure!(range.start >= end, Format, "tensor {name:?} overlaps the one before it");
        ensure!(range.start == end, Format, "there is a gap before tensor {name:?}");
        end = range.end;
        ensure!(
            end <= data,
            Format,
            "it is truncated: tensor {name:?} ends at byte {end} of the data, which has {data}"
        );
        let range = start + range.start..start + end;
        entries.insert(name, description.map(|entry| Entry { range, ..entry }));
    }
    ensure!(end == data, Format, "{} stray bytes follow its tensors", data - end);
    Ok((entries, metadata.unwrap_or_default()))
}

fn describe(field: &Value) -> Result<(Range<u64>, Result<Entry>)> {
    let sizes = |key: &str| {
        Vec::<usize>::deserialize(&field[key])
            .map_err(|cause| error!(Format, "its {key:?} is invalid: {cause}"))
    };
    let Some(stated) = field["dtype"].as_str() else { bail!(Format, "it has no \"dtype\"") };
    let (shape, offsets) = (sizes("shape")?, sizes("data_offsets")?);
    let range = match offsets[..] {
        [start, end] if start <= end => start as u64..end as u64,
        _ => bail!(Format, "its \"data_offsets\" are not a start and an end"),
    };
    let known = DType::ALL.iter().find(|&&dtype| tag(dtype).is_ok_and(|tag| tag == stated));
    let (stored, dtype, encoding) = match (known, Float8::named(stated)) {
        (Some(&dtype), _) => (dtype, dtype, Encoding::Plain),
        (_, Some(kind)) => (DType::U8, DType::BF16, Encoding::Float8(kind)),
        _ => return Ok((range, Err(error!(Format, "Cantus has no dtype for {stated:?}")))),
    };
    Description::of(stored, shape.clone()).check_bytes(range.end - range.start)?;
    Ok((
        range.clone(),
        Ok(Entry { encoding, ..Entry::plain(Description::of(dtype, shape), range) }),
    ))
}

/// Tensors in the order of a file: the widest dtypes first, so that every one is aligned.
pub(super) struct Contents<'a>(Vec<(&'a str, &'a Tensor)>);

impl<'a> Contents<'a> {
    pub fn new(tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>) -> Self {
        let mut list: Vec<_> =
            tensors.into_iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let width = |tensor: &Tensor| tensor.dtype().map_or(0, DType::size);
        sort_by_key(&mut list, |&(name, tensor)| (std::cmp::Reverse(width(tensor)), name));
        Self(list)
    }

    /// All that comes before the data.
    pub fn header(&self, metadata: &Metadata) -> Result<Vec<u8>> {
        // Written as text, because the order of a `json!` object depends on serde_json's features.
        let mut fields = Vec::new();
        if !metadata.is_empty() {
            fields.push(format!("\"{METADATA}\":{}", json!(metadata)));
        }
        let mut end = 0usize;
        for &(name, tensor) in &self.0 {
            ensure!(name != METADATA, Argument, "safetensors reserves the name {METADATA:?}");
            let (tensor, start) = (tensor.valid()?, end);
            let tag = tag(tensor.dtype()).map_err(of_tensor(name))?;
            end = end.saturating_add(tensor.numel() * tensor.dtype().size());
            fields.push(format!(
                r#"{}:{{"dtype":"{tag}","shape":{},"data_offsets":[{start},{end}]}}"#,
                json!(name),
                json!(tensor.shape())
            ));
        }
        let mut text = format!("{{{}}}", fields.join(",")).into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let length = text.len() as u64;
        ensure!(length <= MAX_HEADER, Argument, "its header would be over {MAX_HEADER} bytes");
        check_values(&text).map_err(|cause| cause.prefixed("it needs more shards: "))?;
        Ok([&length.to_le_bytes(), &text[..]].concat())
    }

    /// Writes the data and shows it to `observe`. One tensor at a time is on the host.
    pub fn write_data(
        &self,
        sink: &mut impl Write,
        mut observe: impl FnMut(&'a str, &[u8]),
    ) -> Result<()> {
        for &(name, tensor) in &self.0 {
            let data = tensor.read().wait().map_err(of_tensor(name))?;
            let bytes = little_endian(&data);
            observe(name, &bytes);
            sink.write_all(&bytes).map_err(system)?;
        }
        Ok(())
    }

    pub fn write(&self, sink: &mut impl Write, metadata: &Metadata) -> Result<()> {
        sink.write_all(&self.header(metadata)?).map_err(system)?;
        self.write_data(sink, |_, _| ())
    }
}
