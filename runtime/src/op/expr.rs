//! Formulas written with Rust's operators, and their lowering to [`Program`]s.
//!
//! Derivative rules and optimizer updates are written this way. A formula has no dtype until it is
//! lowered, and a part that is cloned is computed once.

use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Arg, Program, ScalarOp};
use crate::{DType, Result, Scalar, bail};

/// A formula over numbered variables.
#[derive(Clone)]
pub struct Expr(Arc<Term>);

enum Term {
    Variable(usize),
    Constant(f64),
    Apply(ScalarOp, Vec<Expr>),
}

/// What a variable stands for.
#[derive(Clone, Copy)]
pub enum Binding {
    /// The program's input with this position and dtype.
    Input(u8, DType),
    /// The same, converted to the dtype that the formula is lowered for.
    Converted(u8, DType),
    /// A number.
    Constant(Scalar),
}

impl Expr {
    /// The variable with this number.
    pub fn variable(number: usize) -> Self {
        Self(Arc::new(Term::Variable(number)))
    }

    /// `op` of this formula.
    pub fn unary(&self, op: ScalarOp) -> Self {
        Self(Arc::new(Term::Apply(op, vec![self.clone()])))
    }

    /// `op` of this formula and another.
    pub fn binary(&self, op: ScalarOp, other: impl Into<Self>) -> Self {
        Self(Arc::new(Term::Apply(op, vec![self.clone(), other.into()])))
    }

    /// `yes` where this formula is true, else `no`.
    pub fn select(&self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self(Arc::new(Term::Apply(ScalarOp::Select, vec![self.clone(), yes.into(), no.into()])))
    }

    /// Whether the variable with this number occurs in it.
    pub fn uses(&self, number: usize) -> bool {
        match &*self.0 {
            Term::Variable(own) => *own == number,
            Term::Constant(_) => false,
            Term::Apply(_, operands) => operands.iter().any(|operand| operand.uses(number)),
        }
    }

    /// The program that computes each formula and converts it to the dtype beside it. A step takes
    /// its dtype from its operands, or `dtype` if they are all numbers.
    pub fn lower(
        results: &[(&Self, DType)],
        bindings: &[Binding],
        dtype: DType,
    ) -> Result<Program> {
        let mut lowering =
            Lowering { program: Program::default(), bindings, dtype, done: SmallVec::new() };
        for &(formula, wanted) in results {
            let value = lowering.lower(formula)?;
            let result = lowering.convert(value, wanted)?;
            lowering.program.push_result(result);
        }
        Ok(lowering.program)
    }
}

/// A value of the program, and its dtype unless it is a number.
type Typed = (Arg, Option<DType>);

struct Lowering<'a> {
    program: Program,
    bindings: &'a [Binding],
    dtype: DType,
    done: SmallVec<[(*const Term, Typed); 16]>,
}

impl Lowering<'_> {
    fn lower(&mut self, formula: &Expr) -> Result<Typed> {
        let identity = Arc::as_ptr(&formula.0);
        if let Some(&(_, value)) = self.done.iter().find(|(term, _)| *term == identity) {
            return Ok(value);
        }
        let value = match &*formula.0 {
            Term::Constant(number) => (self.program.constant(Scalar::Float(*number))?, None),
            Term::Variable(number) => match self.bindings.get(*number) {
                Some(&Binding::Input(i, dtype)) => (Arg::Input(i), Some(dtype)),
                Some(&Binding::Converted(i, dtype)) => {
                    (self.convert((Arg::Input(i), Some(dtype)), self.dtype)?, Some(self.dtype))
                }
                Some(&Binding::Constant(number)) => (self.program.constant(number)?, None),
                None => bail!(Argument, "variable {number} of a formula has no value"),
            },
            Term::Apply(op, operands) => {
                let (mut args, mut dtype) = ([Arg::Input(0); 3], None);
                for (arg, operand) in args.iter_mut().zip(operands) {
                    let (value, own) = self.lower(operand)?;
                    let is_condition =
                        *op == ScalarOp::Select && std::ptr::eq(operand, &operands[0]);
                    (*arg, dtype) = (value, if is_condition { None } else { dtype.or(own) });
                }
                let dtype = dtype.unwrap_or(self.dtype);
                (self.program.push(*op, dtype, args)?, Some(op.result(dtype)))
            }
        };
        self.done.push((identity, value));
        Ok(value)
    }

    fn convert(&mut self, (arg, dtype): Typed, wanted: DType) -> Result<Arg> {
        if dtype == Some(wanted) {
            return Ok(arg);
        }
        self.program.push(ScalarOp::Cast(wanted), dtype.unwrap_or(wanted), [arg; 3])
    }
}

impl From<f64> for Expr {
    fn from(number: f64) -> Self {
        Self(Arc::new(Term::Constant(number)))
    }
}

impl From<&Expr> for Expr {
    fn from(formula: &Expr) -> Self {
        formula.clone()
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        operators!(@left $op $method Expr);
        operators!(@left $op $method &Expr);
        operators!(@right $op $method Expr);
        operators!(@right $op $method &Expr);
    )*};
    (@left $op:ident $method:ident $type:ty) => {
        impl<R: Into<Expr>> $op<R> for $type {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(ScalarOp::$op, other)
            }
        }
    };
    (@right $op:ident $method:ident $type:ty) => {
        impl $op<$type> for f64 {
            type Output = Expr;
            fn $method(self, other: $type) -> Expr {
                Expr::from(self).binary(ScalarOp::$op, other)
            }
        }
    };
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for &Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        self.unary(ScalarOp::Neg)
    }
}

impl Neg for Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        -&self
    }
}
