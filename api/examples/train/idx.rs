//! Reads Fashion-MNIST, or any data set laid out like it, from idx files.
//!
//! An idx file of bytes is `[0, 0, 8, rank]`, a big-endian `u32` for each axis, and the elements.
//! Every error is one line that names the file.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::networks::{CLASSES, PIXELS, SIDE};

pub struct Dataset {
    pub train: Examples,
    pub test: Examples,
}

/// At least one label, each below `CLASSES`, and `PIXELS` bytes of image for each.
pub struct Examples {
    pub images: Vec<u8>,
    pub labels: Vec<u8>,
}

impl Dataset {
    /// The part of Fashion-MNIST that is built in. See `sample/NOTICE` for its source and licence.
    pub fn sample() -> Result<Self, String> {
        macro_rules! embed {
            ($name:literal) => {
                File { name: $name.into(), bytes: include_bytes!($name).into() }
            };
        }
        Ok(Self {
            train: Examples::parse(
                &embed!("sample/train-images-idx3-ubyte.gz"),
                &embed!("sample/train-labels-idx1-ubyte.gz"),
            )?,
            test: Examples::parse(
                &embed!("sample/t10k-images-idx3-ubyte.gz"),
                &embed!("sample/t10k-labels-idx1-ubyte.gz"),
            )?,
        })
    }

    pub fn open(folder: &Path) -> Result<Self, String> {
        if !folder.is_dir() {
            return Err(format!("{}: no such folder", folder.display()));
        }
        let examples = |split| {
            Examples::parse(
                &File::find(folder, &format!("{split}-images"), "idx3-ubyte")?,
                &File::find(folder, &format!("{split}-labels"), "idx1-ubyte")?,
            )
        };
        Ok(Self { train: examples("train")?, test: examples("t10k")? })
    }
}

impl Examples {
    fn parse(image_file: &File, label_file: &File) -> Result<Self, String> {
        let images = image_file.records(&[SIDE, SIDE])?;
        let labels = label_file.records(&[])?;
        let (name, count, image_count) = (&label_file.name, labels.len(), images.len() / PIXELS);
        if count != image_count {
            let other = &image_file.name;
            return Err(format!("{name}: {count} labels for the {image_count} images of {other}"));
        }
        if let Some(at) = labels.iter().position(|&label| usize::from(label) >= CLASSES) {
            let (label, last) = (labels[at], CLASSES - 1);
            return Err(format!("{name}: label {label} at index {at}; classes are 0 to {last}"));
        }
        Ok(Self { images, labels })
    }
}

struct File {
    name: String,
    bytes: Vec<u8>,
}

impl File {
    /// Copies of these data sets put either a hyphen or a dot before the `format`.
    fn find(folder: &Path, stem: &str, format: &str) -> Result<Self, String> {
        let paths = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")]
            .map(|(joint, suffix)| folder.join(format!("{stem}{joint}{format}{suffix}")));
        let Some(path) = paths.iter().find(|path| path.is_file()) else {
            return Err(format!("{}: no such file, with or without .gz", paths[0].display()));
        };
        let name = path.display().to_string();
        let bytes = fs::read(path).map_err(|error| format!("{name}: {error}"))?;
        Ok(Self { name, bytes })
    }

    /// The elements of its records, which must have this shape.
    fn records(&self, shape: &[usize]) -> Result<Vec<u8>, String> {
        // Browsers unpack some downloads and keep the name, so the name does not tell.
        let records = match &self.bytes[..] {
            gzipped @ [0x1f, 0x8b, ..] => read_records(MultiGzDecoder::new(gzipped), shape),
            plain => read_records(plain, shape),
        };
        records.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => format!("{}: the file is cut short", self.name),
            _ => format!("{}: {error}", self.name),
        })
    }
}

fn read_records(mut idx: impl Read, shape: &[usize]) -> io::Result<Vec<u8>> {
    let invalid = |problem: String| Err(io::Error::other(problem));
    let mut word = || {
        let mut bytes = [0; 4];
        idx.read_exact(&mut bytes).map(|()| u32::from_be_bytes(bytes) as usize)
    };

    let (magic, expected) = (word()?, 0x801 + shape.len());
    if magic != expected {
        return invalid(format!("starts with {magic:#010x}, not the idx code {expected:#010x}"));
    }
    let count = word()?;
    let found = shape.iter().map(|_| word()).collect::<io::Result<Vec<_>>>()?;
    if found != shape {
        return invalid(format!("its records have shape {found:?}, not {shape:?}"));
    }
    if count == 0 {
        return invalid("it has no records".into());
    }

    // The buffer grows with the data, since the count may be false. Asking for one byte more finds
    // a count that is too low, and makes gzip reach its checksum.
    let record = shape.iter().product::<usize>();
    let length = count.saturating_mul(record);
    let mut elements = Vec::new();
    idx.take((length as u64).saturating_add(1)).read_to_end(&mut elements)?;
    if elements.len() < length {
        let whole = elements.len() / record;
        return invalid(format!("its header promises {count} records, but it holds {whole}"));
    }
    if elements.len() > length {
        return invalid(format!("it holds more than the {count} records that its header promises"));
    }
    Ok(elements)
}
