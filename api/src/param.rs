//! The one mutable thing: a shared cell with an identity, which changes only through a commit.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cantus_autograd::{Leaf, LeafId, Scope, is_replaying, remember};
use cantus_runtime::op::{Binding, Expr, Program};
use cantus_runtime::{Array, Update, Verdict, commit, ensure, without_blocking};
use parking_lot::Mutex;

use crate::tensor::{op, primitive, serve};
use crate::{DType, Device, Result, Tensor};

struct Cell {
    leaf: Leaf,
    /// The identity that it shares with its replicas on other devices.
    origin: LeafId,
    /// Always packed, and of the leaf's shape, dtype and device.
    array: Mutex<Array>,
    is_buffer: bool,
    trainable: AtomicBool,
}

/// A tensor that training changes. Clones share the cell, which is how weights are tied.
///
/// ```
/// # use cantus::prelude::*;
/// let scale = Param::new(Tensor::from(2f32))?;
/// let gradients = (scale.tensor() * 3.0).backward()?;
/// scale.set(&(scale.tensor() - gradients.wrt(&scale) * 0.5))?;
/// assert_eq!(scale.tensor().item::<f32>()?, 0.5);
/// # Ok::<(), cantus::Error>(())
/// ```
#[derive(Clone)]
pub struct Param(Arc<Cell>);

/// One program's change to some cells of one shape.
pub(crate) struct Change {
    pub program: Arc<Program>,
    pub cells: Vec<Param>,
    pub operands: Vec<Array>,
}

impl Param {
    /// A trainable parameter that starts with these floating-point or complex values.
    #[track_caller]
    pub fn new(value: Tensor) -> Result<Self> {
        op("Param::new", [&value], |[x]| {
            x.check_differentiable().and_then(|()| Self::holding(&x, false, None))
        })
    }

    /// State that is saved and moved with a module but never trained, such as a running mean.
    #[track_caller]
    pub fn buffer(value: Tensor) -> Result<Self> {
        op("Param::buffer", [&value], |[x]| Self::holding(&x, true, None))
    }

    /// Its current value. Unless it is frozen or a buffer, gradients flow back to it.
    #[track_caller]
    pub fn tensor(&self) -> Tensor {
        primitive("Param::tensor", [], |[]| {
            if let Some(value) = Scope::substitute(self.id()) {
                return Ok(value);
            }
            let (array, trainable) = remember(|| (self.array(), self.is_trainable()))?;
            Ok(if trainable { self.0.leaf.track(array) } else { array.into() })
        })
    }

    /// The lengths of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.0.leaf.node().spec().shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.leaf.node().spec().dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        Device(self.0.leaf.node().spec().device)
    }

    /// Whether it was made by [`buffer`](Self::buffer).
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer
    }

    /// Whether it gets gradients.
    pub fn is_trainable(&self) -> bool {
        self.0.trainable.load(Ordering::Relaxed)
    }

    /// Freezes it, or lets it train again. A buffer stays as it is.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.trainable.store(trainable && !self.0.is_buffer, Ordering::Relaxed);
    }

    /// Queues a new value of the same shape, dtype and device. See [`update_all`](Self::update_all).
    ///
    /// It also revives a parameter whose own value has failed.
    #[track_caller]
    pub fn set(&self, value: &Tensor) -> Result<()> {
        Self::update_all(&[(self, value)])
    }

    /// Queues new values for several parameters, on any devices: all of them change, or none.
    ///
    /// It does not wait. If a value turns out to have failed, every parameter keeps its old value, and
    /// [`Device::synchronize`] reports why. On `Err` nothing was changed.
    #[track_caller]
    pub fn update_all(updates: &[(&Self, &Tensor)]) -> Result<()> {
        Self::update(updates, None)
    }

    /// [`update_all`](Self::update_all), unless `condition`, a single `bool`, turns out to be false.
    #[track_caller]
    pub fn update_all_if(condition: &Tensor, updates: &[(&Self, &Tensor)]) -> Result<()> {
        Self::update(updates, Some(condition))
    }

    #[track_caller]
    fn update(updates: &[(&Self, &Tensor)], condition: Option<&Tensor>) -> Result<()> {
        let inputs: Vec<&Tensor> = updates.iter().map(|update| update.1).chain(condition).collect();
        serve("Param::update_all", &inputs, || {
            let changes = updates.iter().map(|(param, value)| param.replacement(value));
            let changes = changes.collect::<Result<Vec<_>>>()?;
            // The first run of a checkpointed function has made this change already.
            if is_replaying() { Ok(()) } else { Self::commit(changes, condition).map(drop) }
        })
    }

    /// The change that sets it to `value`.
    pub(crate) fn replacement(&self, value: &Tensor) -> Result<Change> {
        let (value, dtype) = (value.valid()?.value(), self.dtype());
        self.0.leaf.node().spec().check("the new value", &value)?;
        let program =
            Expr::lower(&[(&Expr::variable(0), dtype)], &[Binding::Input(1, dtype)], dtype)?;
        Ok(Change {
            program: program.into(),
            cells: vec![self.clone()],
            operands: vec![value.array()?.clone()],
        })
    }

    /// Moves the cells' handles into one commit, under all their locks.
    pub(crate) fn commit(changes: Vec<Change>, condition: Option<&Tensor>) -> Result<Verdict> {
        let condition = condition.map(|flag| flag.valid()?.value().array().cloned()).transpose()?;
        let cells: Vec<Self> = changes.iter().flat_map(|change| change.cells.clone()).collect();
        // Waiting for room under the locks would hold up every reader, and a kernel may be one.
        let mut devices: Vec<Device> = cells.iter().map(Self::device).collect();
        devices.dedup();
        devices.iter().for_each(|device| device.0.wait_for_room());
        // Locking in one order keeps two threads' commits from deadlocking.
        let mut order: Vec<usize> = (0..cells.len()).collect();
        order.sort_by_key(|&position| cells[position].id());
        let distinct = order.windows(2).all(|pair| cells[pair[0]].id() != cells[pair[1]].id());
        ensure!(distinct, Argument, "a parameter is updated twice at once");
        let mut guards: Vec<_> =
            order.into_iter().map(|at| (at, cells[at].0.array.lock())).collect();
        guards.sort_by_key(|(position, _)| *position);
        let mut states = guards.iter_mut().map(|(_, guard)| &mut **guard);
        let update = |Change { program, cells, operands }| Update {
            program,
            states: states.by_ref().take(cells.len()).collect(),
            operands,
        };
        without_blocking(|| commit(changes.into_iter().map(update).collect(), condition.as_ref()))
    }

    /// Lets state that starts at zero start again, if it could not be allocated.
    pub(crate) fn zero_if_failed(&self) {
        self.device().0.wait_for_room();
        without_blocking(|| self.0.array.lock().zero_if_failed());
    }

    pub(crate) fn id(&self) -> LeafId {
        self.0.leaf.id()
    }

    /// Equal for the replicas of one parameter, which are saved once and restored together.
    pub(crate) fn origin(&self) -> LeafId {
        self.0.origin
    }

    pub(crate) fn array(&self) -> Array {
        self.0.array.lock().clone()
    }

    /// Its current value, which no gradient or transform follows.
    pub(crate) fn stored(&self) -> Tensor {
        Tensor::of(self.array().into())
    }

    /// A new cell with the same role, holding `value`.
    pub(crate) fn like(&self, value: &Tensor) -> Result<Self> {
        self.copied(value, None)
    }

    /// A copy on `device` that has the same [`origin`](Self::origin).
    pub(crate) fn replica_on(&self, device: &Device) -> Result<Self> {
        let value = self.tensor().to(device);
        value.wait()?;
        self.copied(&value, Some(self.origin()))
    }

    fn copied(&self, value: &Tensor, origin: Option<LeafId>) -> Result<Self> {
        let copy = Self::holding(value, self.is_buffer(), origin)?;
        copy.set_trainable(self.is_trainable());
        Ok(copy)
    }

    fn holding(value: &Tensor, is_buffer: bool, origin: Option<LeafId>) -> Result<Self> {
        let value = value.valid()?.value();
        let leaf = Leaf::new(value.spec());
        Ok(Self(Arc::new(Cell {
            array: Mutex::new(value.array()?.clone().packed()?),
            origin: origin.unwrap_or(leaf.id()),
            leaf,
            is_buffer,
            trainable: AtomicBool::new(!is_buffer),
        })))
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({}{:?} on {})", self.dtype(), self.shape(), self.device())
    }
}
