//! A decoder with its tokenizer.

use std::path::Path;

use cantus::nn::KvCache;
use cantus::prelude::*;

use crate::config::Config;
use crate::gguf::Gguf;
use crate::loading::Weights;
use crate::source::Source;
use crate::{Generation, Gpt2, Llama, Loading, Tokenizer, Tokens};

/// Entries that end a turn of a chat. GGUF files often name only one of their model's end tokens.
const ENDS_OF_TURNS: [&str; 5] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

const UNSPLIT: &str = "GPT-2 runs on one device; only the Llama family is split over several";

/// A network that scores each next token. As a [`Forward`] it takes `i64` tokens of `[batch, length]`, and gives
/// scores of `[batch, length, vocabulary]`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub enum Decoder {
    /// Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3.
    Llama(#[module(rename = "")] Llama),
    /// GPT-2.
    Gpt2(#[module(rename = "")] Gpt2),
}

impl Decoder {
    /// An empty, growing cache for each layer.
    pub fn caches(&self) -> Vec<KvCache> {
        vec![KvCache::growing(); self.depth()]
    }

    /// The last hidden states of `tokens`, which go on from what [`caches`](Self::caches) hold and are added to them.
    /// Give no caches to start at position zero and keep nothing.
    #[track_caller]
    pub fn hidden(&self, tokens: &Tensor, caches: &mut [KvCache]) -> Tensor {
        let (rows, count, depth) = match tokens.dims() {
            Ok([rows, count]) => (rows, count, self.depth()),
            Err(error) => return Tensor::failed(error),
        };
        if !caches.is_empty() && caches.len() != depth {
            return Tensor::failed(crate::refused(format!(
                "{depth} layers cannot use {} caches",
                caches.len()
            )));
        }
        let positions =
            caches.first().unwrap_or(&KvCache::growing()).positions(count, &self.device());
        if let Ok([held, _]) = positions.dims()
            && held != rows
            && held > 1
        {
            return Tensor::failed(crate::refused(format!(
                "the caches are padded for {held} rows, but the tokens have {rows}"
            )));
        }
        let hidden = match self {
            Self::Llama(own) => own.hidden(tokens, &positions, caches),
            Self::Gpt2(own) => own.hidden(tokens, &positions, caches),
        };
        if hidden.shape().is_ok()
            && caches.windows(2).any(|own| own[0].lengths() != own[1].lengths())
        {
            return Tensor::failed(crate::refused(
                "the caches differ in their lengths; pad, select and truncate all of them alike",
            ));
        }
        hidden
    }

    /// From hidden states to scores.
    pub fn head(&self) -> &nn::Linear {
        match self {
            Self::Llama(Llama { lm_head, .. }) | Self::Gpt2(Gpt2 { lm_head, .. }) => lm_head,
        }
    }

    /// The network with its attention heads and its feed-forward layers dealt to `devices`, for
    /// [tensor parallelism](nn::Linear#tensor-parallelism). The table of tokens, the norms and the head go to the first,
    /// which takes the tokens and gives the scores. Attention uses no more devices than it has key heads. Only
    /// the Llama family can be split.
    pub fn split(mut self, devices: &[Device]) -> Result<Self> {
        match (&mut self, devices) {
            (_, []) => Err(crate::refused("at least one device is needed")),
            (network, [only]) => network.move_to(only),
            (Self::Llama(own), _) => own.split(devices),
            (Self::Gpt2(_), _) => Err(crate::refused(UNSPLIT)),
        }
        .map(|()| self)
    }

    /// The device that holds it, or the first of those.
    pub fn device(&self) -> Device {
        self.head().weight.device()
    }

    fn depth(&self) -> usize {
        match self {
            Self::Llama(own) => own.depth(),
            Self::Gpt2(own) => own.depth(),
        }
    }

    /// Whether `config` is GPT-2's, once it is known to be supported.
    fn is_gpt2(config: &Config) -> Result<bool> {
        config.only("model_type", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])?;
        let is_gpt2 = config.get::<String>("model_type")? == "gpt2";
        if is_gpt2 { Gpt2::check(config) } else { Llama::check(config) }.map(|()| is_gpt2)
    }

    fn new(config: &Config, weights: &Weights) -> Result<Self> {
        Ok(if Self::is_gpt2(config)? {
            Self::Gpt2(Gpt2::new(config, weights)?)
        } else {
            Self::Llama(Llama::new(config, weights)?)
        })
    }
}

impl Forward for Decoder {
    fn forward(&self, tokens: &Tensor) -> Tensor {
        self.hidden(tokens, &mut []).apply(self.head())
    }
}

/// A [`Decoder`] with what it needs to read and write text. Clones share the weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LanguageModel {
    /// The network, which can be trained, adapted, quantised and moved as any module can.
    pub network: Decoder,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// The most tokens of a prompt and its continuation.
    pub context: usize,
    /// The token that a text without a prompt starts with.
    pub start_token: Option<u32>,
    /// The tokens that end a text or a reply.
    pub end_tokens: Vec<u32>,
}

impl LanguageModel {
    /// The model of this name, folder or GGUF file.
    ///
    /// An architecture that is not a [`Decoder`]'s is an error that names it. So is a setting that would change the
    /// answer and is not supported, such as dynamic rotary scaling. Neither downloads a folder's weights.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, Loading::new())
    }

    /// [`load`](Self::load), with options.
    pub fn load_with(model: impl AsRef<Path>, loading: Loading) -> Result<Self> {
        Self::read(model.as_ref(), loading, false)
    }

    /// [`load_with`](Self::load_with), [`split`](Decoder::split) over `devices` in place of the options' device. With
    /// several, the weights pass through host memory, and no GPU ever holds them all.
    pub fn load_split(
        model: impl AsRef<Path>,
        loading: Loading,
        devices: &[Device],
    ) -> Result<Self> {
        let home = if let [only] = devices { only.clone() } else { Device::cpu(0) };
        let whole = Self::read(model.as_ref(), loading.device(&home), devices.len() > 1)?;
        let network = whole.network.split(devices)?;
        home.release_cache();
        Ok(Self { network, ..whole })
    }

    fn read(model: &Path, loading: Loading, is_to_be_split: bool) -> Result<Self> {
        let source = Source::open(model, loading.progress)?;
        let file = if let Source::Gguf(path) = &source { Some(Gguf::open(path)?) } else { None };
        let config = file.as_ref().map_or_else(|| source.config(), Gguf::config)?;
        let (is_gpt2, mut end_tokens) =
            (Decoder::is_gpt2(&config)?, config.tokens("eos_token_id")?);
        if is_gpt2 && is_to_be_split {
            return Err(crate::refused(UNSPLIT));
        }
        let (tokenizer, weights) = match &file {
            Some(file) => {
                let tokenizer = Tokenizer::from_gguf(file)?;
                end_tokens.extend(ENDS_OF_TURNS.iter().filter_map(|entry| tokenizer.token(entry)));
                (tokenizer, file.weights(&config, &loading)?)
            }
            None => {
                end_tokens.extend(
                    source.optional_config("generation_config.json")?.tokens("eos_token_id")?,
                );
                let (tokenizer, archive) = (Tokenizer::from_source(&source)?, source.weights()?);
                match is_gpt2 {
                    true => (tokenizer, loading.read(&archive, Gpt2::rename, Gpt2::arrange)?),
                    false => {
                        (tokenizer, loading.read(&archive, Llama::rename, |_, tensor| tensor)?)
                    }
                }
            }
        };
        Ok(Self {
            network: Decoder::new(&config, &weights)?,
            tokenizer,
            context: context(&config, is_gpt2)?,
            start_token: config.optional("bos_token_id")?,
            end_tokens,
        })
    }

    /// Continues each of `prompts`, which are the [tokenizer](Tokenizer)'s and may differ in length.
    ///
    /// It is an error if a prompt leaves no room in the [`context`](Self::context), or less than
    /// [`Generation::max_tokens`]. Nothing is computed until the first token is asked for.
    pub fn generate(
        &self,
        prompts: &[impl AsRef<[u32]>],
        generation: Generation,
    ) -> Result<Tokens> {
        Tokens::new(self, prompts.iter().map(AsRef::as_ref), generation)
    }
}

/// YaRN is often turned on without a change to the stated length.
fn context(config: &Config, is_gpt2: bool) -> Result<usize> {
    let stated =
        config.get::<usize>(if is_gpt2 { "n_positions" } else { "max_position_embeddings" })?;
    let stretched = ["rope_scaling", "rope_parameters"].map(|group| {
        let own = config.value(group);
        let is_yarn = own["rope_type"] == "yarn" || own["type"] == "yarn";
        let original = own["original_max_position_embeddings"].as_f64().unwrap_or(stated as f64);
        (own["factor"].as_f64().filter(|_| is_yarn).unwrap_or(0.0) * original) as usize
    });
    Ok(stretched.into_iter().fold(stated, usize::max))
}
