//! Reads an einsum equation into a label for every axis.

use cantus_runtime::{MAX_RANK, bail, ensure};

use crate::Result;

/// The axes under `...` come first, aligned at their end, and then `A` to `Z` and `a` to `z`. That is
/// also the order of an implicit output.
pub type Label = u8;

/// A bit for each label.
pub type LabelSet = u128;

const FIRST_LETTER: Label = MAX_RANK as Label;
pub const LABELS: usize = MAX_RANK + 52;

pub fn set_of(labels: &[Label]) -> LabelSet {
    labels.iter().fold(0, |set, label| set | 1 << label)
}

pub fn name_of(label: Label) -> String {
    match label.checked_sub(FIRST_LETTER) {
        Some(letter @ ..26) => format!("label `{}`", char::from(b'A' + letter)),
        Some(letter) => format!("label `{}`", char::from(b'a' + letter - 26)),
        None => "an axis under `...`".to_owned(),
    }
}

fn letters(text: &str) -> Result<Vec<Label>> {
    let label = |letter: char| match letter {
        'A'..='Z' => Ok(FIRST_LETTER + (letter as u8 - b'A')),
        'a'..='z' => Ok(FIRST_LETTER + 26 + (letter as u8 - b'a')),
        _ => bail!(
            Argument,
            "{letter:?} is not a label; an equation has letters, `...`, commas and `->`"
        ),
    };
    text.chars().map(label).collect()
}

/// The labels of one term, whose `...` stands for `hidden(number of letters)` axes.
fn labels(term: &str, hidden: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    let (before, after) = (letters(before)?, letters(after)?);
    let hidden = FIRST_LETTER - hidden(before.len() + after.len()) as Label..FIRST_LETTER;
    Ok(before.into_iter().chain(hidden).chain(after).collect())
}

pub struct Equation {
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    pub fn parse(text: &str, ranks: &[usize]) -> Result<Self> {
        let text: String = text.split_whitespace().collect();
        let (left, right) =
            text.split_once("->").map_or((&text[..], None), |(left, right)| (left, Some(right)));
        let (terms, operands) = (left.split(',').count(), ranks.len());
        ensure!(
            terms == operands,
            Argument,
            "the equation has {terms} terms for {operands} operands"
        );
        let mut inputs = Vec::new();
        for (term, &rank) in left.split(',').zip(ranks) {
            let labels = labels(term, |letters| rank.saturating_sub(letters))?;
            ensure!(
                labels.len() == rank,
                Shape,
                "the term {term:?} does not fit an operand of {rank} axes"
            );
            inputs.push(labels);
        }
        let mut uses = [0usize; LABELS];
        inputs.iter().flatten().for_each(|&label| uses[usize::from(label)] += 1);
        let uses = |label: Label| uses[usize::from(label)];
        let hidden = (0..FIRST_LETTER).filter(|&label| uses(label) > 0);
        let output = match right {
            Some(term) => labels(term, |_| hidden.count())?,
            None => hidden
                .chain((FIRST_LETTER..LABELS as Label).filter(|&label| uses(label) == 1))
                .collect(),
        };
        for (position, &label) in output.iter().enumerate() {
            ensure!(uses(label) > 0, Argument, "{} of the output is in no operand", name_of(label));
            ensure!(
                !output[..position].contains(&label),
                Argument,
                "{} is in the output twice",
                name_of(label)
            );
        }
        Ok(Self { inputs, output })
    }
}
