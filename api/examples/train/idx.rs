//! Reads Fashion-MNIST, or any data set laid out like it, from idx files.
//!
//! An idx file of bytes is `[0, 0, 8, rank]`, a big-endian `u32` for each axis, and the elements.
//! Every error is one line that names the file.

use std::cmp::Ordering;
use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use cantus::Device;
use flate2::bufread::MultiGzDecoder;

use crate::networks::{CLASSES, PIXELS, SIDE};

/// The shapes of a record.
const IMAGE: &[usize] = &[SIDE, SIDE];
const LABEL: &[usize] = &[];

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
            ($name:literal, $shape:expr) => {
                File::open($name.into(), &include_bytes!($name)[..], $shape)?
            };
        }
        Ok(Self {
            train: Examples::read(
                embed!("sample/train-images-idx3-ubyte.gz", IMAGE),
                embed!("sample/train-labels-idx1-ubyte.gz", LABEL),
            )?,
            test: Examples::read(
                embed!("sample/t10k-images-idx3-ubyte.gz", IMAGE),
                embed!("sample/t10k-labels-idx1-ubyte.gz", LABEL),
            )?,
        })
    }

    pub fn open(folder: &Path) -> Result<Self, String> {
        if !folder.is_dir() {
            return Err(format!("{}: no such folder", folder.display()));
        }
        let examples = |split| {
            Examples::read(
                File::find(folder, &format!("{split}-images"), IMAGE)?,
                File::find(folder, &format!("{split}-labels"), LABEL)?,
            )
        };
        Ok(Self { train: examples("train")?, test: examples("t10k")? })
    }
}

impl Examples {
    /// A small gzip file can inflate to gigabytes, so all that the headers show is checked first.
    fn read(images: File, labels: File) -> Result<Self, String> {
        let (name, other) = (labels.name.clone(), images.name.clone());
        let (count, image_count) = (labels.count, images.count);
        if count != image_count {
            return Err(format!("{name}: {count} labels for the {image_count} images of {other}"));
        }
        let limit = Device::cpu(0).memory().limit;
        if count > limit / PIXELS {
            return Err(format!("{other}: {count} images do not fit in {limit} bytes of memory"));
        }
        let labels = labels.elements()?;
        if let Some(at) = labels.iter().position(|&label| usize::from(label) >= CLASSES) {
            let (label, last) = (labels[at], CLASSES - 1);
            return Err(format!("{name}: label {label} at index {at}; classes are 0 to {last}"));
        }
        Ok(Self { images: images.elements()?, labels })
    }
}

/// An idx file of which only the header has been read.
struct File {
    name: String,
    count: usize,
    /// The elements of one record.
    record: usize,
    rest: Box<dyn Read>,
}

impl File {
    /// Copies of these data sets put either a hyphen or a dot before the format.
    fn find(folder: &Path, stem: &str, shape: &[usize]) -> Result<Self, String> {
        let format = format!("idx{}-ubyte", shape.len() + 1);
        let paths = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")]
            .map(|(joint, suffix)| folder.join(format!("{stem}{joint}{format}{suffix}")));
        let Some(path) = paths.iter().find(|path| path.is_file()) else {
            return Err(format!("{}: no such file, with or without .gz", paths[0].display()));
        };
        let name = path.display().to_string();
        let file = fs::File::open(path).map_err(|error| explain(&name, &error))?;
        Self::open(name, BufReader::new(file), shape)
    }

    /// Its records must have this shape.
    fn open(
        name: String,
        mut bytes: impl BufRead + 'static,
        shape: &[usize],
    ) -> Result<Self, String> {
        let explain = |error| explain(&name, &error);
        // Browsers unpack some downloads and keep the name, so the name does not tell.
        let mut rest: Box<dyn Read> = match bytes.fill_buf().map_err(explain)? {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
            _ => Box::new(bytes),
        };
        let count = read_header(&mut rest, shape).map_err(explain)?;
        Ok(Self { name, count, record: shape.iter().product(), rest })
    }

    fn elements(self) -> Result<Vec<u8>, String> {
        let Self { name, count, record, rest } = self;
        // The buffer grows with the data, since the count may be false. Asking for one byte more finds
        // a count that is too low, and makes gzip reach its checksum.
        let (length, mut elements) = (count * record, Vec::new());
        let read = rest.take(length as u64 + 1).read_to_end(&mut elements);
        let problem = match read.map_err(|error| explain(&name, &error))?.cmp(&length) {
            Ordering::Equal => return Ok(elements),
            Ordering::Less => {
                format!(
                    "its header promises {count} records, but it holds {}",
                    elements.len() / record
                )
            }
            Ordering::Greater => {
                format!("it holds more than the {count} records that its header promises")
            }
        };
        Err(format!("{name}: {problem}"))
    }
}

fn explain(name: &str, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => format!("{name}: the file is cut short"),
        _ => format!("{name}: {error}"),
    }
}

/// The number of records.
fn read_header(idx: &mut impl Read, shape: &[usize]) -> io::Result<usize> {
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
    Ok(count)
}
