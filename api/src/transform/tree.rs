//! The inputs and outputs that transforms can take apart and put together.

use cantus_autograd::{Level, Scope, Value};

use crate::{Gradients, Module, Param, Result, Tensor};

mod sealed {
    pub trait Outcome {}
    pub trait Differentiable {}
}

/// Tensors in a fixed arrangement: one tensor, or arrays, `Vec`s, `Option`s and tuples of trees.
/// Implement it for a struct of your own to pass that through transforms.
pub trait Tree: Sized {
    /// The same arrangement, with `f` of each tensor. It must visit them in the same order every time.
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self;
}

pub(crate) fn tensors_of(tree: &impl Tree) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    tree.map_tensors(&mut |tensor| {
        tensors.push(tensor.clone());
        tensor.clone()
    });
    tensors
}

pub(super) fn values_of(tree: &impl Tree) -> Result<Vec<Value>> {
    tensors_of(tree).into_iter().map(|tensor| tensor.0).collect()
}

/// The arrangement of `tree`, holding `values`.
pub(super) fn arranged<T: Tree>(tree: &T, values: impl IntoIterator<Item = Value>) -> T {
    let mut values = values.into_iter();
    tree.map_tensors(&mut |old| values.next().map_or_else(|| old.clone(), Tensor::of))
}

impl Tree for Tensor {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        f(self)
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.each_ref().map(|part| part.map_tensors(f))
    }
}

impl<T: Tree> Tree for Vec<T> {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.iter().map(|part| part.map_tensors(f)).collect()
    }
}

impl<T: Tree> Tree for Option<T> {
    fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        self.as_ref().map(|part| part.map_tensors(f))
    }
}

/// What a closure gives to a transform or to [`DataParallel`](crate::DataParallel): a [`Tree`], or a
/// `Result` of one. It is sealed.
pub trait Outcome: sealed::Outcome {
    /// The tree.
    type Tree: Tree;

    #[doc(hidden)]
    fn into_result(self) -> Result<Self::Tree>;

    #[doc(hidden)]
    fn tree(&self) -> Option<&Self::Tree>;
}

impl<T: Tree> sealed::Outcome for T {}
impl<T: Tree> sealed::Outcome for Result<T> {}

impl<T: Tree> Outcome for T {
    type Tree = T;

    fn into_result(self) -> Result<T> {
        Ok(self)
    }

    fn tree(&self) -> Option<&T> {
        Some(self)
    }
}

impl<T: Tree> Outcome for Result<T> {
    type Tree = T;

    fn into_result(self) -> Self {
        self
    }

    fn tree(&self) -> Option<&T> {
        self.as_ref().ok()
    }
}

/// What a gradient can be taken by: a tensor; an array, `Vec` or tuple of them; or a [`Module`], which
/// stands for its trainable parameters. It is sealed: pass a [`Tree`] of your own in a tuple, as `(tree,)`.
pub trait Differentiable: sealed::Differentiable {
    /// The gradient: tensors in the same arrangement, with zeros for an unused one, or for a module its
    /// [`Gradients`].
    type Grad: Tree;

    /// A module's trainable parameters. A transform asks once, since they can be frozen meanwhile, and
    /// passes the list to the other methods.
    #[doc(hidden)]
    fn trainable(&self) -> Vec<Param> {
        Vec::new()
    }

    #[doc(hidden)]
    fn variables(&self, params: &[Param]) -> Vec<Tensor>;

    #[doc(hidden)]
    fn run_with<R>(
        &self,
        level: &Level,
        params: &[Param],
        variables: Vec<Value>,
        f: impl FnOnce(&Self) -> R,
    ) -> R;

    #[doc(hidden)]
    fn gradient(&self, params: &[Param], parts: Vec<Option<Value>>) -> Self::Grad;

    /// The parts of `tangents`, in the order of the variables.
    #[doc(hidden)]
    fn tangents(_: &[Param], tangents: &Self::Grad) -> Result<Vec<Value>> {
        values_of(tangents)
    }
}

macro_rules! differentiable_trees {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> sealed::Differentiable for $type {}

        impl<$($generics)*> Differentiable for $type {
            type Grad = Self;

            fn variables(&self, _: &[Param]) -> Vec<Tensor> {
                tensors_of(self)
            }

            fn run_with<R>(&self, _: &Level, _: &[Param], variables: Vec<Value>, f: impl FnOnce(&Self) -> R) -> R {
                f(&arranged(self, variables))
            }

            fn gradient(&self, _: &[Param], parts: Vec<Option<Value>>) -> Self {
                let mut parts = parts.into_iter();
                self.map_tensors(&mut |x| parts.next().flatten().map_or_else(|| x.zeros_like(), Tensor::of))
            }
        }
    )*};
}

differentiable_trees!([] Tensor, [const N: usize] [Tensor; N], [] Vec<Tensor>);

macro_rules! tuples {
    ($(($($part:ident $field:tt),*))*) => {$(
        impl<$($part: Tree),*> Tree for ($($part,)*) {
            fn map_tensors(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
                ($(self.$field.map_tensors(f),)*)
            }
        }

        differentiable_trees!([$($part: Tree),*] ($($part,)*));
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

impl<M: Module> sealed::Differentiable for M {}

impl<M: Module> Differentiable for M {
    type Grad = Gradients;

    fn trainable(&self) -> Vec<Param> {
        self.params().into_iter().filter(Param::is_trainable).collect()
    }

    fn variables(&self, params: &[Param]) -> Vec<Tensor> {
        params.iter().map(|param| param.tensor()).collect()
    }

    fn run_with<R>(
        &self,
        level: &Level,
        params: &[Param],
        variables: Vec<Value>,
        f: impl FnOnce(&Self) -> R,
    ) -> R {
        params.iter().for_each(|param| param.watch(level));
        Scope::current().substituting(params.iter().map(Param::id).zip(variables)).run(|| f(self))
    }

    fn gradient(&self, params: &[Param], parts: Vec<Option<Value>>) -> Gradients {
        let found = params
            .iter()
            .zip(parts)
            .filter_map(|(param, part)| Some((param.id(), Tensor::of(part?))));
        Gradients::from_leaves(found)
    }

    fn tangents(params: &[Param], tangents: &Gradients) -> Result<Vec<Value>> {
        let tangent = |param: &Param| {
            tangents.get(param).cloned().unwrap_or_else(|| param.tensor().zeros_like())
        };
        params.iter().map(|param| tangent(param).0).collect()
    }
}
