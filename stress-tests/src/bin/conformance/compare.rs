//! Whether a result matches its answer.

use anyhow::{Context, Result, ensure};
use cantus::{Scalar, Tensor, c128};

use crate::case::Expected;

pub fn all(got: &[Tensor], want: &[Expected]) -> Result<()> {
    for (position, (got, want)) in got.iter().zip(want).enumerate() {
        one(got, want).with_context(|| format!("tensor {position}"))?;
    }
    ensure!(got.len() == want.len(), "got {} tensors, want {}", got.len(), want.len());
    Ok(())
}

fn one(got: &Tensor, Expected { tensor: want, rtol, atol }: &Expected) -> Result<()> {
    let got = got.read().wait()?;
    ensure!(got.dtype() == want.dtype, "got dtype {}, want {}", got.dtype(), want.dtype);
    ensure!(got.shape() == want.shape, "got shape {:?}, want {:?}", got.shape(), want.shape);
    for (position, wanted) in want.scalars()?.into_iter().enumerate() {
        let found = got.get(position).context("an element is missing")?;
        ensure!(
            matches(found, wanted, *rtol, *atol),
            "element {position} of {}{:?} is {found}, want {wanted} (rtol {rtol:e}, atol {atol:e})",
            want.dtype,
            want.shape
        );
    }
    Ok(())
}

fn matches(got: Scalar, want: Scalar, rtol: f64, atol: f64) -> bool {
    if !matches!(want, Scalar::Float(_) | Scalar::Complex(_)) {
        return got == want;
    }
    let (got, want) = (got.to::<c128>(), want.to::<c128>());
    match (want.is_nan(), want.is_finite()) {
        (true, _) => got.is_nan(),
        (_, true) => got.is_finite() && (got - want).norm() <= atol + rtol * want.norm(),
        _ => got == want,
    }
}

#[cfg(test)]
mod tests {
    use cantus::Element;

    use super::*;
    use crate::stored::Stored;

    fn expect<T: Element>(values: &[T], rtol: f64, atol: f64) -> [Expected; 1] {
        let (shape, bytes) = (vec![values.len()], bytemuck::cast_slice(values).to_vec());
        [Expected { tensor: Stored { dtype: T::DTYPE, shape, bytes }, rtol, atol }]
    }

    fn passes(got: impl Into<Tensor>, want: &[Expected]) -> bool {
        all(&[got.into()], want).is_ok()
    }

    #[test]
    fn the_bound_is_atol_plus_rtol_times_the_answer() {
        let want = expect(&[0.0, 100.0], 0.01, 0.5);
        assert!(passes([0.5, 98.5], &want));
        assert!(!passes([0.51, 100.0], &want));
        assert!(!passes([0.0, 101.51], &want));
    }

    #[test]
    fn nan_and_infinities_match_only_themselves() {
        let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MAX];
        for (i, got) in values.into_iter().enumerate() {
            for (j, want) in values.into_iter().enumerate() {
                assert_eq!(passes([got], &expect(&[want], 2.0, 1.0)), i == j, "{got} for {want}");
            }
        }
    }

    #[test]
    fn integers_are_exact_whatever_the_tolerance() {
        let want = expect(&[1i64 << 53], 1.0, 1.0);
        assert!(passes([1i64 << 53], &want));
        assert!(!passes([(1i64 << 53) + 1], &want));
    }

    #[test]
    fn imaginary_parts_count() {
        let want = expect(&[c128::new(1.0, 2.0)], 0.0, 0.1);
        assert!(passes([c128::new(1.0, 2.05)], &want));
        assert!(!passes([c128::new(1.0, -2.0)], &want));
    }

    #[test]
    fn dtype_shape_and_count_must_be_equal() {
        let (right, want) = (Tensor::from([1f32, 2.0]), expect(&[1f32, 2.0], 1.0, 1.0));
        assert!(passes(right.clone(), &want));
        assert!(!passes([1f64, 2.0], &want));
        assert!(!passes([[1f32, 2.0]], &want));
        assert!(!passes(right.reshape(3), &want));
        assert!(all(&[], &want).is_err());
        assert!(all(&[right.clone(), right], &want).is_err());
    }
}
