//! NumPy's `.npz` format: a zip file of `.npy` files.

use std::cell::OnceCell;
use std::io::{Read, Seek, Write};
use std::ops::Range;

use cantus_runtime::{bail, ensure, error, sort_by_key};
use flate2::bufread::DeflateDecoder;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipArchive, ZipWriter};

use super::absorbing::Absorbing;
use super::entry::{Entry, Zipped};
use super::failure::{of_tensor, system};
use super::safetensors::Entries;
use super::source::Source;
use super::{State, npy};
use crate::Result;

/// No deflate stream expands further.
pub(super) const MAX_RATIO: u64 = 1032;

/// The most bytes of the record that a streaming writer puts after a member's data.
const DESCRIPTOR: u64 = 24;

/// `None` if it is one of PyTorch's.
pub(super) fn parse(file: &Source) -> Result<Option<Entries>> {
    let damaged = |cause| error!(Format, "it is a truncated or damaged zip file: {cause}");
    let mut zip = ZipArchive::new(file.reader(0..file.len)).map_err(damaged)?;
    if zip.file_names().flatten().any(|name| name.ends_with("/data.pkl")) {
        return Ok(None);
    }
    let directory = zip.central_directory_start();
    let listed = count_members(file, directory);
    ensure!(listed == Some(zip.len()), Format, "its list of members is damaged or repeats a name");
    let (mut entries, mut ranges, mut last_end) = (Entries::new(), Vec::new(), 0);
    for position in 0..zip.len() {
        let member = zip.by_index_raw(position).map_err(damaged)?;
        let full_name = member.name().map_err(damaged)?;
        let start = member.data_start().unwrap_or(u64::MAX);
        let end = start.saturating_add(member.compressed_size());
        last_end = last_end.max(end);
        // Archivers add folders, and the one of macOS a shadow of each file.
        if member.is_dir() && member.size() == 0 || full_name.starts_with("__MACOSX/") {
            continue;
        }
        let name = full_name.strip_suffix(".npy").unwrap_or(&full_name);
        ensure!(end <= file.len, Format, "{name:?} reaches past the end of the file");
        let (range, crc32) = (start..end, member.crc32());
        ranges.push(range.clone());
        let entry = match member.compression() {
            _ if member.encrypted() => Err(error!(Format, "it is encrypted")),
            method @ (CompressionMethod::Stored | CompressionMethod::Deflated) => {
                let deflated = method == CompressionMethod::Deflated;
                describe(file, range, member.size(), Zipped { deflated, crc32 })
            }
            _ => Err(error!(Format, "it is compressed by another method than deflate")),
        };
        ensure!(
            entries.insert(name.to_owned(), entry).is_none(),
            Format,
            "{name:?} is there twice"
        );
    }
    // A list whose stated start is too late has lost its first records.
    let is_whole = directory <= last_end.saturating_add(DESCRIPTOR);
    ensure!(is_whole, Format, "its list of members is damaged, and leaves some out");
    // Members that share their data would multiply the file's size without bound.
    sort_by_key(&mut ranges, |range| (range.start, range.end));
    ensure!(ranges.is_sorted_by(|a, b| a.end <= b.start), Format, "its members overlap");
    Ok(Some(entries))
}

/// The records in the central directory, if an end record follows them. `ZipArchive` trusts the stated
/// count and merges equal names, and either would lose an array without a word.
fn count_members(file: &Source, start: u64) -> Option<usize> {
    let (mut records, mut record, mut count) = (file.reader(start..file.len), [0; 46], 0);
    loop {
        records.read_exact(&mut record[..4]).ok()?;
        match &record[..4] {
            b"PK\x01\x02" => records.read_exact(&mut record[4..]).ok()?,
            // A signature, or the end of a zip or a zip64 file.
            b"PK\x05\x05" | b"PK\x05\x06" | b"PK\x06\x06" => return Some(count),
            _ => return None,
        }
        let length = |at: usize| i64::from(u16::from_le_bytes([record[at], record[at + 1]]));
        records.seek_relative(length(28) + length(30) + length(32)).ok()?;
        count += 1;
    }
}

fn describe(file: &Source, range: Range<u64>, size: u64, zipped: Zipped) -> Result<Entry> {
    let (bytes, stored) = (file.reader(range.clone()), range.end - range.start);
    let (description, header) = match zipped.deflated {
        true if size / MAX_RATIO <= stored => npy::read_header(DeflateDecoder::new(bytes), size)?,
        false if size == stored => npy::read_header(bytes, size)?,
        _ => bail!(Format, "it claims {size} bytes, which its {stored} bytes cannot hold"),
    };
    Ok(Entry { header, zipped: Some(zipped), ..Entry::plain(description, range) })
}

pub(super) fn write(sink: impl Write + Seek, state: &State, compressed: bool) -> Result<()> {
    let method = if compressed { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    // Always zip64, as NumPy writes it.
    let options = SimpleFileOptions::default()
        .compression_method(method)
        .last_modified_time(DateTime::default())
        .large_file(true);
    let failure = &OnceCell::new();
    let check = || failure.get().map_or(Ok(()), |cause| Err(system(cause)));
    let mut zip = ZipWriter::new(Absorbing::new(sink, failure));
    for (name, tensor) in state {
        let member = format!("{name}.npy");
        let fits = member.len() < u16::MAX.into() && !name.contains('\0');
        ensure!(fits && !name.starts_with("__MACOSX/"), Argument, "{name:?} cannot name a member");
        zip.start_file(member, options).map_err(system)?;
        npy::write(&mut zip, tensor).map_err(of_tensor(name))?;
        check()?;
    }
    zip.finish().map_err(system)?;
    check()
}
