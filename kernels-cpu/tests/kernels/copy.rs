//! Packing any view.

use cantus_runtime::{Array, DType, Op, View};

use crate::sample::*;

#[test]
fn packs_any_view() {
    let rng = &mut Rng(1);
    for dtype in dtypes(|_| true) {
        let mut shapes: Vec<_> = (0..40).map(|_| rng.shape(0)).collect();
        shapes.extend([vec![0, 3], vec![300, 270], vec![9, 70, 130], vec![30_000, 3]]);
        for shape in shapes {
            let x = Sample::any(rng, &shape, dtype);
            assert_identical(&submit(Op::Copy, &[&x.array]), &x.values, x.array.layout());
        }
    }
}

#[test]
fn transposes_keep_every_bit_of_nans() {
    for (rows, cols) in [(8, 8), (9, 23), (7, 100), (100, 7), (515, 301)] {
        let bits = |i: usize| 0x7F80_0001 + i as u32;
        let data = (0..rows * cols).map(|i| f32::from_bits(bits(i))).collect();
        let x = Array::from_vec(data, &[rows, cols], device()).unwrap();
        let found = read::<f32>(&x.view(&View::Permute(vec![1, 0].into())).unwrap());
        for (i, value) in found.into_iter().enumerate() {
            assert_eq!(value.to_bits(), bits(i % rows * cols + i / rows));
        }
    }
}

#[test]
fn packs_the_highest_rank() {
    let rng = &mut Rng(2);
    let shape: Vec<usize> = (0..64).map(|axis| if axis % 9 == 0 { 2 } else { 1 }).collect();
    let x = Sample::dense(rng, &shape, DType::I32, |rng| rng.any(DType::I32));
    let reversed = x.array.clone().view(&View::Permute((0..64).rev().collect())).unwrap();
    let expected: Vec<_> = (0..=255u8).map(|i| x.values[usize::from(i.reverse_bits())]).collect();
    assert_identical(&reversed, &expected, "rank 64");
}

#[test]
fn moves_between_devices() {
    let x = Sample::any(&mut Rng(3), &[300, 301], DType::C64);
    assert_identical(&x.array.clone().to(new_device()).unwrap(), &x.values, "transfer");
}
