//! The interpreter of an [`Accumulator`](super::accumulator::Accumulator).

use std::ops::Range;

use pulp::Simd;
use smallvec::SmallVec;

use crate::simd::with_wide_vectors;
use crate::strided::Ptr;

const VECTORS: usize = 8;

/// The elements that the widest vectors take at once.
pub const BLOCK: usize = VECTORS * 16;

/// What is done with the accumulator and an operand. The reverse ones have the accumulator on the right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opcode {
    Load,
    Store,
    Sqrt,
    Add,
    Mul,
    /// `Mul` by a uniform operand, which takes one load.
    Scale,
    Sub,
    Div,
    ReverseSub,
    ReverseDiv,
    Neg,
    Abs,
    Sign,
    Relu,
    Relu6,
    Max,
    Min,
    /// `Max` and `Min` with a uniform operand that is not NaN.
    AtLeast,
    AtMost,
    Eq,
    Ne,
    Lt,
    Le,
    ReverseLt,
    ReverseLe,
    /// Its operand where the accumulator holds, and elsewhere that of the next opcode, which is `Otherwise`.
    Select,
    Otherwise,
}

impl Opcode {
    /// Its form for an operand that is this constant.
    pub fn with_constant(self, value: f32) -> Self {
        match self {
            Self::Mul => Self::Scale,
            Self::Max if !value.is_nan() => Self::AtLeast,
            Self::Min if !value.is_nan() => Self::AtMost,
            _ => self,
        }
    }

    /// Whether it reads only the first element of its operand.
    #[inline(always)]
    pub fn is_uniform(self) -> bool {
        matches!(self, Self::Scale | Self::AtLeast | Self::AtMost)
    }
}

/// Where an operand is.
#[derive(Clone, Copy)]
pub struct Address {
    at: Ptr,
    /// A mask of the position's offset.
    mask: usize,
}

impl Address {
    pub fn tensor(at: Ptr) -> Self {
        Self { at, mask: usize::MAX }
    }

    /// One block that serves every position.
    pub fn block(at: Ptr) -> Self {
        Self { at, mask: 0 }
    }
}

macro_rules! superinstructions {
    ($($name:ident: $($opcode:ident)*,)*) => {
        /// Opcodes that are compiled in a row, since a dispatch costs more than an opcode does.
        #[derive(Clone, Copy)]
        enum Superinstruction {
            $($name,)*
        }

        const SUPERINSTRUCTIONS: &[(Superinstruction, &[Opcode])] =
            &[$((Superinstruction::$name, &[$(Opcode::$opcode),*]),)*];

        impl Superinstruction {
            /// Runs its opcodes on the operands from `addresses` on, and returns the address after them.
            ///
            /// # Safety
            /// There is an address for each opcode, and that of [`execute`].
            #[inline(always)]
            unsafe fn run<S: Simd>(
                self,
                simd: S,
                accumulator: &mut [S::f32s; VECTORS],
                mut addresses: *const Address,
                offset: usize,
            ) -> *const Address {
                // SAFETY: the caller's promise.
                unsafe {
                    match self {
                        $(Self::$name => {$(
                            execute(simd, accumulator, Opcode::$opcode, addresses, offset);
                            addresses = addresses.add(1);
                        )*})*
                    }
                }
                addresses
            }
        }
    };
}

// The first that fits is taken. The long ones are the optimizers' running means and their last step,
// in the one order that the compiler gives them, and choices, whose conditions then take no steps of their own.
superinstructions! {
    MeanSquare: Load Scale Store Load Mul Scale Add Store,
    AdamStep: Sqrt Scale Add ReverseDiv Scale ReverseSub Store,
    Mean: Load Sub Scale Add Store,
    Decay: Load Scale Store,
    IfEq: Load Eq Select Otherwise,
    IfNe: Load Ne Select Otherwise,
    IfLt: Load Lt Select Otherwise,
    IfLe: Load Le Select Otherwise,
    IfGt: Load ReverseLt Select Otherwise,
    IfGe: Load ReverseLe Select Otherwise,
    LastClamp: AtLeast AtMost Store,
    Clamp: AtLeast AtMost,
    Load: Load,
    Store: Store,
    Sqrt: Sqrt,
    Add: Add,
    Mul: Mul,
    Scale: Scale,
    Sub: Sub,
    Div: Div,
    ReverseSub: ReverseSub,
    ReverseDiv: ReverseDiv,
    Neg: Neg,
    Abs: Abs,
    Sign: Sign,
    Relu: Relu,
    Relu6: Relu6,
    Max: Max,
    Min: Min,
    AtLeast: AtLeast,
    AtMost: AtMost,
    Eq: Eq,
    Ne: Ne,
    Lt: Lt,
    Le: Le,
    ReverseLt: ReverseLt,
    ReverseLe: ReverseLe,
    Select: Select Otherwise,
}

/// A list of opcodes.
pub struct Bytecode {
    superinstructions: SmallVec<[Superinstruction; 32]>,
    opcodes: usize,
}

impl Bytecode {
    /// The operands play no part.
    pub fn new<T>(opcodes: &[(Opcode, T)]) -> Self {
        let (mut superinstructions, mut rest) = (SmallVec::new(), opcodes);
        while !rest.is_empty() {
            let fits = SUPERINSTRUCTIONS.iter().find(|(_, own)| {
                own.len() <= rest.len() && own.iter().zip(rest).all(|(a, (b, _))| a == b)
            });
            let &(superinstruction, own) = fits.expect("each step is a superinstruction by itself");
            superinstructions.push(superinstruction);
            rest = &rest[own.len()..];
        }
        Self { superinstructions, opcodes: opcodes.len() }
    }

    #[cfg(test)]
    pub fn dispatches(&self) -> usize {
        self.superinstructions.len()
    }

    /// Runs each opcode on its address, for `range`, or returns `false` if there are no wide vectors.
    ///
    /// # Safety
    /// `range` is whole blocks. The addresses are live for it, and those that are stored to are this
    /// thread's alone.
    pub unsafe fn run(&self, addresses: &[Address], range: Range<usize>) -> bool {
        assert_eq!(addresses.len(), self.opcodes);
        let superinstructions = &self.superinstructions;
        with_wide_vectors(BlockLoop { superinstructions, addresses, range }).is_some()
    }
}

/// Only [`Bytecode::run`] makes one.
struct BlockLoop<'a> {
    superinstructions: &'a [Superinstruction],
    addresses: &'a [Address],
    range: Range<usize>,
}

impl pulp::WithSimd for BlockLoop<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut accumulator = [simd.splat_f32s(0.0); VECTORS];
        for start in self.range.step_by(size_of_val(&accumulator) / size_of::<f32>()) {
            let (mut next, offset) = (self.addresses.as_ptr(), start * size_of::<f32>());
            for superinstruction in self.superinstructions {
                // SAFETY: the promise of `Bytecode::run`'s caller.
                next = unsafe { superinstruction.run(simd, &mut accumulator, next, offset) };
            }
        }
    }
}

/// Each gives the bits of its op's tile loop.
///
/// # Safety
/// The operands are live at `offset`, and this thread's alone if they are stored to.
#[inline(always)]
unsafe fn execute<S: Simd>(
    simd: S,
    accumulator: &mut [S::f32s; VECTORS],
    opcode: Opcode,
    addresses: *const Address,
    offset: usize,
) {
    // These have no checks in a build with debug assertions, unlike `read_unaligned` and its like.
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    let offset = if opcode.is_uniform() { 0 } else { offset };
    let place =
        |Address { at, mask }| at.skip(offset & mask).cast::<[Unaligned<S::f32s>; VECTORS]>();
    // SAFETY: the caller's promise.
    let (at, otherwise) =
        unsafe { (place(*addresses), place(*addresses.add((opcode == Opcode::Select).into()))) };
    let (zero, one, six) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0), simd.splat_f32s(6.0));
    for (i, own) in accumulator.iter_mut().enumerate() {
        let a = *own;
        // SAFETY: the caller's promise.
        unsafe {
            *own = match opcode {
                Opcode::Load => (*at)[i].0,
                Opcode::Store => {
                    (*at)[i].0 = a;
                    a
                }
                Opcode::Sqrt => simd.sqrt_f32s(a),
                Opcode::Add => simd.add_f32s(a, (*at)[i].0),
                Opcode::Mul => simd.mul_f32s(a, (*at)[i].0),
                Opcode::Scale => simd.mul_f32s(a, simd.splat_f32s(*at.cast::<f32>())),
                Opcode::Sub => simd.sub_f32s(a, (*at)[i].0),
                Opcode::Div => simd.div_f32s(a, (*at)[i].0),
                Opcode::ReverseSub => simd.sub_f32s((*at)[i].0, a),
                Opcode::ReverseDiv => simd.div_f32s((*at)[i].0, a),
                Opcode::Neg => simd.neg_f32s(a),
                Opcode::Abs => simd.abs_f32s(a),
                Opcode::Sign => simd.sub_f32s(
                    simd.select_f32s(simd.less_than_f32s(zero, a), one, zero),
                    simd.select_f32s(simd.less_than_f32s(a, zero), one, zero),
                ),
                // On x86, a maximum or minimum is its second operand if the two are equal or unordered.
                Opcode::Relu => simd.max_f32s(zero, a),
                Opcode::Relu6 => simd.min_f32s(six, simd.max_f32s(zero, a)),
                Opcode::AtLeast => simd.max_f32s(simd.splat_f32s(*at.cast::<f32>()), a),
                Opcode::AtMost => simd.min_f32s(simd.splat_f32s(*at.cast::<f32>()), a),
                Opcode::Max | Opcode::Min => {
                    let b = (*at)[i].0;
                    let ordinary = if opcode == Opcode::Max {
                        simd.max_f32s(b, a)
                    } else {
                        simd.min_f32s(b, a)
                    };
                    simd.select_f32s(simd.equal_f32s(b, b), ordinary, simd.add_f32s(b, b))
                }
                Opcode::Eq => condition(simd, simd.equal_f32s(a, (*at)[i].0)),
                Opcode::Ne => condition(simd, simd.not_m32s(simd.equal_f32s(a, (*at)[i].0))),
                Opcode::Lt => condition(simd, simd.less_than_f32s(a, (*at)[i].0)),
                Opcode::Le => condition(simd, simd.less_than_or_equal_f32s(a, (*at)[i].0)),
                Opcode::ReverseLt => condition(simd, simd.less_than_f32s((*at)[i].0, a)),
                Opcode::ReverseLe => condition(simd, simd.less_than_or_equal_f32s((*at)[i].0, a)),
                Opcode::Select => simd.select_f32s(mask_of(simd, a), (*at)[i].0, (*otherwise)[i].0),
                Opcode::Otherwise => a,
            }
        }
    }
}

/// A mask as the accumulator holds it: itself if it is a vector, and else ones and zeros.
#[inline(always)]
fn condition<S: Simd>(simd: S, mask: S::m32s) -> S::f32s {
    match size_of::<S::m32s>() == size_of::<S::f32s>() {
        // SAFETY: the sizes are equal, and any bits are floats.
        true => unsafe { std::mem::transmute_copy(&mask) },
        false => simd.select_f32s(mask, simd.splat_f32s(1.0), simd.splat_f32s(0.0)),
    }
}

/// # Safety
/// It came from [`condition`].
#[inline(always)]
unsafe fn mask_of<S: Simd>(simd: S, condition: S::f32s) -> S::m32s {
    match size_of::<S::m32s>() == size_of::<S::f32s>() {
        // SAFETY: the caller's promise.
        true => unsafe { std::mem::transmute_copy(&condition) },
        false => simd.less_than_f32s(simd.splat_f32s(0.0), condition),
    }
}
