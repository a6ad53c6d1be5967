//! Views, diagonals and triangles.

use cantus::Tensor;

use crate::harness::*;

fn parts(x: &Grid, axis: usize, lengths: &[usize]) -> Vec<Grid> {
    let part = |turn: usize| {
        let start: usize = lengths[..turn].iter().sum();
        x.picked(axis, lengths[turn], |i| start + i)
    };
    (0..lengths.len()).map(part).collect()
}

/// Spells one size as -1, if the others decide it.
fn with_open_size(g: &mut Draw, shape: &[usize]) -> Vec<i64> {
    let open = if shape.contains(&0) { shape.len() } else { g.int(0..=shape.len()) };
    shape
        .iter()
        .enumerate()
        .map(|(axis, &len)| if axis == open { -1 } else { len as i64 })
        .collect()
}

fn new_sizes(g: &mut Draw) -> Vec<usize> {
    (0..g.int(0..=if g.is_large() { 1 } else { 2 })).map(|_| g.len(2)).collect()
}

fn views(table: &mut Table) {
    table.op("reshape", ANY, |g| {
        let x = g.tensor(0);
        let mut shape: Vec<usize> =
            g.rng.permutation(x.rank()).iter().map(|&axis| x.shape[axis]).collect();
        shape.insert(g.int(0..=x.rank()), 1);
        if shape.len() > 2 && g.coin() {
            let first = shape.remove(0);
            shape[0] *= first;
        }
        let spelled = with_open_size(g, &shape);
        case(move |t| t[0].reshape(&spelled), x.reshaped(&shape))
    });
    table.op("flatten", ANY, |g| {
        let x = g.tensor(1);
        let mut ends = [g.axis(x.rank()), g.axis(x.rank())];
        ends.sort_unstable();
        let [(first, from), (last, to)] = ends;
        let joined = [x.shape[first..=last].iter().product()];
        case(
            move |t| t[0].flatten(from, to),
            x.reshaped(&[&x.shape[..first], &joined, &x.shape[last + 1..]].concat()),
        )
    });
    table.op("unflatten", ANY, |g| {
        let shape = g.shape(2);
        let (axis, spelled) = g.axis(shape.len() - 1);
        let x = g.values(
            &[&shape[..axis], &[shape[axis] * shape[axis + 1]], &shape[axis + 2..]].concat(),
        );
        let sizes = with_open_size(g, &shape[axis..axis + 2]);
        case(move |t| t[0].unflatten(spelled, &sizes), x.reshaped(&shape))
    });
    table.op("squeeze", ANY, |g| {
        let x = g.tensor(0);
        let (axes, spelled) = g.some_axes(x.rank());
        let without = |gone: &dyn Fn(usize) -> bool| {
            let kept = (0..x.rank()).filter(|&axis| x.shape[axis] != 1 || !gone(axis));
            x.reshaped(&kept.map(|axis| x.shape[axis]).collect::<Vec<_>>())
        };
        cases(
            move |t| vec![t[0].squeeze(&spelled), t[0].squeeze(..)],
            vec![without(&|axis| axes.contains(&axis)), without(&|_| true)],
        )
    });
    table.op("unsqueeze", ANY, |g| {
        let x = g.tensor(0);
        let (axis, spelled) = g.axis(x.rank() + 1);
        case(
            move |t| t[0].unsqueeze(spelled),
            x.reshaped(&[&x.shape[..axis], &[1], &x.shape[axis..]].concat()),
        )
    });
    table.op("permute", ANY, |g| {
        let x = g.tensor(0);
        let (order, spelled) = g.axes(x.rank(), x.rank());
        case(move |t| t[0].permute(&spelled), x.permuted(&order))
    });
    table.op("transpose t", ANY, |g| {
        let x = g.tensor(2);
        let [(a, first), (b, second)] = [g.axis(x.rank()), g.axis(x.rank())];
        let swapped =
            |a, b| x.permuted(&replaced(&replaced(&Vec::from_iter(0..x.rank()), a, b), b, a));
        cases(
            move |t| vec![t[0].transpose(first, second), t[0].t()],
            vec![swapped(a, b), swapped(x.rank() - 2, x.rank() - 1)],
        )
    });
    table.op("movedim", ANY, |g| {
        let x = g.tensor(1);
        let [(old, from), (new, to)] = [g.axis(x.rank()), g.axis(x.rank())];
        let others: Vec<usize> = (0..x.rank()).filter(|&axis| axis != old).collect();
        case(
            move |t| t[0].movedim(from, to),
            x.permuted(&[&others[..new], &[old], &others[new..]].concat()),
        )
    });
    table.op("broadcast_to", ANY, |g| {
        let shape = g.shape(0);
        let part = g.part_of(&shape);
        let x = g.values(&part);
        let y = Grid::new(&shape, |i| x.at(i));
        case(move |t| t[0].broadcast_to(&shape), y)
    });
    table.op("broadcast_leading", ANY, |g| {
        let (x, sizes) = (g.tensor(0), new_sizes(g));
        let y = Grid::new(&[&sizes[..], &x.shape].concat(), |i| x.at(i));
        case(move |t| t[0].broadcast_leading(&sizes), y)
    });
    table.op("broadcast_trailing", ANY, |g| {
        let (x, sizes) = (g.tensor(0), new_sizes(g));
        let y = Grid::new(&[&x.shape[..], &sizes].concat(), |i| x.at(&i[..x.rank()]));
        case(move |t| t[0].broadcast_trailing(&sizes), y)
    });
    table.op("flip", ANY, |g| {
        let x = g.tensor(0);
        let (axes, spelled) = g.some_axes(x.rank());
        let y = axes
            .iter()
            .fold(x, |x, &axis| x.picked(axis, x.shape[axis], |i| x.shape[axis] - 1 - i));
        case(move |t| t[0].flip(&spelled), y)
    });
}

fn cuts(table: &mut Table) {
    table.op("narrow", ANY, |g| {
        let x = g.tensor(1);
        let (axis, spelled) = g.axis(x.rank());
        let len = g.int(0..=x.shape[axis]);
        let start = g.int(0..=x.shape[axis] - len);
        case(move |t| t[0].narrow(spelled, start, len), x.picked(axis, len, |i| start + i))
    });
    table.op("select", ANY, |g| {
        let shape = g.filled_shape(1);
        let (x, (axis, spelled)) = (g.values(&shape), g.axis(shape.len()));
        let (position, named) = g.axis(shape[axis]);
        case(
            move |t| t[0].select(spelled, named),
            x.picked(axis, 1, |_| position).without_axis(axis),
        )
    });
    table.op("split split_vec", ANY, |g| {
        let (x, fixed) = (g.tensor(1), g.coin());
        let (axis, spelled) = g.axis(x.rank());
        let first = g.int(0..=x.shape[axis]);
        let second = g.int(0..=x.shape[axis] - first);
        let lengths = [first, second, x.shape[axis] - first - second];
        let call = move |t: &[Tensor]| {
            if fixed {
                t[0].split(lengths, spelled).to_vec()
            } else {
                t[0].split_vec(lengths, spelled).unwrap()
            }
        };
        cases(call, parts(&x, axis, &lengths))
    });
    table.op("chunk chunk_vec", ANY, |g| {
        let (x, count) = (g.tensor(1), g.int(1..=4));
        let (axis, spelled) = g.axis(x.rank());
        let lengths: Vec<usize> = match x.shape[axis] {
            0 => vec![0; count],
            len => vec![(); len].chunks(len.div_ceil(count)).map(<[()]>::len).collect(),
        };
        let fixed = count == 2 && lengths.len() == 2;
        let call = move |t: &[Tensor]| {
            if fixed {
                t[0].chunk::<2>(spelled).to_vec()
            } else {
                t[0].chunk_vec(count, spelled).unwrap()
            }
        };
        cases(call, parts(&x, axis, &lengths))
    });
    table.op("unbind", ANY, |g| {
        let (mut shape, len) = (g.shape(0), g.int(1..=3));
        let (axis, spelled) = g.axis(shape.len() + 1);
        shape.insert(axis, len);
        let rows = parts(&g.values(&shape), axis, &vec![1; len])
            .iter()
            .map(|part| part.without_axis(axis))
            .collect();
        cases(move |t| t[0].unbind(spelled).unwrap(), rows)
    });
}

pub fn fill(table: &mut Table) {
    views(table);
    cuts(table);

    let mut triangle = |name, method: fn(&Tensor, i64) -> Tensor, side: i64| {
        table.op(name, ANY, move |g| {
            let (shape, diagonal) = (g.shape(2), g.signed(3));
            let (x, rank) = (g.spiked(&shape), shape.len());
            let kept =
                |i: &[usize]| side * (i[rank - 1] as i64 - i[rank - 2] as i64 - diagonal) >= 0;
            case(
                move |t| method(&t[0], diagonal),
                Grid::new(&shape, |i| if kept(i) { x.at(i) } else { num(0.0) }),
            )
        });
    };
    triangle("tril", Tensor::tril, -1);
    triangle("triu", Tensor::triu, 1);

    table.op("diagonal", ANY, |g| {
        let (x, diagonal) = (g.tensor(2), g.signed(2));
        let (pair, spelled) = g.axes(2, x.rank());
        let others: Vec<usize> = (0..x.rank()).filter(|axis| !pair.contains(axis)).collect();
        let (x, last) = (x.permuted(&[&others[..], &pair].concat()), others.len());
        let place = |i: usize| [i + (-diagonal).max(0) as usize, i + diagonal.max(0) as usize];
        let len = (0..)
            .take_while(|&i| place(i)[0] < x.shape[last] && place(i)[1] < x.shape[last + 1])
            .count();
        let y = Grid::new(&[&x.shape[..last], &[len]].concat(), |i| {
            x.at(&[&i[..last], &place(i[last])].concat())
        });
        case(move |t| t[0].diagonal(diagonal, spelled[0], spelled[1]), y)
    });
    table.op("diag_embed", ANY, |g| {
        let (mut shape, diagonal) = (new_sizes(g), g.signed(2));
        shape.push(g.len(263));
        let (x, rank) = (g.values(&shape), shape.len() + 1);
        let (pair, spelled) = g.axes(2, rank);
        let (side, mut batch) = (shape[rank - 2] + diagonal.unsigned_abs() as usize, shape.iter());
        let full: Vec<usize> = (0..rank)
            .map(|axis| if pair.contains(&axis) { side } else { *batch.next().unwrap() })
            .collect();
        let y = Grid::new(&full, |i| {
            let (row, column) = (i[pair[0]], i[pair[1]]);
            let source = (0..rank)
                .filter(|axis| !pair.contains(axis))
                .map(|axis| i[axis])
                .chain([row.min(column)]);
            if column as i64 - row as i64 == diagonal {
                x.at(&source.collect::<Vec<_>>())
            } else {
                num(0.0)
            }
        });
        case(move |t| t[0].diag_embed(diagonal, spelled[0], spelled[1]), y)
    });
    table.op("trace", NUMBER, |g| {
        let shape = [g.len(263), g.len(263)];
        let x = g.values(&shape);
        let y = Grid::new(&[], |_| sum((0..shape[0].min(shape[1])).map(|i| x.at(&[i, i]))));
        case(|t| t[0].trace(), y.of(g.accumulator()))
    });
}
