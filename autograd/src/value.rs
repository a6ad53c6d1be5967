//! A tensor as the transforms see it: an array, wrapped once for each level that follows it.
//!
//! The wrappers are ordered: the outermost belongs to the level that was opened last.

use std::sync::Arc;

use cantus_runtime::{Array, DType, Device, Outlined, Result, Shape, bail, ensure};
use smallvec::SmallVec;

use crate::{Level, Node, Scope};

/// The inputs of a primitive.
pub type Values = SmallVec<[Value; 2]>;

/// A valid tensor. Failures known at the call are `Err`s beside it.
#[derive(Clone)]
pub struct Value(Outlined<Repr>);

#[derive(Clone)]
enum Repr {
    Plain(Array),
    Traced(Arc<Tracer>),
}

#[derive(Clone)]
pub(crate) struct Tracer {
    pub level: Level,
    pub inner: Value,
    pub trace: Trace,
}

/// What a level knows about a value.
#[derive(Clone)]
pub(crate) enum Trace {
    /// How it was computed.
    Reverse(Arc<Node>),
    /// Its tangent.
    Forward(Value),
    /// The first axis of the inner value is the batch.
    Batched,
}

/// All that is known of a value without its data.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// The lengths of its axes.
    pub shape: Shape,
    /// The type of its elements.
    pub dtype: DType,
    /// Where it lies.
    pub device: Device,
}

impl Spec {
    /// Fails unless `derivative` has this shape, dtype and device.
    pub fn check(&self, what: &str, derivative: &Value) -> Result<()> {
        let Self { shape, dtype, device } = derivative.spec();
        ensure!(shape == self.shape, Shape, "{what} has shape {shape:?}, not {:?}", self.shape);
        ensure!(dtype == self.dtype, DType, "{what} has dtype {dtype}, not {}", self.dtype);
        ensure!(device == self.device, Device, "{what} is on {device}, not {}", self.device);
        Ok(())
    }
}

impl From<Array> for Value {
    #[inline]
    fn from(array: Array) -> Self {
        Self(Outlined::new(Repr::Plain(array)))
    }
}

impl Value {
    /// The lengths of its axes, without those of enclosing batches.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        let (array, batches) = self.core();
        &array.shape()[batches..]
    }

    /// The number of its axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of its elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.core().0.dtype()
    }

    /// Where it lies.
    #[inline]
    pub fn device(&self) -> Device {
        self.core().0.device()
    }

    /// Its shape, dtype and device.
    pub fn spec(&self) -> Spec {
        Spec { shape: Shape::from_slice(self.shape()), dtype: self.dtype(), device: self.device() }
    }

    /// The array under all wrappers, batch axes included.
    pub fn storage(&self) -> &Array {
        self.core().0
    }

    #[inline]
    pub(crate) fn into_storage(self) -> Array {
        match self.0.into_inner() {
            Repr::Plain(array) => array,
            Repr::Traced(tracer) => tracer.inner.storage().clone(),
        }
    }

    /// The same wrappers around `array`, which has the same values.
    pub(crate) fn with_storage(&self, array: Array) -> Self {
        match self.tracer() {
            None => array.into(),
            Some(own) => own.inner.with_storage(array).traced(&own.level, own.trace.clone()),
        }
    }

    /// Its axes in the order in which they lie in memory, outermost first.
    pub fn order(&self) -> Shape {
        let (array, batches) = self.core();
        array.layout().order().into_iter().filter_map(|axis| axis.checked_sub(batches)).collect()
    }

    /// Whether a level takes its derivative, or once did.
    pub fn is_differentiated(&self) -> bool {
        let is_batch = |tracer: &Tracer| matches!(tracer.trace, Trace::Batched);
        self.tracer().is_some_and(|tracer| !is_batch(tracer) || tracer.inner.is_differentiated())
    }

    /// Its data. Inside `vmap` there is no one array to give.
    pub fn array(&self) -> Result<&Array> {
        match self.core() {
            (array, 0) => Ok(array),
            _ => {
                bail!(Autograd, "a tensor that `vmap` batches has no single value to read or store")
            }
        }
    }

    /// The same data, which no derivative follows.
    pub fn detach(&self) -> Self {
        match self.tracer() {
            None => self.clone(),
            Some(Tracer { level, inner, trace: Trace::Batched }) => {
                inner.detach().traced(level, Trace::Batched)
            }
            Some(tracer) => tracer.inner.detach(),
        }
    }

    /// The same value as an op would return it here: without the history of levels that do not record.
    /// An op that has nothing to do needs this, or `no_grad` would depend on shapes and devices.
    #[inline]
    pub fn into_result(self) -> Self {
        if self.tracer().is_some() && Scope::has_no_grad() { self.without_paused() } else { self }
    }

    fn without_paused(self) -> Self {
        let Some(Tracer { level, inner, trace }) = self.tracer().cloned() else { return self };
        let inner = inner.without_paused();
        match trace {
            Trace::Reverse(node) if !Scope::records(&level) => {
                node.strays.report_if_wanted();
                inner
            }
            Trace::Forward(tangent) => {
                inner.traced(&level, Trace::Forward(tangent.without_paused()))
            }
            trace => inner.traced(&level, trace),
        }
    }

    /// How it was computed, at the newest open level that records it.
    pub fn node(&self) -> Option<&Arc<Node>> {
        let tracer = self.tracer()?;
        match &tracer.trace {
            Trace::Reverse(node) if tracer.level.is_open() => Some(node),
            _ => tracer.inner.node(),
        }
    }

    /// How it was computed, for plain `backward`.
    pub fn base_node(&self) -> Option<&Arc<Node>> {
        let tracer = self.tracer()?;
        match &tracer.trace {
            Trace::Reverse(node) if tracer.level.is_base() => Some(node),
            _ => tracer.inner.base_node(),
        }
    }

    /// Whether a transform, rather than plain `backward`, follows it.
    pub fn is_transformed(&self) -> bool {
        self.tracer().is_some_and(|tracer| {
            let follows = tracer.level.is_open() || matches!(tracer.trace, Trace::Batched);
            !tracer.level.is_base() && (follows || tracer.inner.is_transformed())
        })
    }

    /// Fails if a `vmap` batches it that a draw on this thread would know nothing of.
    pub fn check_may_draw(&self) -> Result<()> {
        let Some(Tracer { level, inner, trace }) = self.tracer() else { return Ok(()) };
        ensure!(
            !matches!(trace, Trace::Batched) || !level.is_open() || Scope::runs(level),
            Autograd,
            "this random op is on another thread than its `vmap`; take `transform::Scope::current()` \
             inside the function, and `run` that thread's work in it"
        );
        inner.check_may_draw()
    }

    #[inline]
    pub(crate) fn tracer(&self) -> Option<&Tracer> {
        match &*self.0 {
            Repr::Plain(_) => None,
            Repr::Traced(tracer) => Some(tracer),
        }
    }

    pub(crate) fn traced(self, level: &Level, trace: Trace) -> Self {
        Self(Outlined::new(Repr::Traced(Arc::new(Tracer {
            level: level.clone(),
            inner: self,
            trace,
        }))))
    }

    /// Takes off the outermost wrapper if it belongs to `level`.
    pub(crate) fn peel(mut self, level: &Level) -> (Self, Option<Trace>) {
        let trace = self.peel_in_place(level);
        (self, trace)
    }

    #[inline]
    pub(crate) fn peel_in_place(&mut self, level: &Level) -> Option<Trace> {
        let Tracer { inner, trace, .. } =
            self.tracer().filter(|tracer| tracer.level.id() == level.id())?;
        let trace = trace.clone();
        *self = inner.clone();
        Some(trace)
    }

    /// The innermost array, and how many of its axes are batches.
    #[inline]
    fn core(&self) -> (&Array, usize) {
        let (mut value, mut batches) = (self, 0);
        loop {
            match &*value.0 {
                Repr::Plain(array) => return (array, batches),
                Repr::Traced(tracer) => {
                    batches += usize::from(matches!(tracer.trace, Trace::Batched));
                    value = &tracer.inner;
                }
            }
        }
    }
}
