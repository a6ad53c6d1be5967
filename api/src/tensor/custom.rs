//! Ops from outside the crate: a derivative of your own, a kernel of your own, or both.

use std::marker::PhantomData;
use std::sync::Arc;

use cantus_autograd::{Custom, Flow, Outputs, Primitive, Value, apply};
use cantus_runtime::op::{Code, Kernel};
use cantus_runtime::{Op, bail, ensure};

use super::{all_tensors, outputs_of, serve, values_of};
use crate::args::{Ints, sizes_of};
use crate::{DType, Elements, ElementsMut, Result, Tensor};

/// What a [`CustomOp`] gives: a `Tensor`, or an array of them. It is sealed.
pub trait CustomOutput: sealed::Tensors {}

mod sealed {
    use crate::Tensor;

    pub trait Tensors: 'static {
        fn from_fn(tensor: impl FnMut(usize) -> Tensor) -> Self;
        fn as_slice(&self) -> &[Tensor];
    }

    impl Tensors for Tensor {
        fn from_fn(mut tensor: impl FnMut(usize) -> Tensor) -> Self {
            tensor(0)
        }

        fn as_slice(&self) -> &[Tensor] {
            std::slice::from_ref(self)
        }
    }

    impl<const N: usize> Tensors for [Tensor; N] {
        fn from_fn(tensor: impl FnMut(usize) -> Tensor) -> Self {
            std::array::from_fn(tensor)
        }

        fn as_slice(&self) -> &[Tensor] {
            self
        }
    }
}

impl CustomOutput for Tensor {}
impl<const N: usize> CustomOutput for [Tensor; N] {}

/// An op with its own derivative rules. Run it with [`Tensor::custom`]. One with several outputs
/// implements `CustomOp<[Tensor; N]>`.
///
/// The methods are ordinary code on the caller's thread. Rules that are written in differentiable ops
/// (custom ones too) give higher derivatives, and `vmap` needs no rule at all.
///
/// `backward` and `jvp` may read tensors, or run a backward pass of their own. It is an error to
/// capture a tensor that needs a gradient, instead of taking it as an input.
///
/// ```
/// # use cantus::{CustomOp, prelude::*};
/// /// Rounds, but lets the gradient through.
/// struct StraightThrough;
///
/// impl CustomOp for StraightThrough {
///     fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
///         Ok(inputs[0].round())
///     }
///
///     fn backward(&self, _: &[Tensor], _: &Tensor, gradient: &Tensor) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Some(gradient.clone())])
///     }
/// }
///
/// let slope = grad(|x| Tensor::custom(StraightThrough, &[x]) * 3.0);
/// assert_eq!(slope(&Tensor::from(0.4)).item::<f64>()?, 3.0);
/// # Ok::<(), cantus::Error>(())
/// ```
pub trait CustomOp<O: CustomOutput = Tensor>: Send + Sync + 'static {
    /// Its name in errors and graphs. The default is the type's name.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// The output. No derivative follows what happens here, so every tensor that needs one must be
    /// among the inputs.
    fn forward(&self, inputs: &[Tensor]) -> Result<O>;

    /// The gradient of each input, given that of the output. `None` is zero. Of several outputs, one
    /// that the loss does not use has a gradient of zeros.
    ///
    /// Each has its input's shape and dtype: [`sum_to_shape`](Tensor::sum_to_shape) undoes broadcasting.
    fn backward(&self, inputs: &[Tensor], output: &O, gradient: &O) -> Result<Vec<Option<Tensor>>>;

    /// The tangent of the output, given those of the inputs. Without it, forward mode is an error.
    fn jvp(&self, inputs: &[Tensor], output: &O, tangents: &[Tensor]) -> Result<O> {
        let _ = (inputs, output, tangents);
        bail!(Autograd, "`{}` has no forward-mode rule; implement `CustomOp::jvp`", self.name())
    }
}

struct Rules<T, O>(T, PhantomData<fn() -> O>);

fn arranged<O: CustomOutput>(values: &[Value]) -> O {
    O::from_fn(|position| Tensor::of(values[position].clone()))
}

fn values(output: impl CustomOutput) -> Result<Outputs> {
    ensure!(!output.as_slice().is_empty(), Argument, "an op needs an output");
    outputs_of(&mut output.as_slice().iter().cloned())
}

impl<T: CustomOp<O>, O: CustomOutput> Custom for Rules<T, O> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn forward(&self, inputs: &[Value]) -> Result<Outputs> {
        values(self.0.forward(&all_tensors(inputs))?)
    }

    fn vjp(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Value],
        _: Flow,
    ) -> Result<Vec<Option<Value>>> {
        let gradients =
            self.0.backward(&all_tensors(inputs), &arranged(outputs), &arranged(cotangents))?;
        gradients.into_iter().map(|gradient| gradient.map(|tensor| tensor.0).transpose()).collect()
    }

    fn jvp(&self, inputs: &[Value], outputs: &[Value], tangents: &[Value]) -> Result<Outputs> {
        values(self.0.jvp(&all_tensors(inputs), &arranged(outputs), &all_tensors(tangents))?)
    }
}

/// Applies a primitive of the user's. If it fails, all its outputs do.
#[track_caller]
pub(super) fn run<O: CustomOutput>(
    name: &'static str,
    inputs: &[impl AsRef<Tensor>],
    primitive: Result<Primitive>,
) -> O {
    let inputs: Vec<&Tensor> = inputs.iter().map(AsRef::as_ref).collect();
    match serve(name, &inputs, || apply(primitive?, values_of(&inputs)?)) {
        Ok(outputs) => arranged(&outputs),
        Err(error) => O::from_fn(|_| Tensor::failed(error.clone())),
    }
}

fn host_kernel<const N: usize>(
    outputs: [(impl Ints, DType); N],
    code: impl Fn(&[Elements<'_>], &mut [ElementsMut<'_>; N]) -> Result<()> + Send + Sync + 'static,
) -> Result<Primitive> {
    let run = move |inputs: &[Elements<'_>], outputs: &mut [ElementsMut<'_>]| {
        code(inputs, outputs.try_into().expect("a kernel gets the outputs that it states"))
    };
    custom_kernel(&outputs, Code::Host(Box::new(run)))
}

pub(super) fn custom_kernel(outputs: &[(impl Ints, DType)], code: Code) -> Result<Primitive> {
    let outputs = outputs.iter().map(|(shape, dtype)| Ok((sizes_of(&shape.to_list())?, *dtype)));
    let kernel = Kernel { outputs: outputs.collect::<Result<_>>()?, code };
    Ok(Primitive::Op(Op::Custom(Arc::new(kernel))))
}

/// # Ops of your own
impl Tensor {
    /// Runs an op that has its own derivative rules. See [`CustomOp`].
    #[track_caller]
    pub fn custom<O: CustomOutput>(op: impl CustomOp<O>, inputs: &[impl AsRef<Self>]) -> O {
        run(op.name(), inputs, Ok(Primitive::Custom(Arc::new(Rules(op, PhantomData)))))
    }

    /// Queues your own CPU code, over the packed elements of one or more inputs.
    ///
    /// It runs on the device's thread, where waiting for a tensor is an error. It may use rayon, and then
    /// gets a pool of that device's own. If it fails or panics, the result fails, and if nobody can read
    /// the result, it may not run at all. To differentiate it, call it from a [`CustomOp`]. Under `vmap` it
    /// runs once for each example. It is CPU code, so with inputs on a GPU it fails; see
    /// [`CudaKernel`](crate::CudaKernel).
    ///
    /// The output starts as zeros. Reading a tensor is an error in the kernel's rayon pool too, but can
    /// deadlock on a thread or pool of your own.
    ///
    /// If it waits for a rayon pool whose workers all wait for tensors, those run the pool's other
    /// tasks once the process has been idle for 50 ms. So hold no lock across a read there. If more
    /// tasks wait than fit a worker's stack, their reads fail after 10 s.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let x = Tensor::from([1f32, 2.]);
    /// let cubes = Tensor::kernel(&[&x], x.shape()?, DType::F32, |inputs, output| {
    ///     for (y, x) in output.as_mut_slice::<f32>()?.iter_mut().zip(inputs[0].as_slice::<f32>()?) {
    ///         *y = x * x * x;
    ///     }
    ///     Ok(())
    /// });
    /// assert_eq!(cubes.to_vec::<f32>()?, [1., 8.]);
    /// # Ok::<(), cantus::Error>(())
    /// ```
    #[track_caller]
    pub fn kernel(
        inputs: &[impl AsRef<Self>],
        shape: impl Ints,
        dtype: DType,
        code: impl Fn(&[Elements<'_>], &mut ElementsMut<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let [output] = Self::kernel_many(inputs, [(shape, dtype)], move |inputs, [output]| {
            code(inputs, output)
        });
        output
    }

    /// [`kernel`](Self::kernel) with several outputs, each with its own shape and dtype.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let x = Tensor::from([3f32, 8., 5.]);
    /// let outputs = [(vec![3], DType::F32), (vec![], DType::I64)];
    /// let [kept, count] = Tensor::kernel_many(&[&x], outputs, |inputs, [kept, count]| {
    ///     let large = inputs[0].as_slice::<f32>()?.iter().filter(|&&x| x > 4.0);
    ///     for (y, x) in kept.as_mut_slice::<f32>()?.iter_mut().zip(large) {
    ///         *y = *x;
    ///         count.as_mut_slice::<i64>()?[0] += 1;
    ///     }
    ///     Ok(())
    /// });
    /// assert_eq!((kept.to_vec::<f32>()?, count.item::<i64>()?), (vec![8., 5., 0.], 2));
    /// # Ok::<(), cantus::Error>(())
    /// ```
    #[track_caller]
    pub fn kernel_many<const N: usize>(
        inputs: &[impl AsRef<Self>],
        outputs: [(impl Ints, DType); N],
        code: impl Fn(&[Elements<'_>], &mut [ElementsMut<'_>; N]) -> Result<()> + Send + Sync + 'static,
    ) -> [Self; N] {
        let kernel = host_kernel(outputs, move |inputs, outputs| {
            cantus_cpu::in_own_pool(|| code(inputs, outputs))
        });
        run("kernel", inputs, kernel)
    }

    /// [`kernel`](Self::kernel), for code that uses no rayon and so needs no threads.
    #[track_caller]
    pub(crate) fn serial_kernel(
        inputs: &[impl AsRef<Self>],
        shape: impl Ints,
        dtype: DType,
        code: impl Fn(&[Elements<'_>], &mut ElementsMut<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        run("kernel", inputs, host_kernel([(shape, dtype)], move |inputs, [y]| code(inputs, y)))
    }
}
