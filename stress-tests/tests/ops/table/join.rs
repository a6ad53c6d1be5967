//! Joining, repeating and padding.

use cantus::prelude::*;

use crate::harness::*;

fn joined(parts: &[Grid], axis: usize) -> Grid {
    let sources: Vec<(&Grid, usize)> =
        parts.iter().flat_map(|part| (0..part.shape[axis]).map(move |i| (part, i))).collect();
    Grid::new(&replaced(&parts[0].shape, axis, sources.len()), |i| {
        let (part, position) = sources[i[axis]];
        part.at(&replaced(i, axis, position))
    })
}

fn padded(x: &Grid, axis: usize, [before, after]: [i64; 2], padding: Padding) -> Grid {
    let len = x.shape[axis] as i64;
    Grid::new(&replaced(&x.shape, axis, (before + len + after) as usize), |i| {
        let position = i[axis] as i64 - before;
        let source = match padding {
            _ if (0..len).contains(&position) => position,
            Padding::Constant(fill) => return num(fill),
            Padding::Reflect if position < 0 => -position,
            Padding::Reflect => 2 * (len - 1) - position,
            Padding::Replicate => position.clamp(0, len - 1),
            _ => position.rem_euclid(len),
        };
        x.at(&replaced(i, axis, source as usize))
    })
}

fn pad(g: &mut Draw, padding: Padding) -> Case {
    let shape =
        if matches!(padding, Padding::Constant(_)) { g.shape(1) } else { g.filled_shape(1) };
    let (mut y, mut amounts) = (g.values(&shape), Vec::new());
    for axis in (0..shape.len()).rev().take(g.int(1..=2)) {
        let len = shape[axis] as i64;
        let most = match padding {
            Padding::Reflect => len - 1,
            Padding::Circular => len,
            _ => 2,
        };
        let before = g.signed(2).clamp(-len, most);
        let after = g.signed(2).clamp(-len - before.min(0), most);
        if padding == Padding::Circular {
            // Only what is left after the cuts wraps around.
            y = padded(&y, axis, [before.min(0), after.min(0)], padding);
            let [before, after] = [before, after].map(|amount| amount.min(y.shape[axis] as i64));
            y = padded(&y, axis, [before.max(0), after.max(0)], padding);
            amounts.extend([before, after]);
        } else {
            y = padded(&y, axis, [before, after], padding);
            amounts.extend([before, after]);
        }
    }
    let is_default = padding == Padding::Constant(0.0);
    case(move |t| if is_default { t[0].pad(&amounts) } else { t[0].pad_with(&amounts, padding) }, y)
}

pub fn fill(table: &mut Table) {
    table.op("cat", ANY, |g| {
        let shape = g.shape(1);
        let (axis, spelled) = g.axis(shape.len());
        let lengths: Vec<usize> =
            (0..g.int(1..=3)).map(|_| g.int(shape[axis].min(1)..=shape[axis] + 1)).collect();
        let parts: Vec<Grid> =
            lengths.iter().map(|&len| g.values(&replaced(&shape, axis, len))).collect();
        case(move |t| Tensor::cat(t, spelled), joined(&parts, axis))
    });
    table.op("stack", ANY, |g| {
        let shape = g.shape(0);
        let (axis, spelled) = g.axis(shape.len() + 1);
        let raised = [&shape[..axis], &[1], &shape[axis..]].concat();
        let parts: Vec<Grid> =
            (0..g.int(1..=3)).map(|_| g.values(&shape).reshaped(&raised)).collect();
        case(move |t| Tensor::stack(t, spelled), joined(&parts, axis))
    });
    table.op("roll", ANY, |g| {
        let (mut y, mut shifts, mut axes) = (g.tensor(1), Vec::new(), Vec::new());
        for _ in 0..g.int(1..=3) {
            let ((axis, spelled), shift) = (g.axis(y.rank()), g.signed(9));
            y = y.picked(axis, y.shape[axis], |i| {
                (i as i64 - shift).rem_euclid(y.shape[axis] as i64) as usize
            });
            shifts.push(shift);
            axes.push(spelled);
        }
        case(move |t| t[0].roll(&shifts, &axes), y)
    });
    table.op("tile", ANY, |g| {
        let x = g.tensor(0);
        let counts: Vec<usize> = (0..g.int(0..=2)).map(|_| g.len(2).min(2)).collect();
        let mut y =
            x.reshaped(&[vec![1; counts.len().saturating_sub(x.rank())], x.shape.clone()].concat());
        for (axis, count) in (0..y.rank()).rev().zip(counts.iter().rev()) {
            y = y.picked(axis, y.shape[axis] * count, |i| i % y.shape[axis]);
        }
        case(move |t| t[0].tile(&counts), y)
    });
    table.op("repeat_interleave", ANY, |g| {
        let (x, count) = (g.tensor(1), g.len(2));
        let (axis, spelled) = g.axis(x.rank());
        case(
            move |t| t[0].repeat_interleave(count, spelled),
            x.picked(axis, x.shape[axis] * count, |i| i / count),
        )
    });
    table.op("pad", ANY, |g| pad(g, Padding::Constant(0.0)));
    table.op("pad_with constant", NUMBER, |g| pad(g, Padding::Constant(-3.0)));
    table.op("pad_with reflect", ANY, |g| pad(g, Padding::Reflect));
    table.op("pad_with replicate", ANY, |g| pad(g, Padding::Replicate));
    table.op("pad_with circular", ANY, |g| pad(g, Padding::Circular));
}
