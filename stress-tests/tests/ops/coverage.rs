//! A public op cannot go without a test: the names in the library's source must all be accounted for.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{absurd, table};

/// They describe, read, differentiate or extend tensors, or build options.
const NOT_OPS: &str = "failed attempt shape dims dim rank numel dtype device read to_vec item wait is_ready \
    requires_grad is_tracked backward backward_with custom kernel";

fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_lowercase())
        && word.chars().all(|c| c == '_' || c.is_ascii_alphanumeric())
}

/// The methods of `impl Tensor` blocks. A row of a macro there starts with its method's name, which
/// its `_with` or `_like` form may follow.
fn methods(source: &str) -> Vec<String> {
    let (mut names, mut in_impl, mut in_macro) = (Vec::new(), false, false);
    for line in source.lines() {
        if !line.is_empty() && !line.starts_with(' ') {
            in_impl = line == "impl Tensor {";
        } else if in_impl && line.ends_with("! {") {
            in_macro = true;
        } else if line == "    }" {
            in_macro = false;
        } else if in_macro {
            let words = line.split_whitespace().take_while(|word| is_name(word)).enumerate();
            let is_method = |&(turn, word): &(usize, &str)| {
                turn == 0 || word.ends_with("_with") || word.ends_with("_like")
            };
            names.extend(words.filter(is_method).map(|(_, word)| word.to_owned()));
        } else if in_impl {
            names.extend(declared(line.trim_start()).map(str::to_owned));
        }
    }
    names
}

fn declared(line: &str) -> Option<&str> {
    line.strip_prefix("pub fn ")?.split(['(', '<']).next()
}

fn methods_under(folder: &Path) -> Vec<String> {
    let of = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => methods_under(&path),
        path => methods(&fs::read_to_string(path).unwrap()),
    };
    fs::read_dir(folder).unwrap().flat_map(of).collect()
}

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../api/src")
}

fn public_ops() -> Vec<String> {
    let root = source();
    let mut names = methods_under(&root.join("tensor"));
    let stablehlo = fs::read_to_string(root.join("stablehlo.rs")).unwrap();
    names.extend(stablehlo.lines().filter_map(declared).map(|name| format!("stablehlo::{name}")));
    for known in ["matmul", "erfc", "zeros_like", "conv2d_with", "einsum", "stablehlo::pad"] {
        assert!(names.iter().any(|name| name == known), "the scan no longer finds `{known}`");
    }
    names
}

#[test]
fn every_public_op_has_an_entry() {
    let mut names = public_ops();
    let entries = table::everything().0;
    let listed: Vec<&str> = entries
        .iter()
        .map(|entry| entry.names)
        .chain([NOT_OPS])
        .flat_map(str::split_whitespace)
        .collect();
    let is_random = |name: &str| {
        ["Tensor::", "."].iter().any(|way| {
            let call = format!("{way}{name}(");
            include_str!("random.rs").contains(&call)
                && include_str!("../../../api/src/tensor/random.rs")
                    .contains(&format!("pub fn {name}("))
        })
    };
    names.retain(|name| !listed.contains(&&name[..]) && !is_random(name));
    assert!(names.is_empty(), "none of the {} entries covers {names:?}", entries.len());
}

/// They take no value that could be absurd, or are traits, or types that another call gives or takes.
const WITHOUT_ARGUMENTS: &str = "failed attempt shape dims rank numel dtype device is_ready is_tracked custom \
    no_grad_async autocast_async Differentiable Outcome Tree Pullback Attend Pairing Summary Batches \
    Dataset Position Selection";

/// The names that a module's `pub use` lines give.
fn exported(module: &str) -> Vec<String> {
    let text = fs::read_to_string(source().join(module).join("mod.rs")).unwrap();
    let lists = text
        .split("\npub use ")
        .skip(1)
        .filter_map(|rest| rest.split(';').next()?.rsplit("::").next());
    let words = lists.flat_map(|list| list.split(|c: char| c != '_' && !c.is_alphanumeric()));
    words.filter(|word| !word.is_empty() && !word.ends_with("Options")).map(str::to_owned).collect()
}

#[test]
fn every_public_op_layer_and_transform_is_given_arbitrary_arguments() {
    let mut names = public_ops();
    names.extend(["nn", "optim", "data", "parallel", "transform"].into_iter().flat_map(exported));
    for known in ["Lstm", "AdamW", "Loader", "all_gather", "hessian"] {
        assert!(names.iter().any(|name| name == known), "the scan no longer finds `{known}`");
    }
    let is_called = |name: &str, text: &str| {
        text.match_indices(name).any(|(at, _)| {
            let (before, after) = (&text[..at], &text[at + name.len()..]);
            // `a.norm()` draws options, and `stablehlo::pad` is not the method.
            let is_other = before.ends_with(|c: char| c == '_' || c.is_alphanumeric())
                || before.ends_with("a.")
                || before.ends_with("stablehlo::");
            !is_other && after.starts_with(['(', ':'])
        })
    };
    let texts =
        Vec::from_iter(absurd::everything().iter().map(|call| call.0.replace(['\n', ' '], "")));
    names.retain(|name| {
        !WITHOUT_ARGUMENTS.split_whitespace().any(|exempt| exempt == name)
            && !texts.iter().any(|text| is_called(name, text))
    });
    assert!(names.is_empty(), "`absurd` has no call of {names:?}");
}
