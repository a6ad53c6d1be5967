//! Where a model's files are: in a folder, or on Hugging Face.

use std::path::{Path, PathBuf};

use crate::Outcome;
use crate::hub::Repository;
use crate::settings::Settings;

pub enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

/// Whether it has the form `model` or `owner/model`.
fn is_hub_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.splitn(2, '/').all(is_part)
}

impl Source {
    /// `variable` looks up the environment. Nothing is downloaded yet.
    pub fn find(model: &str, variable: impl Fn(&str) -> Option<String>) -> Outcome<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            Ok(Self::Folder(path.into()))
        } else if is_hub_name(model) && !path.exists() {
            Ok(Self::Hub(Repository::new(model, Settings::read(variable)?)))
        } else {
            Err(format!("{model:?} is neither a folder nor a name like openai-community/gpt2")
                .into())
        }
    }

    pub fn file(&self, file: &str) -> Outcome<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.join(file)),
            Self::Hub(repository) => repository.file(file),
        }
    }

    /// What to open for the weights. In a folder they may be in shards, which `io` finds.
    pub fn weights(&self) -> Outcome<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub(repository) => repository.file("model.safetensors"),
        }
    }
}
