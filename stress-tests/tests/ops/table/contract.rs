//! Products that sum over axes. One naive Einstein sum is the reference of them all.

use cantus::{Tensor, stablehlo};

use crate::harness::*;

/// Axis `i` of an operand is labelled `labels[i]`, and a label's length is `lengths[label]`.
fn einstein(operands: &[(Grid, Vec<usize>)], output: &[usize], lengths: &[usize]) -> Grid {
    let is_used = |label: &usize| operands.iter().any(|(_, labels)| labels.contains(label));
    let summed: Vec<usize> =
        (0..lengths.len()).filter(is_used).filter(|label| !output.contains(label)).collect();
    let (inner, mut at, mut index, mut terms) =
        (shape_of(&summed, lengths), vec![0; lengths.len()], Vec::new(), Vec::new());
    Grid::new(&shape_of(output, lengths), |i| {
        output.iter().zip(i).for_each(|(&label, &i)| at[label] = i);
        each(&inner, &mut |j| {
            summed.iter().zip(j).for_each(|(&label, &j)| at[label] = j);
            let factor = |(grid, labels): &(Grid, Vec<usize>)| {
                index.clear();
                index.extend(labels.iter().map(|&label| at[label]));
                grid.at(&index)
            };
            terms.extend(operands.iter().map(factor).reduce(|a, b| a * b));
        });
        sum(terms.drain(..))
    })
}

fn shape_of(labels: &[usize], lengths: &[usize]) -> Vec<usize> {
    labels.iter().map(|&label| lengths[label]).collect()
}

fn operand(g: &mut Draw, labels: &[usize], lengths: &[usize]) -> (Grid, Vec<usize>) {
    (g.values(&shape_of(labels, lengths)), labels.to_vec())
}

/// Each of `labels` or not, in a small trial.
fn some(g: &mut Draw, labels: &[usize]) -> Vec<usize> {
    labels.iter().copied().filter(|_| g.is_large() || g.int(0..=2) > 0).collect()
}

fn shuffled(g: &mut Draw, labels: &[usize]) -> Vec<usize> {
    g.rng.permutation(labels.len()).iter().map(|&i| labels[i]).collect()
}

fn axes_of(labels: &[usize], wanted: &[usize]) -> Vec<usize> {
    wanted.iter().map(|label| labels.iter().position(|own| own == label).unwrap()).collect()
}

/// The batch and the contracting axes of each side, and their product.
fn general_product(g: &mut Draw, batch: &[usize]) -> ([Vec<usize>; 2], [Vec<usize>; 2], Grid) {
    let lengths = [2, 3, 23, 29, 3, 89]
        .map(|large| if g.size == Size::Smooth { g.int(1..=2) } else { g.len(large) });
    let (batch, summed) = (some(g, batch), some(g, &[1, 2]));
    let sides = [&[3, 4][..], &[5]].map(|free| {
        let free = some(g, free);
        shuffled(g, &[&batch[..], &summed, &free].concat())
    });
    let output: Vec<usize> = batch
        .iter()
        .copied()
        .chain(sides.concat().into_iter().filter(|&label| label > 2))
        .collect();
    let y =
        einstein(&sides.each_ref().map(|labels| operand(g, labels, &lengths)), &output, &lengths);
    let [batch, summed] =
        [batch, summed].map(|wanted| sides.each_ref().map(|labels| axes_of(labels, &wanted)));
    (batch, summed, y)
}

fn einsum(g: &mut Draw, count: usize) -> Case {
    let lengths: Vec<usize> = (0..5)
        .map(|_| {
            if g.size == Size::Smooth {
                g.int(1..=2)
            } else {
                g.len(if count > 2 { 7 } else { 14 })
            }
        })
        .collect();
    let term = |g: &mut Draw| {
        (0..g.int(if g.is_large() { 3 } else { 0 }..=3)).map(|_| g.int(0..=4)).collect::<Vec<_>>()
    };
    let terms: Vec<Vec<usize>> = (0..count).map(|_| term(g)).collect();
    let uses = |label: usize| terms.concat().iter().filter(|&&own| own == label).count();
    let text = |labels: &Vec<usize>| {
        labels.iter().map(|&label| ['B', 'Z', 'a', 'i', 'z'][label]).collect::<String>()
    };
    let mut equation = terms.iter().map(text).collect::<Vec<_>>().join(",");
    let mut output: Vec<usize> = (0..5).filter(|&label| uses(label) == 1).collect();
    if g.int(0..=3) > 0 {
        let kept: Vec<usize> = (0..5).filter(|&label| uses(label) > 0 && g.coin()).collect();
        output = shuffled(g, &kept);
        equation += &format!(" -> {}", text(&output));
    }
    // Small factors keep a long product within the range of `f16`.
    let factor =
        |labels: &Vec<usize>| (g.within(&shape_of(labels, &lengths), -1.25, 1.25), labels.clone());
    let operands: Vec<_> = terms.iter().map(factor).collect();
    case(move |t| Tensor::einsum(&equation, t), einstein(&operands, &output, &lengths))
}

pub fn fill(table: &mut Table) {
    table.op("matmul", NUMBER, |g| {
        let lengths = [1, 2, 67, 71, 65].map(|large| g.len(large));
        let [mut left, mut right] =
            [[0, 1, 2, 3], [0, 1, 3, 4]].map(|labels| labels[g.int(0..=2)..].to_vec());
        if g.is_large() {
            left = vec![1, 2, 3];
        } else if g.int(0..=3) == 0 {
            left = vec![3];
        }
        if !g.is_large() && g.int(0..=3) == 0 {
            right = vec![3];
        }
        let output: Vec<usize> = [0, 1, 2, 4]
            .into_iter()
            .filter(|label| left.contains(label) || right.contains(label))
            .collect();
        let broadcasts = left.contains(&1) && right.contains(&1) && g.coin();
        let right_lengths = replaced(&lengths, 1, if broadcasts { 1 } else { lengths[1] });
        let operands = [operand(g, &left, &lengths), operand(g, &right, &right_lengths)];
        case(|t| t[0].matmul(&t[1]), einstein(&operands, &output, &lengths))
    });
    table.op("linear", NUMBER | STEPWISE, |g| {
        let (lengths, leading) = ([3, 29, 89, 71].map(|large| g.len(large)), some(g, &[0, 1]));
        let operands =
            [operand(g, &[&leading[..], &[2]].concat(), &lengths), operand(g, &[3, 2], &lengths)];
        let mut y = einstein(&operands, &[&leading[..], &[3]].concat(), &lengths);
        if g.int(0..=3) > 0 {
            y = y.zip(&g.values(&lengths[3..]), |y, bias| y + bias);
        }
        case(|t| t[0].linear(&t[1], t.get(2)), y)
    });
    table.op("outer", NUMBER, |g| {
        let lengths = [g.len(263), g.len(263)];
        let operands = [operand(g, &[0], &lengths), operand(g, &[1], &lengths)];
        case(|t| t[0].outer(&t[1]), einstein(&operands, &[0, 1], &lengths))
    });
    table.op("tensordot", NUMBER, |g| {
        let (_, [left, right], y) = general_product(g, &[]);
        case(move |t| t[0].tensordot(&t[1], &left, &right), y)
    });
    table.op("stablehlo::dot_general", NUMBER, |g| {
        let (batch, summed, y) = general_product(g, &[0]);
        case(
            move |t| {
                stablehlo::dot_general(
                    &t[0],
                    &t[1],
                    (&summed[0], &summed[1]),
                    (&batch[0], &batch[1]),
                )
            },
            y,
        )
    });
    for (name, counts) in
        [("einsum", 1..=1), ("einsum pair", 2..=2), ("einsum few", 3..=5), ("einsum many", 6..=10)]
    {
        table.op(name, NUMBER, move |g| {
            let count = g.int(counts.clone());
            einsum(g, count)
        });
    }
    table.op("einsum ellipsis", NUMBER, |g| {
        let lengths = [2, 3, 47, 43, 45].map(|large| g.len(large));
        let operands = [
            operand(g, &[2, 0, 1, 3], &lengths),
            operand(g, &[0, 1, 3, 4], &replaced(&lengths, 0, 1)),
        ];
        let (equation, output) =
            g.pick(&[("i...j,...jk", [0, 1, 2, 4]), ("i...j,...jk->k...i", [4, 0, 1, 2])]);
        case(move |t| Tensor::einsum(equation, t), einstein(&operands, &output, &lengths))
    });
}
