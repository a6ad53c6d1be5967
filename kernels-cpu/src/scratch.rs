//! Temporary memory.
//!
//! What grows with the input comes from the device's allocator, so that running out is an error.
//! Buffers of bounded size come from a workspace that each thread keeps.

use std::cell::RefCell;

use cantus_runtime::op::{Program, ScalarOp};
use cantus_runtime::{Allocator, Buffer, DType, Layout, Result, Shape, View};
use smallvec::SmallVec;

use crate::strided::{Ptr, Strided};
use crate::{copy, map};

/// A block from a device's allocator, with arbitrary contents and aligned for any dtype.
pub struct Scratch(Buffer);

impl Scratch {
    pub fn new(count: usize, size: usize, allocator: &'static Allocator) -> Result<Self> {
        allocator.allocate(count.saturating_mul(size)).map(Self)
    }

    pub fn at(&self) -> Ptr {
        Ptr::exposed(self.0.address())
    }
}

/// A tensor in scratch memory.
pub struct Temporary {
    memory: Scratch,
    layout: Layout,
    dtype: DType,
}

impl Temporary {
    /// A packed tensor with arbitrary contents.
    pub fn new(shape: &[usize], dtype: DType, allocator: &'static Allocator) -> Result<Self> {
        let layout = Layout::packed(shape)?;
        Ok(Self { memory: Scratch::new(layout.len(), dtype.size(), allocator)?, layout, dtype })
    }

    /// A packed copy of `source`, unless that is contiguous already.
    pub fn packing(source: Strided, allocator: &'static Allocator) -> Result<Option<Self>> {
        if source.is_contiguous() {
            return Ok(None);
        }
        let packed = Self::new(source.shape, source.dtype, allocator)?;
        copy::run(source, packed.strided());
        Ok(Some(packed))
    }

    /// `source` as `f32`, if it is of a half type. Broadcast axes stay broadcast.
    fn widening(source: Strided, allocator: &'static Allocator) -> Result<Option<Self>> {
        if !source.dtype.is_half() {
            return Ok(None);
        }
        let distinct =
            |(&len, &stride): (&usize, &isize)| if stride == 0 { len.min(1) } else { len };
        let shape: Shape = source.shape.iter().zip(source.strides).map(distinct).collect();
        let mut wide = Self::new(&shape, DType::F32, allocator)?;
        convert(Strided { shape: &shape, ..source }, wide.strided())?;
        let stretched = View::Broadcast(source.shape.into()).apply(&wide.layout)?;
        wide.layout = stretched.expect("only a reshape can fail to be a view");
        Ok(Some(wide))
    }

    pub fn strided(&self) -> Strided<'_> {
        Strided::within(self.memory.at(), &self.layout, self.dtype)
    }
}

fn convert(source: Strided, target: Strided) -> Result<()> {
    let cast = Program::single(ScalarOp::Cast(target.dtype), source.dtype, &[])?;
    map::run(&cast, &[source], &[target])
}

/// Runs `kernel` with `f32` in place of the half types, and rounds its result once.
pub fn widened(
    inputs: &[Strided],
    output: Strided,
    allocator: &'static Allocator,
    kernel: &dyn Fn(&[Strided], Strided) -> Result<()>,
) -> Result<()> {
    all_widened(inputs, &[output], allocator, &|inputs, outputs| kernel(inputs, outputs[0]))
}

/// A kernel with any number of inputs and outputs.
type Kernel<'a> = dyn Fn(&[Strided], &[Strided]) -> Result<()> + 'a;

/// [`widened`], for several outputs. Each fills its memory, with its axes in any order.
pub fn all_widened(
    inputs: &[Strided],
    outputs: &[Strided],
    allocator: &'static Allocator,
    kernel: &Kernel,
) -> Result<()> {
    if !inputs.iter().any(|input| input.dtype.is_half()) {
        return kernel(inputs, outputs);
    }
    let copies = inputs.iter().map(|&input| Temporary::widening(input, allocator));
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let inputs: SmallVec<[Strided; 4]> = std::iter::zip(&copies, inputs)
        .map(|(copy, &input)| copy.as_ref().map_or(input, Temporary::strided))
        .collect();
    let wide = |output: &Strided| {
        output
            .dtype
            .is_half()
            .then(|| Temporary::new(&[output.len()], DType::F32, allocator))
            .transpose()
    };
    let results = outputs.iter().map(wide).collect::<Result<Vec<_>>>()?;
    let targets: SmallVec<[Strided; 4]> = std::iter::zip(&results, outputs)
        .map(|(result, &output)| match result {
            Some(result) => Strided { at: result.memory.at(), dtype: DType::F32, ..output },
            None => output,
        })
        .collect();
    kernel(&inputs, &targets)?;
    for (result, output) in std::iter::zip(&results, outputs) {
        if let Some(result) = result.as_ref().map(Temporary::strided) {
            convert(result, Strided { at: output.at, dtype: output.dtype, ..result })?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

thread_local! {
    /// A stack, since a kernel that holds a workspace may call another.
    static WORKSPACES: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `body` `bytes` of initialised memory, aligned to a cache line.
#[inline]
pub fn with_workspace<R>(bytes: usize, body: impl FnOnce(Ptr) -> R) -> R {
    let mut lines = WORKSPACES.with_borrow_mut(Vec::pop).unwrap_or_default();
    if size_of_val(&lines[..]) < bytes {
        lines = vec![CacheLine([0; 64]); bytes.div_ceil(64)];
    }
    let result = body(Ptr::new(lines.as_mut_ptr()));
    WORKSPACES.with_borrow_mut(|stack| stack.push(lines));
    result
}
