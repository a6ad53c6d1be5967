//! What the table of ops does not draw: `u8` pictures, points that are not finite, ties, and layouts.

use cantus::prelude::*;

use crate::fixtures::{assert_close, random, values};

#[test]
fn bytes_are_rounded_once_and_do_not_wrap() -> Result<()> {
    let edge = Tensor::from([[[0u8, 0, 255, 255]]]);
    let resized = |size: usize, mode| {
        edge.interpolate_with(size, Interpolate::new().mode(mode)).to_vec::<u8>()
    };
    assert_eq!(resized(8, InterpolateMode::Linear)?, [0, 0, 0, 64, 191, 255, 255, 255]);
    assert_eq!(resized(8, InterpolateMode::Cubic)?, [0, 0, 0, 58, 197, 255, 255, 255]);
    assert_eq!(resized(3, InterpolateMode::Area)?, [0, 128, 255]);
    assert_eq!(edge.upsample_bilinear2d([1, 1]).to_vec::<u8>()?, [128]);
    Ok(())
}

#[test]
fn points_that_are_not_finite_spoil_only_themselves() -> Result<()> {
    let x = Tensor::from([[[[1.0, 2.0]]]]).requires_grad();
    let points = [f64::NAN, f64::NEG_INFINITY, 1e300, 0.5].map(|across| [across, 0.0]);
    for mode in [GridMode::Nearest, GridMode::Linear, GridMode::Cubic] {
        for (padding, wanted, gradient) in [
            (GridPadding::Zeros, [0.0, 0.0, 2.0], [0.0, 1.0]),
            (GridPadding::Border, [1.0, 2.0, 2.0], [1.0, 2.0]),
        ] {
            let options = GridSample::new().mode(mode).padding(padding);
            let y = x.grid_sample_with(&Tensor::from([[points]]), options);
            assert!(values(&y)[0].is_nan(), "{mode:?}, {padding:?}");
            assert_eq!(values(&y)[1..], wanted, "{mode:?}, {padding:?}");
            assert_eq!(values(&y.sum_all().backward()?.wrt(&x)), gradient, "{mode:?}, {padding:?}");
        }
    }
    let (infinite, outside) = (x.detach() / 0.0, Tensor::from([[[[4.0, 0.0]]]]));
    assert_eq!(values(&infinite.grid_sample(&outside)), [0.0]);
    Ok(())
}

#[test]
fn the_first_maximum_of_a_volume_gets_the_gradient() -> Result<()> {
    let x = Tensor::from([[[[0.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 0.0]]]]).requires_grad();
    for y in [x.max_pool3d(2), x.adaptive_max_pool3d(1)] {
        let gradient = y.sum_all().backward()?.wrt(&x);
        assert_eq!(values(&gradient), [0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn volumes_pool_alike_whether_their_channels_lie_first_or_last() {
    let last = random(&[2, 5, 6, 7, 9], 1).movedim(-1, 1);
    let options = Pool::new().stride(2).padding(1).ceil_mode(true);
    for pool in [Tensor::max_pool3d_with, Tensor::avg_pool3d_with] {
        let both = [last.clone(), last.contiguous()].map(|x| {
            let x = x.requires_grad();
            let y = pool(&x, 3, options.clone());
            (values(&y), y.square().sum_all().backward().unwrap().wrt(&x))
        });
        assert_eq!(both[0].0, both[1].0);
        assert!(values(&(&both[0].1 - &both[1].1)).iter().all(|error| error.abs() < 1e-12));
    }
}

#[test]
fn adaptive_pooling_of_many_channels_is_that_of_each() -> Result<()> {
    // Whole numbers tie, and then the first maximum gets the gradient.
    let x = random(&[2, 20, 7, 9], 1).round().requires_grad();
    let seed = random(&[2, 20, 3, 4], 2);
    let window = |i: usize, old: usize, new: usize| i * old / new..((i + 1) * old).div_ceil(new);
    for is_max in [true, false] {
        let windows = (0..12).map(|at| x.at((.., .., window(at / 4, 7, 3), window(at % 4, 9, 4))));
        let pool = |own: Tensor| {
            if is_max { own.max_with_index([2, 3])[0].clone() } else { own.mean([2, 3]) }
        };
        let wanted = Tensor::stack(&Vec::from_iter(windows.map(pool)), -1).unflatten(-1, (3, 4));
        let found =
            if is_max { x.adaptive_max_pool2d([3, 4]) } else { x.adaptive_avg_pool2d([3, 4]) };
        assert_close(&found, &wanted);
        let [found, wanted] = [found, wanted].map(|y| (y * &seed).sum_all().backward());
        assert_close(&found?.wrt(&x), &wanted?.wrt(&x));
    }
    Ok(())
}
