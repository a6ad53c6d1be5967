//! Runs on tiny random models in the published layout, with a token for each byte.

mod hub;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use cantus::io::State;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::*;

const END: u32 = 256;
const WIDTH: usize = 16;

fn weights() -> State {
    let (cpu, generator) = (Device::cpu(0), Generator::new(5));
    let mut state = State::new();
    let mut add = |name: String, shape: &[usize], mean| {
        state.insert(name, Tensor::normal(shape, mean, 0.4, (&cpu, &generator)));
    };
    add("wte.weight".into(), &[257, WIDTH], 0.0);
    add("wpe.weight".into(), &[32, WIDTH], 0.0);
    for norm in ["h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2", "ln_f"] {
        add(format!("{norm}.weight"), &[WIDTH], 1.0);
        add(format!("{norm}.bias"), &[WIDTH], 0.0);
    }
    for block in ["h.0", "h.1"] {
        add(format!("{block}.attn.bias"), &[1, 1, 32, 32], 0.0);
        add(format!("{block}.attn.masked_bias"), &[], 0.0);
        let layers = [
            ("attn.c_attn", 1, 3),
            ("attn.c_proj", 1, 1),
            ("mlp.c_fc", 1, 4),
            ("mlp.c_proj", 4, 1),
        ];
        for (layer, inputs, outputs) in layers {
            add(format!("{block}.{layer}.weight"), &[inputs * WIDTH, outputs * WIDTH], 0.0);
            add(format!("{block}.{layer}.bias"), &[outputs * WIDTH], 0.0);
        }
    }
    state
}

/// A model's folder, with `changes` made to its settings.
fn folder_with(weights: &State, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut config = json!({
        "model_type": "gpt2", "vocab_size": 257, "n_positions": 32, "n_embd": WIDTH, "n_layer": 2,
        "n_head": 2, "layer_norm_epsilon": 0.01, "bos_token_id": END, "eos_token_id": END,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut tokens: Vec<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    tokens.sort();
    tokens.push("<|endoftext|>".into());
    let vocab: BTreeMap<String, u32> = tokens.into_iter().zip(0..).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    let tokenizer = json!({ "model": model, "pre_tokenizer": bytes, "decoder": bytes });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    cantus::io::save(folder.path().join("model.safetensors"), weights).unwrap();
    folder
}

fn folder() -> TempDir {
    folder_with(&weights(), json!({}))
}

fn tokenizer() -> Tokenizer {
    text::read_tokenizer(&folder().path().join("tokenizer.json")).unwrap()
}

fn encode(text: &str) -> Vec<u32> {
    tokenizer().encode(text, false).unwrap().get_ids().to_vec()
}

/// The next token's scores from the whole text, with no cache and none of the example's code.
fn uncached_scores(weights: &State, tokens: &[u32]) -> Tensor {
    let part = |layer: &str, kind| &weights[&format!("{layer}.{kind}")];
    let dense = |x: &Tensor, layer: &str| x.matmul(part(layer, "weight")) + part(layer, "bias");
    let norm = |x: &Tensor, layer: &str| {
        x.layer_norm_with(WIDTH, Norm::new().eps(0.01)) * part(layer, "weight")
            + part(layer, "bias")
    };
    let rows: Vec<_> = tokens.iter().map(|&id| weights["wte.weight"].at(i64::from(id))).collect();
    let mut x = Tensor::stack(&rows, 0) + weights["wpe.weight"].narrow(0, 0, tokens.len());
    for h in ["h.0", "h.1"] {
        let packed = dense(&norm(&x, &format!("{h}.ln_1")), &format!("{h}.attn.c_attn"));
        let [q, k, v] = packed.unflatten(1, (6, WIDTH / 2)).transpose(0, 1).chunk(0);
        let mixed = q.attention_with(&k, &v, Attention::new().causal(true));
        x += dense(&mixed.transpose(0, 1).flatten(1, 2), &format!("{h}.attn.c_proj"));
        let inner = dense(&norm(&x, &format!("{h}.ln_2")), &format!("{h}.mlp.c_fc"));
        x += dense(&inner.gelu_tanh(), &format!("{h}.mlp.c_proj"));
    }
    weights["wte.weight"].matmul(&norm(&x, "ln_f").at(-1))
}

fn uncached_continuation(mut tokens: Vec<u32>, count: usize) -> Vec<u32> {
    let (weights, given) = (weights(), tokens.len());
    for _ in 0..count {
        tokens.push(uncached_scores(&weights, &tokens).argmax(-1).item::<i64>().unwrap() as u32);
    }
    tokens.split_off(given)
}

fn options(model: &Path, arguments: &[&str]) -> Outcome<Options> {
    let start = ["generate", "--model", model.to_str().unwrap()];
    Ok(Options::try_parse_from([&start, arguments].concat())?)
}

/// What goes to stdout and to stderr.
fn run(folder: &TempDir, prompt: &str, tokens: &str, more: &[&str]) -> Outcome<[String; 2]> {
    let arguments = [&["--prompt", prompt, "--tokens", tokens], more].concat();
    let (mut out, mut log) = (Vec::new(), Vec::new());
    generate(&options(folder.path(), &arguments)?, &mut out, &mut log)?;
    Ok([String::from_utf8(out)?, String::from_utf8(log)?])
}

#[track_caller]
fn assert_fails<T, E: ToString>(outcome: Result<T, E>, cause: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn cached_scores_equal_uncached_ones() -> Outcome<()> {
    let (folder, weights, tokens) = (folder(), weights(), encode("a cache of keys"));
    let config = Config::read(&folder.path().join("config.json"))?;
    let model = Gpt2::load(&config, folder.path(), &Device::cpu(0))?;
    let mut caches = model.caches(tokens.len());
    for new in [0..6, 6..7, 7..8, 8..14, 14..15] {
        let cached = no_grad(|| model.next_scores(&tokens[new.clone()], &mut caches));
        let error = (cached - uncached_scores(&weights, &tokens[..new.end])).abs().amax(..);
        assert!(error.item::<f32>()? < 1e-4, "{new:?}");
    }
    Ok(())
}

#[test]
fn prints_only_the_greedy_continuation_with_either_naming() -> Outcome<()> {
    let expected = tokenizer().decode(&uncached_continuation(encode("-né"), 28), false)?;
    let prefix = |(name, tensor)| (format!("transformer.{name}"), tensor);
    let mut prefixed: State = weights().into_iter().map(prefix).collect();
    prefixed.insert("lm_head.weight".into(), prefixed["transformer.wte.weight"].clone());
    for weights in [weights(), prefixed] {
        let [out, log] = run(&folder_with(&weights, json!({})), "-né", "28", &[])?;
        assert_eq!(out, expected);
        assert!(log.contains("28 tokens in") && log.contains("a second"), "{log}");
    }
    assert_eq!(run(&folder(), "a", "0", &[])?[0], "");
    Ok(())
}

#[test]
fn an_empty_prompt_starts_a_text_and_the_end_token_stops_it() -> Outcome<()> {
    let tokens = uncached_continuation(vec![END], 20);
    let stop = tokens.iter().position(|&token| token != tokens[0]).unwrap();
    let folder = folder_with(&weights(), json!({ "eos_token_id": tokens[stop] }));
    let [out, log] = run(&folder, "", "20", &[])?;
    assert_eq!(out, tokenizer().decode(&tokens[..stop], false)?);
    assert!(log.contains("ended the text"), "{log}");
    Ok(())
}

#[test]
fn draws_follow_the_seed_and_the_temperature() -> Outcome<()> {
    let folder = folder();
    let text = |t, seed| run(&folder, "a", "20", &["--temperature", t, "--seed", seed]).unwrap();
    assert_eq!(text("1", "1")[0], text("1", "1")[0]);
    assert_ne!(text("1", "1")[0], text("1", "2")[0]);
    assert_eq!(text("1e-320", "1")[0], text("0", "2")[0]);

    // At temperature 2, odds of 9 to 1 become 3 to 1.
    let (scores, generator) = (Tensor::from([1f32, 9.0]).log(), Generator::new(0));
    let ones = (0..1000).map(|_| choose(&scores, 2.0, &generator)).sum::<Outcome<u32>>()?;
    assert!((700..800).contains(&ones), "{ones}");
    Ok(())
}

#[test]
fn each_character_is_written_as_soon_as_it_is_whole() -> Outcome<()> {
    let (tokenizer, text) = (tokenizer(), "aé日🎻 z");
    let tokens = encode(text);
    for given in 0..=tokens.len() {
        // Only what is flushed gets through.
        let mut out = io::BufWriter::new(Vec::new());
        let mut stream = Stream::new(&tokenizer, &mut out);
        tokens[..given].iter().try_for_each(|&token| stream.push(token))?;
        assert_eq!(out.get_ref(), &text.as_bytes()[..text.floor_char_boundary(given)]);
    }
    let mut out = Vec::new();
    let mut stream = Stream::new(&tokenizer, &mut out);
    tokens[..5].iter().try_for_each(|&token| stream.push(token))?;
    stream.finish()?;
    assert_eq!(String::from_utf8(out)?, "aé\u{fffd}");
    Ok(())
}

#[test]
fn a_closed_pipe_is_told_from_a_full_disk() -> Outcome<()> {
    let folder = folder();
    let options = options(folder.path(), &["--prompt", "a", "--tokens", "20"])?;
    let (_, mut closed) = io::pipe()?;
    assert!(is_closed_pipe(&*generate(&options, &mut closed, &mut io::sink()).unwrap_err()));
    let mut full: &mut [u8] = &mut [];
    assert!(!is_closed_pipe(&*generate(&options, &mut full, &mut io::sink()).unwrap_err()));
    Ok(())
}

#[test]
fn bad_requests_name_the_cause() {
    let folder = folder();
    assert_fails(run(&folder, "abcd", "29", &[]), "--tokens can be at most 28");
    assert_fails(run(&folder, "a", &usize::MAX.to_string(), &[]), "at most 31");
    assert_fails(run(&folder, &"a".repeat(40), "1", &[]), "takes 40 of the model's 32 tokens");
    for bad in ["-1", "nan", "inf", "warm"] {
        assert_fails(run(&folder, "a", "1", &["--temperature", bad]), "a finite number");
    }
    assert_fails(run(&folder, "a", "1", &["--devices", "cpu:0,cpu:1"]), "name one device");
    assert_fails(run(&folder, "a", "1", &["--devices", "tpu"]), "unknown device");
}

#[test]
fn bad_models_name_the_cause() {
    for (changes, cause) in [
        (json!({ "model_type": "llama" }), "`model_type` is \"llama\""),
        (json!({ "activation_function": "relu" }), "`activation_function` is \"relu\""),
        (json!({ "n_layer": 1_000_000_000 }), "2 blocks"),
        (json!({ "n_embd": 8 }), "do not fit config.json"),
        (json!({ "n_embd": "16" }), "config.json: n_embd: invalid type: string"),
        (json!({ "eos_token_id": [1, 2] }), "config.json: eos_token_id: invalid type"),
        (json!({ "n_head": 0 }), "0 heads"),
        (json!({ "bos_token_id": null }), "needs a prompt"),
    ] {
        assert_fails(run(&folder_with(&weights(), changes), "", "1", &[]), cause);
    }
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let (folder, cause) = (folder(), file.trim_start_matches("model."));
        fs::write(folder.path().join(file), "{").unwrap();
        assert_fails(run(&folder, "a", "1", &[]), cause);
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_fails(run(&folder, "a", "1", &[]), cause);
    }
    let mut damaged = weights();
    damaged.get_mut("wte.weight").unwrap().set_at((9, 0), f64::NAN);
    assert_fails(run(&folder_with(&damaged, json!({})), "a", "1", &[]), "not finite");
}

#[test]
fn json_may_come_from_windows_and_a_wrong_key_is_named() -> Outcome<()> {
    let folder = folder();
    let [wanted, _] = run(&folder, "a", "5", &[])?;
    for path in ["config.json", "tokenizer.json"].map(|file| folder.path().join(file)) {
        fs::write(&path, format!("\u{feff}{}\r\n", fs::read_to_string(&path)?))?;
    }
    assert_eq!(run(&folder, "a", "5", &[])?[0], wanted);
    fs::write(folder.path().join("tokenizer.json"), r#"{"added_tokens": [{"id": "0"}]}"#)?;
    assert_fails(run(&folder, "a", "5", &[]), "tokenizer.json: added_tokens[0].id: invalid type");
    Ok(())
}
