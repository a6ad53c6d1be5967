//! The GGUF format: typed metadata, a list of tensors, and their aligned bytes.
//!
//! No count in a file reserves memory. Each item is read before room is made for it.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use cantus_runtime::{bail, ensure, error, sort_by_key};
use serde_json::json;

use super::entry::{Description, Encoding, Entry};
use super::failure::{decoding, of_tensor};
use super::safetensors::{Entries, MAX_HEADER, Metadata};
use super::source::{Section, Source};
use crate::{BlockFormat, DType, Result};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MOST_AXES: u32 = 4;
const MOST_NESTED: usize = 8;

/// Of keys, and of tensors.
const MOST_ITEMS: u64 = 1 << 17;

/// The types that cannot be read, by number.
const OTHER_TYPES: [(u32, &str); 17] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
];

fn encoding_of(number: u32) -> Result<(DType, Encoding)> {
    let (plain, blocks) =
        (|dtype| (dtype, Encoding::Plain), |format| (DType::F32, Encoding::Blocks(format)));
    Ok(match number {
        0 => plain(DType::F32),
        1 => plain(DType::F16),
        2 => blocks(BlockFormat::Q4_0),
        3 => blocks(BlockFormat::Q4_1),
        6 => blocks(BlockFormat::Q5_0),
        7 => blocks(BlockFormat::Q5_1),
        8 => blocks(BlockFormat::Q8_0),
        12 => blocks(BlockFormat::Q4_K),
        13 => blocks(BlockFormat::Q5_K),
        14 => blocks(BlockFormat::Q6_K),
        24..=27 => plain([DType::I8, DType::I16, DType::I32, DType::I64][number as usize - 24]),
        28 => plain(DType::F64),
        30 => plain(DType::BF16),
        _ => {
            let name = OTHER_TYPES
                .iter()
                .find(|own| own.0 == number)
                .map_or(format!("number {number}"), |own| own.1.into());
            bail!(
                Format,
                "its type is {name}, and the quantised ones that can be read are {:?}",
                &BlockFormat::ALL[..8]
            )
        }
    })
}

struct Header<'a> {
    stream: BufReader<Section<'a>>,
    at: u64,
    end: u64,
}

impl Header<'_> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.at += bytes.len() as u64;
        ensure!(self.at <= MAX_HEADER, Format, "its header is over {MAX_HEADER} bytes");
        self.stream.read_exact(bytes).map_err(|cause| decoding(cause, "its header is truncated"))
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    /// A number of things that follow, each of at least a byte.
    fn count(&mut self, what: &str) -> Result<u64> {
        let (count, left) = (u64::from_le_bytes(self.take()?), self.end - self.at);
        ensure!(
            count <= left,
            Format,
            "it is truncated or damaged: it claims {count} {what}, and its header can have {left} more bytes"
        );
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes of text")? as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Appends a value of this type to `text`, as JSON.
    fn json(&mut self, kind: u32, depth: usize, text: &mut String) -> Result<()> {
        macro_rules! number {
            ($type:ty) => {
                serde_json::to_string(&<$type>::from_le_bytes(self.take()?)).unwrap_or_default()
            };
        }
        let last = match kind {
            0 => number!(u8),
            1 => number!(i8),
            2 => number!(u16),
            3 => number!(i16),
            4 => number!(u32),
            5 => number!(i32),
            6 => number!(f32),
            7 => (self.take()? != [0]).to_string(),
            STRING => json!(self.text()?).to_string(),
            ARRAY if depth < MOST_NESTED => {
                let (kind, count) = (self.word()?, self.count("items")?);
                text.push('[');
                for at in 0..count {
                    text.extend((at > 0).then_some(','));
                    self.json(kind, depth + 1, text)?;
                }
                "]".to_owned()
            }
            ARRAY => bail!(Format, "its arrays are nested over {MOST_NESTED} deep"),
            10 => number!(u64),
            11 => number!(i64),
            12 => number!(f64),
            _ => bail!(Format, "its value has the unknown type {kind}"),
        };
        *text += &last;
        Ok(())
    }

    fn value(&mut self) -> Result<String> {
        let mut text = String::new();
        match self.word()? {
            STRING => self.text(),
            kind => self.json(kind, 0, &mut text).map(|()| text),
        }
    }

    /// Its shape, type and offset.
    fn tensor(&mut self) -> Result<(Vec<usize>, u32, u64)> {
        let rank = self.word()?;
        ensure!(rank <= MOST_AXES, Format, "it claims {rank} axes");
        let len = |_| Ok(usize::try_from(u64::from_le_bytes(self.take()?)).unwrap_or(usize::MAX));
        let mut shape = (0..rank).map(len).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((shape, self.word()?, u64::from_le_bytes(self.take()?)))
    }
}

pub(super) fn parse(file: &Source) -> Result<(Entries, Metadata)> {
    let mut header =
        Header { stream: file.reader(4..file.len), at: 4, end: file.len.min(MAX_HEADER) };
    match header.word()? {
        2 | 3 => {}
        other if matches!(other.swap_bytes(), 2 | 3) => {
            bail!(Format, "it is a big-endian GGUF file")
        }
        other => bail!(Format, "it is a GGUF file of version {other}, not 2 or 3"),
    }
    let (tensors, keys) = (header.count("tensors")?, header.count("keys")?);
    ensure!(tensors.max(keys) <= MOST_ITEMS, Format, "it claims over {MOST_ITEMS} tensors or keys");
    let mut metadata = Metadata::new();
    for _ in 0..keys {
        let key = header.text()?;
        let value = header.value().map_err(|error| error.prefixed(&format!("key {key:.80?}: ")))?;
        ensure!(
            metadata.insert(key.clone(), value).is_none(),
            Format,
            "the key {key:.80?} is there twice"
        );
    }
    let mut listed = Vec::new();
    for _ in 0..tensors {
        let name = header.text()?;
        listed.push((header.tensor().map_err(of_tensor(&name))?, name));
    }
    let stated = metadata.get("general.alignment").map_or("32", String::as_str);
    let alignment = stated.parse::<u32>().ok().filter(|own| own.is_power_of_two());
    let alignment =
        alignment.ok_or_else(|| error!(Format, "its alignment cannot be {stated:.80}"))?.into();
    let (start, mut entries) = (header.at.next_multiple_of(alignment), Entries::new());
    sort_by_key(&mut listed, |((shape, _, offset), _)| (*offset, !shape.contains(&0)));
    // Where the next tensor must start, unless the last one's size is unknown.
    let (mut end, mut is_exact) = (start, true);
    for ((shape, kind, offset), name) in listed {
        let first = start.saturating_add(offset);
        ensure!(first >= end, Format, "tensor {name:?} overlaps the one before it");
        ensure!(
            !is_exact || first == end.next_multiple_of(alignment),
            Format,
            "there is a gap before tensor {name:?}"
        );
        let entry = encoding_of(kind).map(|(dtype, encoding)| Entry {
            encoding,
            ..Entry::plain(Description::of(dtype, shape), 0..0)
        });
        let bytes = entry.as_ref().map_or(Ok(0), stored_bytes).map_err(of_tensor(&name))?;
        (end, is_exact) = (first.saturating_add(bytes as u64), entry.is_ok());
        ensure!(
            end <= file.len,
            Format,
            "it is truncated: tensor {name:?} ends at byte {end} of {}",
            file.len
        );
        let entry = entry.map(|entry| Entry { range: first..end, ..entry });
        ensure!(
            entries.insert(name.clone(), entry).is_none(),
            Format,
            "tensor {name:?} is there twice"
        );
    }
    let stray = file.len.saturating_sub(end.next_multiple_of(alignment));
    ensure!(!is_exact || stray == 0, Format, "{stray} stray bytes follow its tensors");
    Ok((entries, metadata))
}

fn stored_bytes(entry: &Entry) -> Result<usize> {
    let plain = entry.description.bytes()?;
    if entry.format().is_some() { entry.as_blocks()?.description.bytes() } else { Ok(plain) }
}

/// The other files of a split model, of which `path` must be the first.
pub(super) fn other_parts(path: Option<&Path>, metadata: &Metadata) -> Result<Vec<PathBuf>> {
    let count = metadata.get("split.count").and_then(|text| text.parse().ok()).unwrap_or(1u16);
    let ending = |number| format!("-{number:05}-of-{count:05}.gguf");
    match path.and_then(|path| path.to_str()?.strip_suffix(&ending(1))) {
        _ if count <= 1 => Ok(Vec::new()),
        Some(stem) => {
            Ok((2..=count).map(|number| format!("{stem}{}", ending(number)).into()).collect())
        }
        None => {
            bail!(Format, "it is one of {count} parts; open the one that ends in {}", ending(1))
        }
    }
}
