//! Making tensors from Rust data and from rules.

use cantus_autograd::{Spec, Value};
use cantus_runtime::op::Fill;
use cantus_runtime::{Array, HostData, MAX_ELEMENTS, Shape, ensure};

use super::shape::infer;
use super::{composed, primitive};
use crate::args::{Creation, Int, Ints, Nested, size_of};
use crate::options::Spacing;
use crate::{DType, Device, Element, Result, Scalar, Tensor};

fn filled(number: Scalar, spec: &Spec) -> Result<Value> {
    ensure!(number.fits(spec.dtype), Argument, "{number} does not fit {}", spec.dtype);
    Value::fill(Fill::Constant(number), spec)
}

fn uploaded(data: HostData, shape: &[usize], creation: &Creation) -> Result<Value> {
    let dtype = creation.dtype_or(data.dtype());
    Value::from(Array::from_host(data, shape, creation.device.0)?).cast(dtype)
}

fn range(numbers: [Scalar; 3], creation: &Creation) -> Result<Tensor> {
    let [start, end, step] = numbers.map(Scalar::to::<f64>);
    let usable =
        numbers.iter().all(|number| number.fits(DType::F64) && number.to::<f64>().is_finite());
    ensure!(
        usable && step != 0.0,
        Argument,
        "a range needs finite real bounds and a step that is not zero"
    );
    ensure!((end - start) * step >= 0.0, Argument, "a step of {step} leads away from {end}");
    let (count, exact, default) = match numbers {
        [Scalar::Int(start), Scalar::Int(end), Scalar::Int(step)] => {
            let distance = if (end > start) == (step > 0) { end.abs_diff(start) } else { 0 };
            (distance.div_ceil(step.unsigned_abs()), DType::I64, DType::I64)
        }
        _ => (((end - start) / step).ceil() as u64, DType::F64, DType::F32),
    };
    ensure!(count <= MAX_ELEMENTS as u64, Shape, "the range has too many elements");
    let values = Tensor::positions(count, &creation.device).cast(exact) * numbers[2] + numbers[0];
    Ok(values.cast(creation.dtype_or(default)))
}

/// Evenly spaced `f64` values. With an endpoint, the last is exactly `end`.
fn linear(start: f64, end: f64, steps: i64, options: &Spacing, device: &Device) -> Result<Tensor> {
    let gaps = steps.saturating_sub(options.endpoint.into()).max(1);
    let positions = Tensor::positions(steps, device);
    Ok(positions
        .eq(gaps)
        .if_else(end, positions.cast(DType::F64) * ((end - start) / gaps as f64) + start))
}

fn logarithmic(
    start: f64,
    end: f64,
    steps: i64,
    options: &Spacing,
    device: &Device,
) -> Result<Tensor> {
    Ok(Tensor::new(options.base, device).pow(linear(start, end, steps, options, device)?))
}

fn geometric(
    start: f64,
    end: f64,
    steps: i64,
    options: &Spacing,
    device: &Device,
) -> Result<Tensor> {
    let same_sign = start != 0.0 && end != 0.0 && start.signum() == end.signum();
    ensure!(same_sign, Argument, "{start} and {end} must have one sign and not be zero");
    let shares = linear(0.0, 1.0, steps, options, device)?;
    let (low, high) = (start.abs().log10(), end.abs().log10());
    let values = Tensor::new(10f64, device).pow(&shares * (high - low) + low) * start.signum();
    Ok(shares.eq(0).if_else(start, shares.eq(1).if_else(end, values)))
}

macro_rules! spacings {
    ($($(#[$doc:meta])* $name:ident $with:ident $function:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(start: f64, end: f64, steps: impl Int, creation: impl Into<Creation>) -> Self {
            Self::$with(start, end, steps, Spacing::new(), creation)
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), with options.")]
        #[track_caller]
        pub fn $with(start: f64, end: f64, steps: impl Int, options: Spacing, creation: impl Into<Creation>) -> Self {
            let creation = creation.into();
            composed(stringify!($name), [], |[]| {
                let values = $function(start, end, steps.to_i64(), &options, &creation.device)?;
                Ok(values.cast(creation.dtype_or(DType::F32)))
            })
        }
    )*};
}

macro_rules! constants {
    ($($name:ident $like:ident $number:tt $doc:literal,)*) => {$(
        #[doc = $doc]
        #[doc = example!(Tensor::$name(2, &cpu) => [$number, $number])]
        #[track_caller]
        pub fn $name(shape: impl Ints, creation: impl Into<Creation>) -> Self {
            composed(stringify!($name), [], |[]| Ok(Self::full(shape, $number, creation)))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), with this tensor's shape, dtype and device.")]
        #[doc = example!([3.0, 4.0].$like() => [$number, $number])]
        #[track_caller]
        pub fn $like(&self) -> Self {
            composed(stringify!($like), [self], |[x]| Ok(x.full_like($number)))
        }
    )*};
}

/// # Creation
///
/// The last argument is `&device`, or `(&device, dtype)`; see [`Creation`]. The dtype is `f32` unless
/// the op says otherwise. `Tensor::from(data)` is short for `Tensor::new(data, &Device::cpu(0))`.
impl Tensor {
    /// A tensor of a number, or of nested arrays, slices or `Vec`s. The dtype is that of the numbers, so
    /// write `1f32` for `f32`: Rust's own defaults are `f64` and `i32`.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]], (&cpu, DType::F32)) => [[1.0, 2.0], [3.0, 4.0]])]
    #[track_caller]
    pub fn new<D: Nested>(data: D, creation: impl Into<Creation>) -> Self {
        primitive("new", [], |[]| {
            let mut shape = Shape::new();
            D::measure(Some(&data), &mut shape);
            uploaded(HostData::new(data.into_flat(&shape)?), &shape, &creation.into())
        })
    }

    /// A tensor of `data` in row-major order. One size may be -1. A CPU device keeps the `Vec` itself,
    /// without a copy.
    #[doc = example!(Tensor::from_vec(vec![1, 2, 3, 4], [2, -1], &cpu) => [[1, 2], [3, 4]])]
    #[track_caller]
    pub fn from_vec<T: Element>(
        data: Vec<T>,
        shape: impl Ints,
        creation: impl Into<Creation>,
    ) -> Self {
        Self::adopting(HostData::new(data), &shape.to_list(), &creation.into())
    }

    #[track_caller]
    fn adopting(data: HostData, shape: &[i64], creation: &Creation) -> Self {
        primitive("from_vec", [], |[]| {
            let shape = infer(shape, data.count())?;
            uploaded(data, &shape, creation)
        })
    }

    /// One number everywhere. By default a float gives `f32`, and an integer `i64`.
    #[doc = example!(Tensor::full(2, 7, &cpu) => [7, 7])]
    #[track_caller]
    pub fn full(
        shape: impl Ints,
        number: impl Into<Scalar>,
        creation: impl Into<Creation>,
    ) -> Self {
        Self::repeating(&shape.to_list(), number.into(), &creation.into())
    }

    #[track_caller]
    fn repeating(shape: &[i64], number: Scalar, creation: &Creation) -> Self {
        primitive("full", [], |[]| filled(number, &creation.spec(shape, number.default_dtype())?))
    }

    /// [`full`](Self::full), with this tensor's shape, dtype and device.
    #[doc = example!([1, 2].full_like(7) => [7, 7])]
    #[track_caller]
    pub fn full_like(&self, number: impl Into<Scalar>) -> Self {
        primitive("full_like", [self], |[x]| filled(number.into(), &x.value().spec()))
    }

    constants! {
        zeros zeros_like 0.0 "All zeros.",
        ones ones_like 1.0 "All ones.",
        empty empty_like 0.0 "A tensor to be assigned to. It holds zeros, so that no result depends on old memory.",
    }

    /// The numbers from `start` up to but without `end`, `step` apart. Integers give `i64` by default.
    #[doc = example!(Tensor::arange(1, 8, 3, &cpu) => [1, 4, 7])]
    #[track_caller]
    pub fn arange(
        start: impl Into<Scalar>,
        end: impl Into<Scalar>,
        step: impl Into<Scalar>,
        creation: impl Into<Creation>,
    ) -> Self {
        composed("arange", [], |[]| {
            range([start.into(), end.into(), step.into()], &creation.into())
        })
    }

    spacings! {
        /// `steps` evenly spaced numbers from `start` to `end`.
        #[doc = example!(Tensor::linspace(0.0, 1.0, 3, &cpu) => [0.0, 0.5, 1.0])]
        linspace linspace_with linear,
        /// Ten to the power of each number of [`linspace`](Self::linspace).
        #[doc = example!(Tensor::logspace(0.0, 2.0, 3, &cpu) => [1.0, 10.0, 100.0])]
        logspace logspace_with logarithmic,
        /// `steps` numbers from `start` to `end`, each the same multiple of the one before.
        #[doc = example!(Tensor::geomspace(1.0, 9.0, 3, &cpu) => [1.0, 3.0, 9.0])]
        geomspace geomspace_with geometric,
    }

    /// `0..len`, as `i64`.
    pub(crate) fn positions(len: impl Int, device: &Device) -> Self {
        Self(size_of(len.to_i64()).and_then(|len| Value::positions(&[len], 0, device.0)))
    }
}

impl<D: Nested> From<D> for Tensor {
    #[track_caller]
    fn from(data: D) -> Self {
        Self::new(data, &Device::cpu(0))
    }
}
