//! Low-rank adaptation: giving layers adapters, and the files in which PEFT keeps them.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::path::Path;

use cantus_runtime::{bail, ensure, error, sort_by};
use serde_json::{Value, json};

use super::{Dropout, Linear, init};
use crate::args::Creation;
use crate::io::failure::{reading, system, writing};
use crate::io::{self, State, atomic};
use crate::maps::try_map_of;
use crate::options::builder;
use crate::param::{ADAPTER_NAMES, Adapter, LoraRole};
use crate::tensor::serve;
use crate::{DType, Device, Generator, Module, Param, Result, Tensor};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// Settings of PEFT's that change the result unless they are null, false, empty or "none".
const UNSUPPORTED: [&str; 10] = [
    "use_dora",
    "bias",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
];

builder! {
    /// LoRA: each chosen [`Linear`] layer gains `alpha / rank · B A x`, and only `A` and `B` train.
    ///
    /// They are parameters of the module, named `lora_A.weight` and `lora_B.weight` beside the layer's weight, which may
    /// be quantised. They are `f32`, or `f64` beside such a weight. The layers of a module that is implemented by hand
    /// are found through [`Module::visit_linears`].
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// let cpu = Device::cpu(0);
    /// let base = nn::Sequential::new().then(nn::Linear::new(8, 8, &cpu)?).then(nn::Linear::new(8, 2, &cpu)?);
    /// let (mut tuned, mut served) = (base.clone(), base);
    /// let lora = nn::Lora::new().rank(2).targets(["0"]);
    /// lora.apply(&mut tuned)?;
    /// assert_eq!(tuned.summary().trainable, 32);
    ///
    /// lora.save(&folder, &tuned)?;
    /// nn::Lora::load(&folder, &mut served)?;
    /// nn::Lora::merge(&mut served)?;
    /// # Ok::<(), cantus::Error>(())
    /// ```
    Lora {
        /// Default: 8.
        rank(rank: usize): usize = 8 => rank;
        /// Default: 8.
        alpha(alpha: f64): f64 = 8.0 => alpha;
        /// The probability of dropping an input of the adapter in training. Default: 0.
        dropout(probability: f64): f64 = 0.0 => probability;
        /// The layers, each by its path or by the last parts of that, such as `q_proj`. Default: all, a
        /// language model's head too.
        targets(names: impl IntoIterator<Item = impl Into<String>>): Option<Vec<String>> = None =>
            Some(names.into_iter().map(Into::into).collect());
        /// Draws the first values of `A`. Default: the global one.
        generator(generator: &Generator): Option<Generator> = None => Some(generator.clone());
        /// The name of the model that is adapted, which is saved for other tools. Default: none.
        base_model(name: impl Into<String>): Option<String> = None => Some(name.into());
    }
}

fn linears(module: &mut (impl Module + ?Sized)) -> Vec<(String, Param)> {
    let mut found = Vec::new();
    module.visit_linears("", &mut |path, layer: &mut Linear| {
        found.push((path.to_owned(), layer.weight.clone()))
    });
    found
}

/// Gives the layers at these paths these weights.
fn install(module: &mut (impl Module + ?Sized), mut weights: BTreeMap<String, Param>) {
    module.visit_linears("", &mut |path, layer| {
        if let Some(weight) = weights.remove(path) {
            layer.weight = weight;
        }
    });
}

/// The layer of which `name` is an adapter's first factor.
fn layer_of(name: &str) -> Option<&str> {
    Some(name.strip_suffix(ADAPTER_NAMES[0])?.trim_end_matches('.'))
}

/// Those of all the module's adapters, if they are all that it trains.
fn rank_and_alpha(module: &(impl Module + ?Sized)) -> Result<(usize, f64)> {
    let (factors, others): (Vec<_>, Vec<_>) =
        module.named_params().into_iter().partition(|(_, param)| param.is_lora_factor());
    let Some((first, Some(role @ LoraRole::Factor { rank, alpha }))) =
        factors.first().map(|(name, param)| (name, param.lora_role()))
    else {
        bail!(Argument, "the module has no LoRA adapter")
    };
    if let Some((name, _)) = factors.iter().find(|(_, param)| param.lora_role() != Some(role)) {
        bail!(Argument, "{first} and {name} differ in rank or alpha; use `io::save_module`");
    }
    if let Some((name, _)) = others.iter().find(|(_, param)| param.is_trainable()) {
        bail!(Argument, "{name} is trainable, and would not be saved; use `io::save_module`");
    }
    Ok((rank, alpha))
}

impl Lora {
    /// Freezes `module` but for its adapters, and gives the chosen layers adapters that change nothing yet.
    /// Make the optimizer, and a `DataParallel`, afterwards. On `Err` the module is as it was.
    #[track_caller]
    pub fn apply(&self, module: &mut (impl Module + ?Sized)) -> Result<()> {
        serve("Lora::apply", &[], || {
            let all = linears(module);
            let is_named = |path: &str, name: &str| {
                path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            };
            for name in self.targets.iter().flatten() {
                if !all.iter().any(|(path, _)| is_named(path, name)) {
                    let mut known =
                        Vec::from_iter(all.iter().filter_map(|own| own.0.rsplit('.').next()));
                    sort_by(&mut known, Ord::cmp);
                    known.dedup();
                    bail!(
                        Argument,
                        "no linear layer is named {name:?}; their names end in {known:?}"
                    );
                }
            }
            let chosen = all.iter().filter(|(path, _)| {
                self.targets
                    .as_ref()
                    .is_none_or(|names| names.iter().any(|name| is_named(path, name)))
            });
            let fresh = |(path, weight): &(String, Param)| {
                let adapted = self.adapt(path, weight, |shapes, device, dtype| {
                    let creation: Creation = match &self.generator {
                        Some(generator) => (device, dtype, generator).into(),
                        None => (device, dtype).into(),
                    };
                    let a = init::by_fan(&shapes[0], shapes[0][1] as f64, &creation)?;
                    Ok([a, init::param(Tensor::zeros(shapes[1], &creation))?])
                });
                Ok((path.clone(), adapted?))
            };
            let weights = chosen.map(fresh).collect::<Result<_>>()?;
            Self::attach(module, weights)
        })
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors` into `folder`, for [`load`](Self::load) or PEFT.
    /// The rank and alpha are those of the module's adapters, which must agree. The folder holds adapters alone, so
    /// another parameter that is trainable is an error.
    #[track_caller]
    pub fn save(&self, folder: impl AsRef<Path>, module: &(impl Module + ?Sized)) -> Result<()> {
        let (folder, mut state) = (folder.as_ref(), io::state_of(module)?);
        state.retain(|name, _| ADAPTER_NAMES.iter().any(|own| name.ends_with(own)));
        let layers = Vec::from_iter(state.keys().filter_map(|name| layer_of(name)));
        serve("Lora::save", &[], || {
            let (rank, alpha) = rank_and_alpha(module)?;
            let config = json!({
                "peft_type": "LORA", "r": rank, "lora_alpha": alpha, "lora_dropout": self.dropout,
                "target_modules": layers, "bias": "none", "base_model_name_or_path": self.base_model, "inference_mode": true,
            });
            let named =
                state.iter().map(|(name, tensor)| (format!("{PREFIX}{name}"), tensor.clone()));
            io::save_with(
                folder.join(WEIGHTS),
                &named.collect(),
                io::Saving::new().metadata("format", "pt"),
            )?;
            let path = folder.join(CONFIG);
            writing(&path, || {
                atomic::replace(&path, |sink| writeln!(sink, "{config:#}").map_err(system))
            })
        })
    }

    /// Freezes `module`, and gives it the adapters that [`save`](Self::save) or PEFT has written to `folder`,
    /// without dropout. A variant such as DoRA is an error that names it. On `Err` the module is as it was.
    #[track_caller]
    pub fn load(folder: impl AsRef<Path>, module: &mut (impl Module + ?Sized)) -> Result<()> {
        let [config, path] = [CONFIG, WEIGHTS].map(|name| folder.as_ref().join(name));
        serve("Lora::load", &[], || {
            let lora = reading(&config, || Self::read(&config))?;
            let mut state = io::load(&path, &Device::cpu(0))?;
            reading(&path, || {
                let mut weights = BTreeMap::new();
                for (layer, mut weight) in linears(module) {
                    let names = ADAPTER_NAMES
                        .map(|name| format!("{PREFIX}{}", crate::module::child(&layer, name)));
                    if names.iter().any(|name| state.contains_key(name)) {
                        // PEFT saves a language model's head beside its adapter.
                        let base = format!("{PREFIX}{layer}.base_layer.weight");
                        if let (true, &[outputs, inputs]) =
                            (state.contains_key(&base), weight.shape())
                        {
                            let saved = take(&mut state, &base, [outputs, inputs])?;
                            weight = weight.with_cell_of(init::param(
                                saved.to(&weight.device()).cast(weight.dtype()),
                            )?);
                        }
                        let adapted = lora.adapt(&layer, &weight, |shapes, device, dtype| {
                            let [a, b] = [0, 1].map(|i| take(&mut state, &names[i], shapes[i]));
                            Ok([
                                init::param(a?.to(device).cast(dtype))?,
                                init::param(b?.to(device).cast(dtype))?,
                            ])
                        });
                        weights.insert(layer, adapted?);
                    }
                }
                if let Some(name) = state.keys().next() {
                    bail!(Argument, "{name:?} belongs to no linear layer of the module");
                }
                Self::attach(module, weights)
            })
        })
    }

    /// Adds each adapter to its weight and removes it, so that the layer costs what it did before. Such a weight is
    /// a new, frozen cell that is neither quantised nor tied. On `Err` the module is as it was.
    #[track_caller]
    pub fn merge(module: &mut (impl Module + ?Sized)) -> Result<()> {
        let adapted = linears(module).into_iter().filter(|(_, weight)| weight.adapter().is_some());
        let merged = |(path, weight): (String, Param)| {
            let own =
                weight.with_cell_of(init::param(weight.tensor().detach())?.sliced_like(&weight)?);
            own.set_trainable(false);
            Ok((path, own))
        };
        let weights = serve("Lora::merge", &[], || {
            let weights = try_map_of(adapted.map(merged))?;
            ensure!(
                !weights.is_empty(),
                Argument,
                "no layer has a LoRA adapter; of a `DataParallel`, merge a clone of its `module`"
            );
            Ok(weights)
        })?;
        install(module, weights);
        Ok(())
    }

    fn adapt(
        &self,
        path: &str,
        weight: &Param,
        factors: impl FnOnce([[usize; 2]; 2], &Device, DType) -> Result<[Param; 2]>,
    ) -> Result<Param> {
        let Self { rank, alpha, .. } = *self;
        ensure!(
            rank > 0 && alpha.is_finite(),
            Argument,
            "LoRA cannot have rank {rank} and alpha {alpha}"
        );
        ensure!(
            weight.adapter().is_none(),
            Argument,
            "{path:?} has an adapter already; merge that first"
        );
        let &[outputs, inputs] = weight.shape() else {
            bail!(Shape, "the weight of {path:?} is no matrix")
        };
        let dropout = Dropout::new(self.dropout)?;
        let factors =
            factors([[rank, inputs], [outputs, rank]], &weight.device(), weight.dtype().widened())?;
        factors.iter().for_each(|own| own.set_lora_role(LoraRole::Factor { rank, alpha }));
        Ok(weight.with_adapter(Some(Adapter { factors, scale: alpha / rank as f64, dropout })))
    }

    fn attach(module: &mut (impl Module + ?Sized), weights: BTreeMap<String, Param>) -> Result<()> {
        ensure!(
            !weights.is_empty(),
            Argument,
            "there is no linear layer to adapt; a module gets its adapters before it goes into a `DataParallel`"
        );
        install(module, weights);
        module.visit("", &mut |_, param| {
            if !param.is_lora_factor() {
                param.set_trainable(false);
                param.set_lora_role(LoraRole::Frozen);
            }
        });
        Ok(())
    }

    fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(system)?;
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| error!(Format, "{cause}"))?;
        ensure!(
            config["peft_type"] == "LORA",
            Format,
            "`peft_type` is {}, not \"LORA\"",
            config["peft_type"]
        );
        for key in UNSUPPORTED {
            let is_off = [json!(null), json!(false), json!("none"), json!({}), json!([])]
                .contains(&config[key]);
            ensure!(is_off, Format, "`{key}` is {}, which is not supported", config[key]);
        }
        // These methods also change the base weights.
        let method = &config["init_lora_weights"];
        let keeps_base =
            method.as_str().is_none_or(|name| ["gaussian", "eva", "orthogonal"].contains(&name));
        ensure!(keeps_base, Format, "`init_lora_weights` is {method}, which is not supported");
        let (Some(rank), Some(alpha)) = (config["r"].as_u64(), config["lora_alpha"].as_f64())
        else {
            bail!(Format, "`r` and `lora_alpha` must be numbers")
        };
        let gain = if config["use_rslora"] == true { (rank as f64).sqrt() } else { 1.0 };
        Ok(Self::new().rank(rank as usize).alpha(alpha * gain))
    }
}

fn take(state: &mut State, name: &str, shape: [usize; 2]) -> Result<Tensor> {
    let tensor = state.remove(name).ok_or_else(|| error!(Format, "it lacks {name:?}"))?;
    let own = tensor.shape()?;
    ensure!(own == shape, Shape, "{name:?} has shape {own:?}, and the module needs {shape:?}");
    Ok(tensor)
}
