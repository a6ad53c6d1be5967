//! What `config.json` says of a model, and whether this program can run it.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Outcome, json};

/// The settings that may vary, under their published names.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub n_inner: Option<usize>,
    pub layer_norm_epsilon: f64,
    pub bos_token_id: Option<u32>,
    pub eos_token_id: Option<u32>,
}

impl Config {
    pub fn read(path: &Path) -> Outcome<Self> {
        json::read(path, Self::parse)
    }

    fn parse(settings: &Value) -> Outcome<Self> {
        let kind = &settings["model_type"];
        if kind != "gpt2" {
            return Err(format!("`model_type` is {kind}, and only \"gpt2\" is supported").into());
        }
        // With other values the weights would still load, and the text would be wrong.
        for (name, usual) in [
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ] {
            if let Some(other) = settings.get(name).filter(|&value| *value != usual) {
                return Err(format!("`{name}` is {other}, and only {usual} is supported").into());
            }
        }
        json::typed(settings)
    }

    /// Checks that a prompt of `given` tokens and `wanted` more fit the model's context.
    pub fn check_room(&self, given: usize, wanted: usize) -> Result<(), String> {
        let sizes = format!("the prompt takes {given} of the model's {} tokens", self.n_positions);
        match self.n_positions.saturating_sub(given) {
            0 => Err(format!("{sizes}; shorten it")),
            room if room < wanted => Err(format!("{sizes}, so --tokens can be at most {room}")),
            _ => Ok(()),
        }
    }
}
