//! Making tensors. Each entry draws one input, which tells the call its device and dtype.

use cantus::args::Creation;
use cantus::prelude::*;

use crate::harness::*;

fn made(
    g: &mut Draw,
    make: impl Fn(Creation) -> Tensor + Send + Sync + 'static,
    expected: Grid,
) -> Case {
    g.values(&[]);
    case(move |t| make((&t[0].device().unwrap(), t[0].dtype().unwrap()).into()), expected)
}

type Spaced = fn(f64, f64, usize, Creation) -> Tensor;
type SpacedWith = fn(f64, f64, usize, Spacing, Creation) -> Tensor;

pub fn fill(table: &mut Table) {
    let mut constant = |name,
                        make: fn(Vec<usize>, Creation) -> Tensor,
                        like: fn(&Tensor) -> Tensor,
                        value: f64| {
        table.op(name, NUMBER, move |g| {
            let x = g.tensor(0);
            let call = move |t: &[Tensor]| {
                let creation = (&t[0].device().unwrap(), t[0].dtype().unwrap()).into();
                vec![make(t[0].shape().unwrap().to_vec(), creation), like(&t[0])]
            };
            cases(call, vec![x.map(|_| num(value)); 2])
        });
    };
    constant("zeros zeros_like", Tensor::zeros, Tensor::zeros_like, 0.0);
    constant("ones ones_like", Tensor::ones, Tensor::ones_like, 1.0);
    constant("empty empty_like", Tensor::empty, Tensor::empty_like, 0.0);
    constant(
        "full full_like",
        |shape, creation| Tensor::full(shape, -7, creation),
        |x| x.full_like(-7),
        -7.0,
    );

    table.op("from_vec", NUMBER, |g| {
        let shape = g.shape(0);
        let data: Vec<i32> = (0..shape.iter().product()).map(|_| g.signed(100) as i32).collect();
        let y = Grid::of_data(&shape, data.iter().map(|&n| num(f64::from(n))).collect());
        made(g, move |creation| Tensor::from_vec(data.clone(), &shape, creation), y)
    });
    table.op("new", NUMBER, |g| {
        let shape = [g.filled_len(263), g.len(263)];
        let rows: Vec<Vec<i64>> =
            (0..shape[0]).map(|_| (0..shape[1]).map(|_| g.signed(100)).collect()).collect();
        let y = Grid::new(&shape, |i| num(rows[i[0]][i[1]] as f64));
        made(g, move |creation| Tensor::new(&rows, creation), y)
    });
    table.op("arange", REAL, |g| {
        let (len, start, step) = (g.len(70_001), g.signed(9), g.pick(&[1, 3, -2]));
        let end = start + len as i64 * step;
        let y = Grid::new(&[len], |i| num((start + i[0] as i64 * step) as f64));
        made(g, move |creation| Tensor::arange(start, end, step, creation), y)
    });
    table.op("arange fractional", FLOAT, |g| {
        let (len, start, step) =
            (g.filled_len(70_001), g.rng.between(-2.0, 2.0), g.pick(&[0.1, -0.37]));
        let end = start + (len as f64 - 0.5) * step;
        made(
            g,
            move |creation| Tensor::arange(start, end, step, creation),
            Grid::new(&[len], |i| num(step) * i[0] + start),
        )
    });

    // The reference gets the ends, the share of the way between them, and the base.
    let mut spacing = |name,
                       plain: Spaced,
                       with: SpacedWith,
                       reference: fn(f64, f64, Num, f64) -> Num| {
        table.op(name, FLOAT, move |g| {
            let (len, sign) = (g.len(70_001), g.pick(&[1.0, -1.0]));
            let [start, end] = [(); 2].map(|()| sign * g.rng.between(0.1, 3.0));
            let (endpoint, base) = (g.coin(), g.pick(&[10.0, 2.0]));
            let gaps = len.saturating_sub(endpoint.into()).max(1);
            let make = move |creation| match endpoint && base == 10.0 {
                true => plain(start, end, len, creation),
                false => {
                    with(start, end, len, Spacing::new().endpoint(endpoint).base(base), creation)
                }
            };
            made(g, make, Grid::new(&[len], |i| reference(start, end, num(i[0]) / gaps, base)))
        });
    };
    spacing("linspace linspace_with", Tensor::linspace, Tensor::linspace_with, |a, b, share, _| {
        (num(b) - a) * share + a
    });
    spacing(
        "logspace logspace_with",
        Tensor::logspace,
        Tensor::logspace_with,
        |a, b, share, base| ((num(b) - a) * share + a).through(|x| base.powf(x)),
    );
    spacing(
        "geomspace geomspace_with",
        Tensor::geomspace,
        Tensor::geomspace_with,
        |a, b, share, _| ((num(b) / a).ln() * share).exp() * a,
    );

    let mut band =
        |name, make: fn(usize, usize, i64, Creation) -> Tensor, holds: fn(&i64, &i64) -> bool| {
            table.op(name, ANY, move |g| {
                let (rows, columns, diagonal) = (g.len(263), g.len(263), g.signed(4));
                let y = Grid::new(&[rows, columns], |i| {
                    num(holds(&(i[1] as i64 - i[0] as i64), &diagonal))
                });
                made(g, move |creation| make(rows, columns, diagonal, creation), y)
            });
        };
    band("eye", Tensor::eye, i64::eq);
    band("tri", Tensor::tri, i64::le);
    table.op("identity", ANY, |g| {
        let len = g.len(263);
        made(
            g,
            move |creation| Tensor::identity(len, creation),
            Grid::new(&[len, len], |i| num(i[0] == i[1])),
        )
    });
}
