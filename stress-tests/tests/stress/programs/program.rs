//! What a random program is. Any part of one is a program too, which is what lets it shrink.

use std::fmt;

use fastrand::Rng;

pub const THREADS: usize = 8;
pub const DEVICES: usize = 4;
pub const REGISTERS: usize = 4;

/// Each works on square matrices. `x` and `y` are read, `to` is written, and `n` is a small number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Draw,
    Upload,
    Drop,

    Transpose,
    Flip,
    RepeatRow,
    Window,

    Add,
    Multiply,
    Tanh,
    Matmul,
    PickRows,
    /// Fails on its device.
    PickBadRows,

    AddInPlace,
    ScaleInPlace,
    SetRow,
    /// More ops than a queue holds.
    Flood,

    Transfer,
    AllReduce,
    /// Gives `x` to thread `n`, which waits for it.
    Send,

    Track,
    TakeParam,
    SetParam,
    Backward,
    Step,

    Read,
    Await,
    /// Starts a read that is finished only at the end of the program.
    ReadLater,
    CancelRead,
    CancelPermit,
    Synchronize,
    ReleaseCache,
}

const WEIGHTS: [(Action, usize); 32] = {
    use Action::*;
    [
        (Draw, 12),
        (Upload, 6),
        (Drop, 12),
        (Transpose, 8),
        (Flip, 4),
        (RepeatRow, 4),
        (Window, 4),
        (Add, 20),
        (Multiply, 12),
        (Tanh, 16),
        (Matmul, 10),
        (PickRows, 4),
        (PickBadRows, 1),
        (AddInPlace, 20),
        (ScaleInPlace, 16),
        (SetRow, 10),
        (Flood, 1),
        (Transfer, 24),
        (AllReduce, 6),
        (Send, 24),
        (Track, 10),
        (TakeParam, 10),
        (SetParam, 4),
        (Backward, 10),
        (Step, 8),
        (Read, 4),
        (Await, 4),
        (ReadLater, 12),
        (CancelRead, 10),
        (CancelPermit, 2),
        (Synchronize, 1),
        (ReleaseCache, 1),
    ]
};

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub thread: usize,
    pub action: Action,
    pub x: usize,
    pub y: usize,
    pub to: usize,
    pub n: usize,
}

#[derive(Clone)]
pub struct Program {
    pub seed: u64,
    /// The length of both axes.
    pub side: usize,
    /// Whether tensors keep their graphs when they are sent. No pass may then release its graph, since
    /// it would race with other threads' passes.
    pub shares_graphs: bool,
    /// In an order in which one thread could run them all.
    pub instructions: Vec<Instruction>,
}

impl Program {
    pub fn random(seed: u64, sides: &[usize], length: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let actions = WEIGHTS.iter().flat_map(|&(action, weight)| vec![action; weight]);
        let (actions, mut newest) = (Vec::from_iter(actions), [0; THREADS]);
        let (side, shares_graphs) = (sides[seed as usize % sides.len()], rng.bool());
        let instruction = |_| {
            let (thread, action) = (rng.usize(..THREADS), actions[rng.usize(..actions.len())]);
            let [x, y, to] = [(); 3].map(|()| rng.usize(..REGISTERS));
            // Work that builds on the last result is what gets fused, donated and parked.
            let x = if rng.bool() { newest[thread] } else { x };
            newest[thread] = to;
            Instruction { thread, action, x, y, to, n: rng.usize(..THREADS) }
        };
        Self { seed, side, shares_graphs, instructions: (0..length).map(instruction).collect() }
    }

    /// A part of it that still `fails`, and from which no single instruction can be left out.
    pub fn shrunk(mut self, mut fails: impl FnMut(&Self) -> bool) -> Self {
        let mut cut = self.instructions.len().div_ceil(2).max(1);
        loop {
            let (before, mut start) = (self.instructions.len(), 0);
            while start < self.instructions.len() {
                let mut smaller = self.clone();
                smaller.instructions.drain(start..self.instructions.len().min(start + cut));
                if fails(&smaller) { self = smaller } else { start += cut }
            }
            if cut == 1 && self.instructions.len() == before {
                return self;
            }
            cut = cut.div_ceil(2);
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, side, shares_graphs, instructions } = self;
        writeln!(f, "CANTUS_SEED={seed}, with side {side} and shares_graphs {shares_graphs}:")?;
        instructions.iter().enumerate().try_for_each(|(at, one)| writeln!(f, "{at:4} {one:?}"))
    }
}
