//! GPT-2 from the layers of `nn`, and how its published weights map onto them.

use std::path::Path;

use cantus::io;
use cantus::prelude::*;

use crate::Outcome;
use crate::config::Config;

/// The parts of published names that differ from ours.
const RENAMED: [(&str, &str); 3] =
    [("attn.c_attn.", "attn.in_proj_"), ("attn.c_proj.", "attn.out_proj."), ("mlp.", "")];

#[derive(Module)]
struct Block {
    ln_1: nn::LayerNorm,
    attn: nn::MultiheadAttention,
    ln_2: nn::LayerNorm,
    c_fc: nn::Linear,
    c_proj: nn::Linear,
}

impl Block {
    fn forward(&self, x: &Tensor, cache: &mut nn::KvCache) -> Tensor {
        let x = self.attn.forward_with(&x.apply(&self.ln_1), nn::Attend::new().cache(cache)) + x;
        x.apply(&self.ln_2).apply(&self.c_fc).gelu_tanh().apply(&self.c_proj) + x
    }
}

#[derive(Module)]
pub struct Gpt2 {
    wte: nn::Embedding,
    wpe: nn::Embedding,
    h: Vec<Block>,
    ln_f: nn::LayerNorm,
    lm_head: nn::Linear,
}

impl Gpt2 {
    fn new(config: &Config, device: &Device) -> Result<Self> {
        let width = config.n_embd;
        let inner = config.n_inner.unwrap_or(width.saturating_mul(4));
        let eps = config.layer_norm_epsilon;
        let norm = || nn::LayerNorm::new_with(width, nn::NormOptions::new().eps(eps), device);
        let block = |_| {
            let causal = nn::AttentionOptions::new().causal(true);
            Ok(Block {
                ln_1: norm()?,
                attn: nn::MultiheadAttention::new_with(width, config.n_head, causal, device)?,
                ln_2: norm()?,
                c_fc: nn::Linear::new(width, inner, device)?,
                c_proj: nn::Linear::new(inner, width, device)?,
            })
        };
        let wte = nn::Embedding::new(config.vocab_size, width, device)?;
        Ok(Self {
            lm_head: nn::Linear { weight: wte.weight.clone(), bias: None },
            wte,
            wpe: nn::Embedding::new(config.n_positions, width, device)?,
            h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        })
    }

    /// The model with the weights in `path`, as `f32` whatever they were saved as.
    pub fn load(config: &Config, path: &Path, device: &Device) -> Outcome<Self> {
        let archive = io::Archive::open(path)?;
        let mut state = io::State::new();
        // Older files hold each block's causal mask, which is no weight.
        let is_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".masked_bias");
        for published in archive.names().filter(|name| !is_mask(name)) {
            let mut tensor = archive.tensor(published, device)?;
            let name = published.trim_start_matches("transformer.");
            if name.starts_with("h.") && tensor.rank()? == 2 {
                // Published as [inputs, outputs].
                tensor = tensor.t().contiguous();
            }
            let ours = RENAMED.iter().fold(name.to_owned(), |name, (a, b)| name.replace(a, b));
            state.insert(ours, tensor);
        }

        let misfit =
            |why| format!("the weights in {} do not fit config.json: {why}", path.display());
        let blocks = state.keys().filter(|name| name.ends_with(".ln_1.weight")).count();
        if blocks == 0 || blocks != config.n_layer {
            return Err(
                misfit(format!("{blocks} blocks, and `n_layer` is {}", config.n_layer)).into()
            );
        }
        // Without data, so that no weight is held twice, and a wrong size takes no memory.
        let mut model = Self::new(config, &Device::meta())?;
        io::load_module_to(&state, &mut model, device)
            .map_err(|error| misfit(error.to_string()))?;
        Ok(model)
    }

    /// An empty cache for each block, with room for `length` tokens.
    pub fn caches(&self, length: usize) -> Vec<nn::KvCache> {
        vec![nn::KvCache::new(length); self.h.len()]
    }

    /// Adds `tokens` to the text that `caches` hold, and scores every token as the next one.
    pub fn next_scores(&self, tokens: &[u32], caches: &mut [nn::KvCache]) -> Tensor {
        let ids: Vec<i64> = tokens.iter().copied().map(i64::from).collect();
        let ids = Tensor::from_vec(ids, [1, tokens.len()], &self.wte.weight.device());
        let positions = self.wpe.weight.tensor().narrow(0, caches[0].len(), tokens.len());
        let mut x = ids.apply(&self.wte) + positions;
        for (block, cache) in self.h.iter().zip(caches) {
            x = block.forward(&x, cache);
        }
        // The head is the largest product, and only its last row is needed.
        x.at((0, -1)).apply(&self.ln_f).apply(&self.lm_head)
    }
}
