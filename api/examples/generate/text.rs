//! Between text and tokens. A token is a run of bytes, and may end inside a character.

use std::io::Write;
use std::path::Path;

use tokenizers::Tokenizer;

use crate::{Outcome, json};

pub fn read_tokenizer(path: &Path) -> Outcome<Tokenizer> {
    let mut tokenizer: Tokenizer = json::read(path, json::typed)?;
    // A file saved after training may ask for both, which would change the prompt.
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}

/// Writes tokens as text, and holds them back only while a character is incomplete.
pub struct Stream<'a, W> {
    tokenizer: &'a Tokenizer,
    held: Vec<u32>,
    out: W,
}

impl<'a, W: Write> Stream<'a, W> {
    pub fn new(tokenizer: &'a Tokenizer, out: W) -> Self {
        Self { tokenizer, held: Vec::new(), out }
    }

    pub fn push(&mut self, token: u32) -> Outcome<()> {
        self.held.push(token);
        let text = self.tokenizer.decode(&self.held, false)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) { Ok(()) } else { self.write(&text) }
    }

    /// Writes what is still held. A character that was cut short becomes U+FFFD.
    pub fn finish(mut self) -> Outcome<()> {
        self.write(&self.tokenizer.decode(&self.held, false)?)
    }

    fn write(&mut self, text: &str) -> Outcome<()> {
        self.held.clear();
        self.out.write_all(text.as_bytes())?;
        Ok(self.out.flush()?)
    }
}
