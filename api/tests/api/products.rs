//! Products that pairs of threads divide as they go. The kernels' own tests have an odd number of threads.

use cantus::prelude::*;
use cantus_cpu::Instructions;

use crate::trace::alone;

/// Divided by rows, by columns, by columns in several passes, and in halves.
const SIZES: [[usize; 3]; 7] = [
    [301, 70, 150],
    [1000, 300, 40],
    [67, 200, 520],
    [50, 1100, 250],
    [130, 90, 190],
    [300, 1200, 130],
    [9, 300, 900],
];

/// A layer whose bias and activation are applied to each part of the product as it is finished.
fn layer([x, w, bias]: &[Tensor; 3], turn: [bool; 2]) -> Tensor {
    let [x, w] = [(x, turn[0]), (w, turn[1])]
        .map(|(m, turn)| if turn { m.t().contiguous().t() } else { m.clone() });
    (x.matmul(&w) + bias).relu()
}

fn check(threads: usize) -> Result<()> {
    cantus::set_threads(threads)?;
    let devices = [0, 1, 2].map(Device::cpu);
    for instructions in [Instructions::Avx512, Instructions::Avx2, Instructions::Portable] {
        cantus_cpu::limit_instructions(instructions);
        for [m, k, n] in SIZES {
            let shapes = [[m, k], [k, n], [1, n]];
            let whole = shapes.map(|shape| Tensor::randint(shape, -3..4, &devices[0]));
            let exact = layer(&whole, [false; 2]).cast(DType::F32).to_vec::<f32>()?;
            let whole = whole.map(|x| x.cast(DType::F32));
            let rounded = shapes.map(|shape| Tensor::randn(shape, &devices[0]));
            for turn in [[false, false], [false, true], [true, false]] {
                let case = format!("{m} by {k} by {n}, {turn:?}, {instructions:?}");
                assert!(layer(&whole, turn).to_vec::<f32>()? == exact, "{case}");
                // Devices that compute at once take each other's helpers away.
                let helped = layer(&rounded, turn).to_vec::<f32>()?;
                let crowded = devices
                    .each_ref()
                    .map(|device| layer(&rounded.each_ref().map(|x| x.to(device)), turn));
                for y in crowded {
                    assert!(y.to_vec::<f32>()? == helped, "{case}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn one_pair_meets_anywhere_with_the_same_bits() {
    alone(|| check(2).unwrap());
}

#[test]
fn two_pairs_do_too() {
    alone(|| check(4).unwrap());
}
