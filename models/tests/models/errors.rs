//! A model that cannot be run as it was meant is an error that names the cause.

use std::fs;

use cantus::io;
use cantus::prelude::*;
use cantus_models::{Generation, ImageClassifier, LanguageModel, Message, SentenceEncoder};
use serde_json::json;

use crate::{assert_fails, changed, load, on_cpu, recorded};

#[test]
fn settings_are_named() {
    for (name, changes, cause) in [
        ("llama2", json!({ "model_type": "gemma" }), "`model_type` is \"gemma\""),
        ("llama2", json!({ "model_type": null }), "`model_type` is missing"),
        ("llama2", json!({ "is_causal": false }), "`is_causal`"),
        ("llama2", json!({ "hidden_act": "gelu" }), "`hidden_act` is \"gelu\""),
        ("llama2", json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), "\"dynamic\""),
        (
            "llama2",
            json!({ "rope_scaling": { "type": "linear" } }),
            "`rope_scaling.factor` is missing",
        ),
        (
            "llama2",
            json!({ "rope_scaling": { "type": "linear", "factor": 0 } }),
            "cannot be scaled",
        ),
        (
            "llama2",
            json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }),
            "partial_rotary_factor",
        ),
        (
            "llama2",
            json!({ "quantization_config": { "quant_method": "awq" } }),
            "`quantization_config`",
        ),
        ("llama2", json!({ "num_key_value_heads": 3 }), "cannot share 3"),
        ("llama2", json!({ "hidden_size": 1u64 << 40 }), "do not fit"),
        ("llama2", json!({ "mlp_bias": false }), "up_proj.bias"),
        ("llama2", json!({ "tie_word_embeddings": true }), "are tied"),
        ("mistral", json!({ "sliding_window": 0 }), "window"),
        ("gpt2", json!({ "activation_function": "relu" }), "`activation_function` is \"relu\""),
        ("gpt2", json!({ "n_layer": 1_000_000_000 }), "2 blocks"),
        ("gpt2", json!({ "n_embd": "16" }), "config.json: n_embd: invalid type: string"),
        ("gpt2", json!({ "n_head": 0 }), "0 heads"),
        ("gpt2", json!({ "bos_token_id": null }), "needs a prompt"),
    ] {
        let model = LanguageModel::load_with(changed(name, "config.json", changes), on_cpu());
        assert_fails(
            model.and_then(|own| own.generate(&[[]], Generation::new().max_tokens(1))?.texts()),
            cause,
        );
    }
    let relative =
        changed("bert", "config.json", json!({ "position_embedding_type": "relative_key" }));
    fs::remove_file(relative.path().join("modules.json")).unwrap();
    assert_fails(SentenceEncoder::load_with(relative, on_cpu()), "relative_key");
    assert_fails(SentenceEncoder::load_with(recorded("gpt2"), on_cpu()), "\"gpt2\"");
    assert_fails(ImageClassifier::load_with(recorded("bert"), on_cpu()), "\"bert\"");
}

#[test]
fn damaged_and_missing_files_are_named() -> Result<()> {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let (folder, cause) =
            (changed("gpt2", "config.json", json!({})), file.trim_start_matches("model."));
        fs::write(folder.path().join(file), "{").unwrap();
        assert_fails(LanguageModel::load_with(&folder, on_cpu()), cause);
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_fails(LanguageModel::load_with(&folder, on_cpu()), cause);
    }
    let folder = changed("gpt2", "tokenizer.json", json!({ "added_tokens": [{ "id": "0" }] }));
    assert_fails(
        LanguageModel::load_with(folder, on_cpu()),
        "tokenizer.json: added_tokens[0].id: invalid type",
    );
    assert_fails(
        LanguageModel::load_with(recorded("gpt2/model.safetensors"), on_cpu()),
        "name their folder",
    );
    for path in ["model.gguf", "tests/recorded/none.gguf"] {
        assert_fails(LanguageModel::load_with(path, on_cpu()), "neither a folder, a file");
    }

    let single = json!([{ "SpecialToken": { "id": "none", "type_id": 0 } }]);
    let around =
        json!({ "type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": {} });
    let folder = changed("gpt2", "tokenizer.json", json!({ "post_processor": around }));
    assert_fails(LanguageModel::load_with(folder, on_cpu())?.tokenizer.encode("a"), "damaged");

    let model = load("gpt2");
    let mut state = io::state_of(&model.network)?;
    state.get_mut("transformer.wte.weight").unwrap().set_at((9, 0), f64::NAN);
    io::load_module(&state, &model.network)?;
    for temperature in [0.0, 1.0] {
        let mut tokens = model.generate(&[[5]], Generation::new().temperature(temperature))?;
        assert_fails(tokens.next().unwrap(), "not finite");
        assert!(tokens.next().is_none());
    }
    Ok(())
}

#[test]
fn a_gguf_file_with_any_byte_of_its_settings_changed_fails_or_runs() {
    let (bytes, folder) =
        (fs::read(recorded("mistral/model.gguf")).unwrap(), tempfile::tempdir().unwrap());
    let (path, mut failures) = (folder.path().join("model.gguf"), 0);
    let tensors = bytes.windows(10).position(|own| own == b"token_embd").unwrap();
    for at in (0..tensors)
        .filter(|&at| at < 300 && at % 3 == 0 || at + 700 > tensors && at % 2 == 0 || at % 97 == 0)
    {
        let mut damaged = bytes.clone();
        damaged[at] ^= [1, 0x80, 0xff][at / 6 % 3];
        fs::write(&path, damaged).unwrap();
        let run = |own: LanguageModel| {
            own.generate(&[own.tokenizer.encode("the é")?], Generation::new().max_tokens(1))?
                .texts()
        };
        failures += usize::from(LanguageModel::load_with(&path, on_cpu()).and_then(run).is_err());
    }
    assert!(failures > 100, "{failures}");
}

#[test]
fn a_template_may_refuse_a_conversation_and_cannot_run_for_ever() {
    let odd = [Message { role: "tool".into(), content: String::new() }];
    assert_fails(load("llama2").tokenizer.encode_chat(&odd), "no tools");
    let folder = changed("llama2", "config.json", json!({}));
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), endless).unwrap();
    assert_fails(
        LanguageModel::load_with(folder, on_cpu()).unwrap().tokenizer.encode_chat(&odd),
        "fuel",
    );
}

#[test]
fn caches_that_are_padded_differently_are_refused() {
    let network = load("gpt2").network;
    let mut caches = network.caches();
    caches[0].pad(&[1]);
    assert_fails(network.hidden(&crate::row(&[1, 2]), &mut caches).wait(), "all of them alike");
    let mut caches = network.caches();
    caches.iter_mut().for_each(|cache| cache.pad(&[0, 1]));
    assert_fails(network.hidden(&crate::row(&[1, 2]), &mut caches).wait(), "padded for 2 rows");
}
