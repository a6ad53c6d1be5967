//! Runs a program on eight threads: all at once, or in turns with each op finished at its call.

use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Wake, Waker};

use cantus::prelude::*;
use cantus::{Data, ErrorKind, Reading, parallel};
use cantus_runtime::probe::set_synchronous;
use futures_executor::block_on;
use parking_lot::{Condvar, Mutex};

use super::program::{Action, DEVICES, Instruction, Program, REGISTERS, THREADS};

/// Something that a thread has read, or an error that it got.
pub struct Seen {
    pub thread: usize,
    /// The instruction's position. What is left at the end comes after the last.
    pub at: usize,
    pub outcome: Result<Vec<f32>, ErrorKind>,
}

impl PartialEq for Seen {
    /// All NaNs count as one.
    fn eq(&self, other: &Self) -> bool {
        let same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        match (&self.outcome, &other.outcome) {
            _ if (self.thread, self.at) != (other.thread, other.at) => false,
            (Ok(a), Ok(b)) => {
                let [own, theirs] = [a, b].map(|values| bytemuck::cast_slice::<_, u8>(values));
                own == theirs || (a.len() == b.len() && a.iter().zip(b).all(same))
            }
            (a, b) => a == b,
        }
    }
}

fn on_threads(
    program: &Program,
    devices: &[Device; DEVICES],
    take_part: impl Fn(&mut Worker<'_>, usize) + Sync,
) -> Vec<Seen> {
    std::thread::scope(|threads| {
        let start = |mut worker: Worker<'_>| {
            (0..program.instructions.len()).for_each(|at| take_part(&mut worker, at));
            worker.finish()
        };
        let workers = Worker::all(program, devices).into_iter();
        let running = Vec::from_iter(workers.map(|worker| threads.spawn(move || start(worker))));
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn concurrently(program: &Program, devices: &[Device; DEVICES]) -> Vec<Seen> {
    on_threads(program, devices, |worker, at| worker.take_part(at))
}

/// The devices must be idle. Each worker keeps a thread, since its skipped updates are reported there.
pub fn one_op_at_a_time(program: &Program, devices: &[Device; DEVICES]) -> Vec<Seen> {
    let (turn, passed) = (Mutex::new(0), Condvar::new());
    set_synchronous(true);
    let seen = on_threads(program, devices, |worker, at| {
        if program.instructions[at].thread != worker.thread {
            return worker.take_part(at);
        }
        let mut turn = turn.lock();
        passed.wait_while(&mut turn, |turn| *turn != at);
        worker.take_part(at);
        *turn += 1;
        passed.notify_all();
    });
    set_synchronous(false);
    seen
}

/// The waker of a task that has been cancelled.
struct Cancelled;

impl Wake for Cancelled {
    fn wake(self: Arc<Self>) {}
}

fn poll_once_and_drop(future: impl Future) {
    let _ = pin!(future).poll(&mut Context::from_waker(&Waker::from(Arc::new(Cancelled))));
}

/// The state of one thread.
struct Worker<'a> {
    thread: usize,
    program: &'a Program,
    devices: &'a [Device; DEVICES],
    generator: Generator,
    registers: [Option<Tensor>; REGISTERS],
    /// On two devices, so that a step is a commit across both.
    params: [Param; 2],
    /// The last tensor that it has tracked.
    leaf: Option<Tensor>,
    /// One for each other thread, and for itself.
    outboxes: Vec<Sender<Tensor>>,
    inboxes: Vec<Receiver<Tensor>>,
    readings: Vec<(usize, Reading)>,
    seen: Vec<Seen>,
}

impl<'a> Worker<'a> {
    fn all(program: &'a Program, devices: &'a [Device; DEVICES]) -> Vec<Self> {
        let new = |thread: usize| {
            let generator = Generator::new(program.seed.wrapping_mul(8) + thread as u64);
            let draw = |device| Tensor::randn([program.side; 2], (device, &generator));
            let param = |next| Param::new(draw(&devices[(thread + next) % DEVICES])).unwrap();
            let (params, (registers, leaf)) = ([0, 1].map(param), Default::default());
            let (outboxes, inboxes, readings, seen) = Default::default();
            Self {
                thread,
                program,
                devices,
                generator,
                registers,
                params,
                leaf,
                outboxes,
                inboxes,
                readings,
                seen,
            }
        };
        let mut workers = Vec::from_iter((0..THREADS).map(new));
        for pair in 0..THREADS * THREADS {
            let (outbox, inbox) = channel();
            workers[pair / THREADS].outboxes.push(outbox);
            workers[pair % THREADS].inboxes.push(inbox);
        }
        workers
    }

    fn take_part(&mut self, at: usize) {
        let instruction @ Instruction { thread, action, to, n, .. } = self.program.instructions[at];
        if thread == self.thread
            && let Err(error) = self.run(at, instruction)
        {
            self.note(at, Err(error));
        }
        if action == Action::Send && n == self.thread {
            self.registers[to] = Some(self.inboxes[thread].recv().unwrap());
        }
    }

    fn finish(mut self) -> Vec<Seen> {
        let params = self.params.each_ref().map(Param::tensor);
        let left = self.registers.iter().flatten().chain(&params).map(Tensor::read);
        self.readings.extend((self.program.instructions.len()..).zip(left));
        for (at, reading) in std::mem::take(&mut self.readings) {
            self.note(at, reading.wait());
        }
        for device in self.devices {
            (0..100).find(|_| device.synchronize().is_ok()).expect("a device is lost");
        }
        self.seen
    }

    fn note(&mut self, at: usize, data: Result<Data>) {
        let outcome = data.and_then(Data::into_vec).map_err(|error| error.kind());
        self.seen.push(Seen { thread: self.thread, at, outcome });
    }

    fn draw(&self, device: &Device) -> Tensor {
        Tensor::randn([self.program.side; 2], (device, &self.generator))
    }

    /// An empty register is filled first.
    fn get(&mut self, register: usize) -> Tensor {
        let own = self.registers[register].take();
        let own = own.unwrap_or_else(|| self.draw(&self.devices[self.thread % DEVICES]));
        self.registers[register].insert(own).clone()
    }

    fn run(&mut self, at: usize, instruction: Instruction) -> Result<()> {
        use Action::*;
        let Instruction { action, x: from, y, to, n, .. } = instruction;
        let (mut x, y) = (self.get(from), self.get(y));
        let (side, home, device) = (self.program.side, x.device()?, &self.devices[n % DEVICES]);
        let (row, param) = (n % side, self.params[n % 2].clone());
        let in_place = matches!(action, AddInPlace | ScaleInPlace | SetRow | Flood);
        if in_place {
            self.registers[from] = None;
        }
        let result = match action {
            Draw => self.draw(device),
            Upload => {
                let values = (0..side * side).map(|i| ((i + at) % 23) as f32 / 11.0 - 1.0);
                Tensor::from_vec(values.collect(), [side; 2], device)
            }
            Transpose => x.t(),
            Flip => x.flip(0),
            RepeatRow => x.select(0, row).broadcast_to([side; 2]),
            Window => Tensor::cat(&[x, y.to(&home)], 0).narrow(0, row, side),
            Add => x + y.to(&home),
            Multiply => x * y.to(&home),
            Tanh => x.tanh(),
            Matmul => x.matmul(&y.to(&home)) * (1.0 / side as f64),
            PickRows | PickBadRows => {
                let mut rows = Vec::from_iter((0..side).map(|i| ((i * n + 1) % side) as i64));
                rows[row] += if action == PickRows { 0 } else { side as i64 };
                x.index_select(0, &Tensor::from_vec(rows, side, &home))
            }
            AddInPlace => {
                x += y.to(&home);
                x
            }
            ScaleInPlace => {
                x *= 0.25 + n as f64 / 9.0;
                x
            }
            SetRow => {
                x.set_at(row, y.select(0, row).to(&home));
                x
            }
            Flood => {
                // Behind a transfer, so that the ops wait in the queue.
                x = x.detach().to(device).to(&home);
                (0..1100).for_each(|_| x *= 0.9999);
                x
            }
            Transfer => x.to(device),
            AllReduce => parallel::all_reduce(&[x, y]).swap_remove(n % 2),
            Track => self.leaf.insert(x.requires_grad()).clone(),
            TakeParam => param.tensor(),
            Backward | Step => {
                let retain = self.program.shares_graphs;
                if !retain {
                    self.registers[from] = Some(x.detach());
                }
                let loss = (x * param.tensor().to(&home)).sum_all();
                let options = cantus::options::Backward::new().retain_graph(retain);
                let gradients = loss.backward_with(options)?;
                if action == Step {
                    optim::Sgd::new(self.params.clone(), 0.01).step(&gradients)?;
                }
                let by_leaf = self.leaf.as_ref().and_then(|leaf| gradients.get(leaf));
                by_leaf.cloned().unwrap_or_else(|| gradients.wrt(&param))
            }
            _ => return self.run_without_result(at, instruction, x),
        };
        self.registers[if in_place { from } else { to }] = Some(result);
        Ok(())
    }

    fn run_without_result(&mut self, at: usize, instruction: Instruction, x: Tensor) -> Result<()> {
        let Instruction { action, x: from, n, .. } = instruction;
        let (device, param) = (&self.devices[n % DEVICES], &self.params[n % 2]);
        match action {
            Action::Drop => self.registers[from] = None,
            Action::Send => {
                let sent = if self.program.shares_graphs { x } else { x.detach() };
                self.outboxes[n].send(sent).unwrap();
            }
            Action::SetParam => param.set(&x.to(&param.device()))?,
            Action::Read => self.note(at, x.read().wait()),
            Action::Await => self.note(at, block_on(x.read())),
            Action::ReadLater => self.readings.push((at, x.read())),
            Action::CancelRead => poll_once_and_drop(x.read()),
            Action::CancelPermit => poll_once_and_drop(device.permit()),
            Action::Synchronize => device.synchronize()?,
            Action::ReleaseCache => device.release_cache(),
            other => unreachable!("{other:?} has a result"),
        }
        Ok(())
    }
}
