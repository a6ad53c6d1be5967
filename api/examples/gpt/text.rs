//! A text file as numbered characters, cut into windows for training and for validation.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use cantus::prelude::*;

/// The target that cross-entropy leaves out.
const IGNORED: i64 = -100;

pub struct Text {
    /// Its distinct characters, sorted. A token is a position among them.
    pub alphabet: Vec<char>,
    pub training: Vec<i64>,
    /// The last tenth, which has at least two tokens.
    pub validation: Vec<i64>,
    pub checksum: u32,
}

impl Text {
    /// Reads UTF-8 with any line ends, which must leave `needed` characters for training.
    pub fn open(path: &Path, needed: usize) -> Result<Self, String> {
        let read = || Self::parse(&fs::read(path).map_err(|error| error.to_string())?, needed);
        read().map_err(|problem| format!("{}: {problem}", path.display()))
    }

    pub fn parse(bytes: &[u8], needed: usize) -> Result<Self, String> {
        let text = decode(bytes)?;
        let count = text.chars().count();
        let least = (needed * 10).div_ceil(9).max(11);
        if count == 0 {
            return Err("it is empty".into());
        } else if count < least {
            return Err(format!(
                "it is too short: these settings need {least} characters, not {count}"
            ));
        }
        let alphabet = Vec::from_iter(text.chars().collect::<BTreeSet<_>>());
        let token = |letter| alphabet.partition_point(|&other| other < letter) as i64;
        let mut training = Vec::from_iter(text.chars().map(token));
        let validation = training.split_off(count * 9 / 10);
        Ok(Self { alphabet, training, validation, checksum: crc32fast::hash(text.as_bytes()) })
    }

    pub fn spell(&self, tokens: &[i64]) -> String {
        tokens.iter().map(|&token| self.alphabet[token as usize]).collect()
    }

    /// Tokens and their successors, as `[windows, context]`, so that every validation token but the
    /// first is predicted once. The last window is padded, with targets that do not count.
    pub fn validation_windows(&self, context: usize) -> [Tensor; 2] {
        let predictions = self.validation.len() - 1;
        let windows = predictions.div_ceil(context);
        [(0, 0), (1, IGNORED)].map(|(start, padding)| {
            let mut tokens = self.validation[start..start + predictions].to_vec();
            tokens.resize(windows * context, padding);
            Tensor::from_vec(tokens, [windows, context], &Device::cpu(0))
        })
    }
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    if matches!(bytes, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
        return Err("it is UTF-32; save it as UTF-8".into());
    }
    if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err("it is UTF-16; save it as UTF-8".into());
    }
    // Without its byte-order mark, UTF-16 can be valid UTF-8 that is full of zeros.
    if let Some(at) = bytes.iter().position(|&byte| byte == 0) {
        return Err(format!("byte {at} is zero, as in UTF-16 or a binary file; save it as UTF-8"));
    }
    // These encodings have seven bits, and so are valid UTF-8 too.
    if bytes.windows(2).any(|pair| pair == b"\x1b$") {
        return Err("it has the escapes of ISO-2022; save it as UTF-8".into());
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        let (before, rest) = bytes.split_at(error.valid_up_to());
        let (line, byte) = (before.split(|&byte| byte == b'\n').count(), rest[0]);
        match error.error_len() {
            None => format!("it ends inside a character of line {line}: it is cut short, or not UTF-8"),
            Some(_) => format!(
                "the byte {byte:#04x} in line {line} is not UTF-8; if this is another encoding, such as \
                 Latin-1 or Shift JIS, save it as UTF-8"
            ),
        }
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Every run of `context` tokens, at any offset, with the successor of each.
pub struct Windows {
    pub tokens: Vec<i64>,
    pub context: usize,
}

impl Dataset for Windows {
    type Item = [Tensor; 2];

    fn len(&self) -> usize {
        self.tokens.len() - self.context
    }

    fn get(&self, index: usize, _: &Generator) -> Result<Self::Item> {
        let window = |start: usize| self.tokens[start..start + self.context].to_vec();
        Ok([index, index + 1].map(|at| Tensor::from_vec(window(at), self.context, &Device::cpu(0))))
    }
}
