//! Whole programs: layouts, tiles, registers and donation.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use cantus_cpu::Cpu;
use cantus_runtime::op::ScalarOp::{self, *};
use cantus_runtime::op::{Arg, Binding, Expr, Program};
use cantus_runtime::{
    Array, Backend, DType, Device, Fence, Launch, Op, Residence, Result, Scalar, Span, TensorRef,
    TensorRefs, View, ensure,
};

use crate::sample::*;
use crate::scalar_ops::apply;

/// Formulas over three variables, which share parts and include some of constants alone.
pub fn random_formulas(rng: &mut Rng, dtype: DType) -> Vec<Expr> {
    let mut parts: Vec<Expr> = (0..3).map(Expr::variable).collect();
    parts.push(Expr::from(2.0).binary(Add, 1.0));
    let keeps = |op: &ScalarOp| {
        op.accepts(dtype) && op.result(dtype) == dtype && !matches!(op, FloorDiv | Rem)
    };
    let ops: Vec<_> = [Add, Sub, Mul, Div, Select, Max, Neg, Tanh, Exp, Xor, Pow]
        .into_iter()
        .filter(keeps)
        .collect();
    for _ in 0..rng.below(14) {
        let [a, b] = [0; 2].map(|_| parts[rng.below(parts.len())].clone());
        let last = &parts[parts.len() - 1];
        parts.push(match rng.pick(&ops) {
            Select => a.binary(Ne, &b).select(last, &b),
            op if op.arity() == 1 => last.unary(op),
            op if rng.below(4) == 0 => a.binary(op, rng.pick(&[2.0, 0.3, 3.0])),
            op if rng.flip() => a.binary(op, last),
            op => last.binary(op, a),
        });
    }
    parts
}

/// The results of `program`, with each step a separate op on packed inputs.
pub fn step_by_step(program: &Program, inputs: &[&Sample]) -> Vec<Vec<Scalar>> {
    let shape = inputs[0].array.shape();
    let packed =
        |input: &&Sample| Sample::packed(shape, input.array.dtype(), input.values.clone()).array;
    let (inputs, mut steps) = (Vec::from_iter(inputs.iter().map(packed)), Vec::<Array>::new());
    let array = |arg, steps: &[Array]| match arg {
        Arg::Input(i) => Some(inputs[usize::from(i)].clone()),
        Arg::Step(i) => Some(steps[usize::from(i)].clone()),
        Arg::Constant(_) => None,
    };
    for step in program.steps() {
        let constant = |&arg: &Arg| {
            if let Arg::Constant(i) = arg {
                Some(program.constants()[usize::from(i)])
            } else {
                None
            }
        };
        let single =
            Program::single(step.op, step.dtype, &Vec::from_iter(step.args().iter().map(constant)));
        let mut own: Vec<_> = step.args().iter().filter_map(|&arg| array(arg, &steps)).collect();
        own.push(inputs[0].clone());
        steps.push(submit(Op::Map(single.unwrap()), &Vec::from_iter(&own)));
    }
    program.results().iter().map(|&arg| values(&array(arg, &steps).unwrap())).collect()
}

fn check(rng: &mut Rng, shape: &[usize], dtype: DType) {
    let formula = random_formulas(rng, dtype).pop().unwrap();
    let bindings =
        [Binding::Input(0, dtype), Binding::Input(1, dtype), Binding::Converted(2, DType::I16)];
    let program = Expr::lower(&[(&formula, dtype)], &bindings, dtype).unwrap();
    let inputs = [dtype, dtype, DType::I16].map(|dtype| Sample::any(rng, shape, dtype));
    let expected = step_by_step(&program, &inputs.each_ref());
    let layouts = inputs.each_ref().map(|input| input.array.layout().clone());
    let donors = inputs.map(|input| input.array).into_iter().collect();
    let found = Array::submit(Op::Map(program.clone()), donors, device()).unwrap();
    assert_identical(&found, &expected[0], (layouts, program));
}

#[test]
fn a_program_equals_its_steps() {
    let rng = &mut Rng(21);
    for dtype in dtypes(|_| true) {
        for _ in 0..30 {
            let shape = rng.shape(0);
            check(rng, &shape, dtype);
        }
    }
    for shape in [&[301, 290][..], &[30_000, 3], &[3, 30_000], &[7, 110, 100]] {
        for dtype in [DType::F32, DType::F32, DType::BF16] {
            check(rng, shape, dtype);
        }
    }
}

#[test]
fn reads_broadcast_and_transposed_inputs() {
    for (rows, cols) in
        [(3, 5), (50_000, 3), (300, 511), (70, 2048), (50, 5001), (2, 70_000), (2100, 2001)]
    {
        let iota = |shape: &[usize]| {
            let data = (0..shape.iter().product::<usize>() as i32).collect();
            Array::from_vec(data, shape, device()).unwrap()
        };
        let stretch = View::Broadcast(vec![rows, cols].into());
        let [row, column] =
            [[1, cols], [rows, 1]].map(|shape| iota(&shape).view(&stretch).unwrap());
        let turned = iota(&[cols, rows]).view(&View::Permute(vec![1, 0].into())).unwrap();
        let [a, b, c] = [0, 1, 2].map(Expr::variable);
        let bindings = [0, 1, 2].map(|i| Binding::Input(i, DType::I32));
        let program =
            Expr::lower(&[(&(a * 3.0 - b + c), DType::I32)], &bindings, DType::I32).unwrap();
        let found = read::<i32>(&submit(Op::Map(program), &[&row, &column, &turned]));
        for (at, value) in found.into_iter().enumerate() {
            let (i, j) = (at / cols, at % cols);
            assert_eq!(value as usize, 3 * j + j * rows, "({i}, {j}) of {rows} by {cols}");
        }
    }
}

#[test]
fn tiles_end_with_the_runs_that_are_read_where_they_lie() {
    let (rng, shape, dtype) = (&mut Rng(22), [3, 5, 2500], DType::F32);
    let seen = |rng: &mut Rng, stored: &[usize], view: View| {
        let array =
            Sample::dense(rng, stored, dtype, |rng| rng.any(dtype)).array.view(&view).unwrap();
        Sample { values: values(&array), array }
    };
    let stretch = || View::Broadcast(shape[..].into());
    let inputs = [
        seen(rng, &[3, 5, 2600], View::along(&[3, 5, 2600], 2, Span::run(7, 2500))),
        seen(rng, &[3, 5, 1], stretch()),
        seen(rng, &[3, 1, 1], stretch()),
        seen(rng, &[1, 1, 1], stretch()),
    ];
    let [x, row, plane, one] = &[0, 1, 2, 3].map(Expr::variable);
    let formulas = [
        row - x,
        (x - row) / plane,
        x.binary(LeakyRelu, row),
        row.binary(LeakyRelu, x),
        row * plane + x,
        row * row - x * 2.0,
        x * row + row.binary(Max, x),
        one.binary(Eq, 0.25).select(x, row),
        one.binary(Ne, 0.25).select(x, row) / plane,
    ];
    for formula in formulas {
        let bindings = [0, 1, 2, 3].map(|i| Binding::Input(i, dtype));
        let program = Expr::lower(&[(&formula, dtype)], &bindings, dtype).unwrap();
        let found = submit(Op::Map(program.clone()), &inputs.each_ref().map(|x| &x.array));
        assert_identical(&found, &step_by_step(&program, &inputs.each_ref())[0], program);
    }
}

#[test]
fn works_in_place_on_a_donated_input() {
    let device = new_device();
    for (len, donor) in [(16, 0), (16, 1), (3000, 0), (200_000, 1)] {
        let inputs = [7.0, 2.0].map(|factor| {
            Array::from_vec((0..len).map(|i| i as f32 * factor).collect(), &[len], device).unwrap()
        });
        let (before, _kept) = (address(&inputs[donor]), inputs[1 - donor].clone());
        device.synchronize().unwrap();
        let op = Op::Map(Program::single(Sub, DType::F32, &[]).unwrap());
        let found = Array::submit(op, inputs.into(), device).unwrap();
        assert_eq!(address(&found), before);
        assert!(read::<f32>(&found).into_iter().eq((0..len).map(|i| i as f32 * 5.0)));
    }
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Counts allocations, and is a back end that fails any op which makes one.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

impl Backend for Counting {
    fn launch(&mut self, launch: &Launch) -> Result<()> {
        let before = ALLOCATIONS.get();
        Cpu.launch(launch)?;
        ensure!(ALLOCATIONS.get() == before, Kernel, "the kernel allocated");
        Ok(())
    }

    fn update_all(&mut self, _: &Program, _: &[TensorRefs], _: Option<TensorRef>) -> Result<()> {
        unreachable!()
    }

    fn upload(&mut self, _: TensorRef, _: TensorRef) -> Result<()> {
        unreachable!()
    }

    fn download(&mut self, _: TensorRef, _: TensorRef) -> Result<()> {
        unreachable!()
    }

    fn fence(&mut self) -> Option<Fence> {
        None
    }
}

#[test]
fn a_tiny_op_allocates_nothing() {
    let device = Device::spawn("counting", Residence::Host, || Box::new(Counting));
    let x = Array::from_vec(vec![3f32; 16], &[16], device).unwrap();
    let halve = Program::single(Mul, DType::F32, &[None, Some(0.5.into())]).unwrap();
    let half = Array::submit(Op::Map(halve), vec![apply(Add, &[&x, &x])].into(), device).unwrap();
    assert_eq!(read::<f32>(&half), [3.0; 16]);
}
