//! Adds up the cotangents that reach each node of a reverse pass.

use cantus_runtime::op::{Place, Write};
use cantus_runtime::{DType, Result, View};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::backward::key;
use crate::node::Source;
use crate::rules::{Cotangent, Sums};
use crate::{Node, Primitive, Spec, Value};

impl Sums for FxHashMap<*const Node, Sum> {
    #[inline]
    fn give(&mut self, input: &Node, cotangent: Cotangent) -> Result<()> {
        self.entry(key(input)).or_default().add(cotangent, input.spec())
    }

    /// It also looks behind reshapes, permutations and autocasts, whose rules will carry it back there.
    fn take(&mut self, input: &Node, dtype: DType) -> Result<Option<Value>> {
        let mut views = SmallVec::<[&View; 4]>::new();
        for node in std::iter::successors(Some(input), |node| node.inputs().next()) {
            if let Some(Sum { whole, terms, .. }) = self.get_mut(&key(node)) {
                // A half type's third term needs `f32`.
                let fits =
                    |whole: &mut Value| whole.dtype() == dtype && (*terms == 1 || !dtype.is_half());
                let seen = |sum: Value| {
                    views.into_iter().rev().try_fold(sum, |sum, view| sum.view(view.clone()))
                };
                return whole.take_if(fits).map(seen).transpose();
            }
            match &node.source {
                Source::Applied(Primitive::View(view @ (View::Reshape(_) | View::Permute(_)))) => {
                    views.push(view)
                }
                Source::Applied(Primitive::Autocast(_)) if node.takes_wide() => {}
                _ => break,
            }
        }
        Ok(None)
    }
}

/// The sum of two cotangents that can stay deferred, as those of a weight that is split over devices do.
#[inline]
fn deferred_sum(a: &Value, b: &Value) -> Option<Result<Value>> {
    let (a, b) = a.tracer().or(b.tracer()).is_none().then(|| (a.storage(), b.storage()))?;
    Some(a.recipe()?.sum(a, b)?.map(Value::from))
}

/// The cotangents that have reached a node. Those of slices are placed together, since padding each
/// to the full shape would make a loop over rows quadratic.
#[derive(Default)]
pub(crate) struct Sum {
    whole: Option<Value>,
    windows: Vec<View>,
    parts: Vec<Value>,
    part_elements: usize,
    /// How many times `whole` has been added to.
    terms: usize,
    /// For a primitive with several results, their cotangents by position.
    pub outputs: Vec<(usize, Value)>,
}

impl Sum {
    pub fn add(&mut self, cotangent: Cotangent, spec: &Spec) -> Result<()> {
        match cotangent {
            Cotangent::Whole(value) => {
                let dtype = self.next_dtype(spec, value.dtype());
                self.whole = Some(match self.whole.take() {
                    Some(whole) if let Some(sum) = deferred_sum(&whole, &value) => sum?,
                    Some(whole) => whole.cast(dtype)?.plus(value.cast(dtype)?)?,
                    None => value,
                });
            }
            Cotangent::Window(window, value) => {
                self.part_elements += value.numel();
                self.windows.push(window);
                self.parts.push(value);
                if self.part_elements >= spec.shape.iter().product() {
                    self.place_parts(spec)?;
                }
            }
        }
        Ok(())
    }

    pub fn total(mut self, spec: &Spec) -> Result<Value> {
        if !self.parts.is_empty() {
            self.place_parts(spec)?;
        }
        self.whole.map_or_else(|| Value::zeros(spec), |whole| whole.cast(spec.dtype))
    }

    /// The same, but it stays `f32` if the node [takes that](Node::takes_wide).
    #[inline]
    pub fn unrounded(mut self, node: &Node) -> Result<Value> {
        if !self.parts.is_empty() {
            self.place_parts(node.spec())?;
        }
        match self.whole.take_if(|_| node.takes_wide()) {
            Some(whole) => Ok(whole),
            None => self.total(node.spec()),
        }
    }

    /// The cotangent of each result, which is zero if none has arrived.
    pub fn of_each(mut self, results: &[Spec]) -> Result<Vec<Value>> {
        let of = |(position, spec)| match self.outputs.iter().position(|own| own.0 == position) {
            Some(found) => Ok(self.outputs.swap_remove(found).1),
            None => Value::zeros(spec),
        };
        results.iter().enumerate().map(of).collect()
    }

    /// Half types go on in `f32` from the third term, or once one is `f32`. Two terms round only once anyway.
    fn next_dtype(&mut self, spec: &Spec, next: DType) -> DType {
        self.terms += 1;
        let mut dtypes = self.whole.iter().chain(&self.parts).map(Value::dtype).chain([next]);
        if self.terms > 2 || dtypes.any(|dtype| dtype != spec.dtype) {
            spec.dtype.widened()
        } else {
            spec.dtype
        }
    }

    fn place_parts(&mut self, spec: &Spec) -> Result<()> {
        let (dtype, has_base) = (self.next_dtype(spec, spec.dtype), self.whole.is_some());
        let write =
            if !has_base && View::are_apart(&self.windows) { Write::Set } else { Write::Add };
        let windows = std::mem::take(&mut self.windows);
        let place = Place { shape: spec.shape.clone(), has_base, write, windows };
        let inputs = self.whole.take().into_iter().chain(self.parts.drain(..));
        let inputs = inputs.map(|input| input.cast(dtype)).collect::<Result<_>>()?;
        (self.whole, self.part_elements) = (Some(Value::place(place, inputs)?), 0);
        Ok(())
    }
}
