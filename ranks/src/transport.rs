//! MPI's collectives, on host memory.
//!
//! One thread makes all calls. Sums are an all-to-all and additions in the order of the ranks, because
//! `MPI_Allreduce` promises neither an order nor the same bits on every rank.

#![allow(unsafe_code)]

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cantus_runtime::collective::{
    Delegate, Exchange, Kind, Library, Place, Ranks, Transport, timeout,
};
use cantus_runtime::{DType, Result, bail, ensure, error};
use mpi::Threading;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use crate::launcher::Launch;

/// The most bytes that one call moves. It bounds scratch memory, and keeps counts within a C `int`.
const CHUNK: usize = 8 << 20;
/// A message's length and its first bytes. Most fit.
const FRAME: usize = 256;

struct Mpi(Delegate);

/// Starts MPI, which must agree with the launcher. `None` if both leave this process alone.
pub fn start(launch: Launch) -> Result<Option<&'static Ranks>> {
    let delegate = Delegate::start("MPI");
    let place = delegate.run(timeout(), || {
        let started = mpi::initialize_with_threading(Threading::Funneled);
        let (universe, _) = started.ok_or_else(|| {
            error!(Collective, "MPI was started by other code; Cantus must be its only user")
        })?;
        // Dropping it would finalize.
        std::mem::forget(universe);
        let world = SimpleCommunicator::world();
        let local_rank = world.split_shared(world.rank()).rank() as usize;
        Ok(Place { rank: world.rank() as usize, size: world.size() as usize, local_rank })
    })?;
    let agrees = match launch {
        Launch::Sized(_, size) => place.size == size,
        Launch::Ranked(..) => place.size > 1 || !launch.has_others(),
    };
    ensure!(
        agrees,
        Collective,
        "{launch}, but MPI sees {}; use the launcher of the MPI that the program was built with, or \
         `srun --mpi=pmix`",
        place.size
    );
    let mpi = Mpi(delegate);
    if place.size == 1 {
        mpi.finish();
        return Ok(None);
    }
    Ok(Some(Ranks::start(place, Arc::new(mpi))))
}

impl Transport for Mpi {
    fn gather(&self, message: Vec<u8>, limit: Duration) -> Result<Vec<Vec<u8>>> {
        self.0.run(limit, move || Ok(gather(&message)))
    }

    fn finish(&self) {
        // SAFETY: this is MPI's thread, and no call follows.
        drop(self.0.run(timeout(), || Ok(unsafe { mpi::ffi::MPI_Finalize() })));
    }
}

fn gather(message: &[u8]) -> Vec<Vec<u8>> {
    let world = SimpleCommunicator::world();
    let mut own = [&(message.len() as u64).to_le_bytes(), message].concat();
    own.resize(own.len().max(FRAME), 0);
    let mut all = vec![0u8; FRAME * world.size() as usize];
    // This is where ranks wait for each other. A blocking call would spin on a core that kernels need.
    mpi::request::scope(|scope| {
        let mut request = world.immediate_all_gather_into(scope, &own[..FRAME], &mut all[..]);
        let start = Instant::now();
        while let Err(pending) = request.test() {
            request = pending;
            match start.elapsed() {
                waited if waited < Duration::from_micros(50) => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 8).min(Duration::from_millis(1))),
            }
        }
    });
    let end =
        |frame: &[u8]| 8 + frame.first_chunk().map_or(0, |len| u64::from_le_bytes(*len)) as usize;
    let width = all.chunks(FRAME).map(end).fold(FRAME, usize::max);
    if width > FRAME {
        own.resize(width, 0);
        all.resize(width * world.size() as usize, 0);
        world.all_gather_into(&own[..], &mut all[..]);
    }
    all.chunks(width).map(|frame| frame[8..end(frame)].to_vec()).collect()
}

impl Library for Mpi {
    fn run(&self, exchange: Exchange) -> Result<Exchange> {
        self.0.run(timeout(), move || {
            match (exchange.kind().sums(), exchange.dtype()) {
                (false, _) => copy(&exchange),
                (true, DType::F32) => sum::<f32>(&exchange, |a, b| a + b),
                (true, DType::F64) => sum::<f64>(&exchange, |a, b| a + b),
                (true, DType::I64) => sum(&exchange, i64::wrapping_add),
                (true, other) => bail!(DType, "MPI is not given sums of {other}"),
            }
            Ok(exchange)
        })
    }
}

/// The source and the target of `exchange`.
///
/// # Safety
/// They lie in host memory, are distinct, and have that many `T`s. Nothing else refers to the target.
#[expect(clippy::mut_from_ref, reason = "an exchange exists to have its targets written")]
unsafe fn ends<T>(exchange: &Exchange, lens: [usize; 2]) -> (&[T], &mut [T]) {
    let [source, target] = exchange.ends()[0];
    // SAFETY: the caller's promise. Host buffers are initialised, and aligned for their dtype.
    unsafe {
        (
            std::slice::from_raw_parts(with_exposed_provenance(source), lens[0]),
            std::slice::from_raw_parts_mut(with_exposed_provenance_mut(target), lens[1]),
        )
    }
}

/// A broadcast or an all-gather.
fn copy(exchange: &Exchange) {
    let world = SimpleCommunicator::world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let bytes = exchange.count() * exchange.dtype().size();
    if let Kind::Broadcast(root) = exchange.kind() {
        // SAFETY: only the root has a source of its own, and the target is as long.
        let (source, target) =
            unsafe { ends(exchange, [bytes * usize::from(rank == root), bytes]) };
        target[..source.len()].copy_from_slice(source);
        let root = world.process_at_rank(root as i32);
        return target.chunks_mut(CHUNK).for_each(|chunk: &mut [u8]| root.broadcast_into(chunk));
    }
    // SAFETY: the target has a row for each rank.
    let (source, target) = unsafe { ends::<u8>(exchange, [bytes, bytes * size]) };
    let step = CHUNK.div_ceil(size);
    let mut rows = vec![0; step.min(bytes) * size];
    for (start, chunk) in (0..).step_by(step).zip(source.chunks(step)) {
        let rows = &mut rows[..chunk.len() * size];
        world.all_gather_into(chunk, rows);
        for (row, arrived) in target.chunks_mut(bytes).zip(rows.chunks(chunk.len())) {
            row[start..][..chunk.len()].copy_from_slice(arrived);
        }
    }
}

/// An all-reduce or a reduce-scatter. Each rank adds up its own share of each chunk.
fn sum<T: Equivalence + Copy + Default>(exchange: &Exchange, add: impl Fn(T, T) -> T + Copy) {
    let world = SimpleCommunicator::world();
    let (rank, size, len) = (world.rank() as usize, world.size() as usize, exchange.count());
    let step = (CHUNK / size_of::<T>()).div_ceil(size);
    let add_up = |rows: &[T], sums: &mut [T]| {
        let mut rows = rows.chunks(sums.len().max(1));
        sums.copy_from_slice(rows.next().unwrap_or_default());
        rows.for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum = add(*sum, x)));
    };
    if exchange.kind() == Kind::ReduceScatter {
        // SAFETY: the source has a row for each rank.
        let (source, target) = unsafe { ends::<T>(exchange, [len * size, len]) };
        for (start, sums) in (0..).step_by(step).zip(target.chunks_mut(step)) {
            let sent = Vec::from_iter(source.chunks(len).map(|row| &row[start..][..sums.len()]));
            let mut rows = vec![T::default(); sums.len() * size];
            world.all_to_all_into(&sent.concat()[..], &mut rows[..]);
            add_up(&rows, sums);
        }
        return;
    }
    // SAFETY: both have `len` elements.
    let (source, target) = unsafe { ends::<T>(exchange, [len, len]) };
    let longest = step.min(len.div_ceil(size));
    let (mut rows, mut sums) = (vec![T::default(); longest * size], vec![T::default(); longest]);
    for (source, target) in source.chunks(step * size).zip(target.chunks_mut(step * size)) {
        let start = |rank: usize| (source.len().div_ceil(size) * rank).min(source.len()) as i32;
        let starts = Vec::from_iter((0..size).map(start));
        let counts = Vec::from_iter((0..size).map(|rank| start(rank + 1) - start(rank)));
        let own = counts[rank];
        let (rows, sums) = (&mut rows[..own as usize * size], &mut sums[..own as usize]);
        let row_starts = Vec::from_iter((0..size as i32).map(|rank| rank * own));
        world.all_to_all_varcount_into(
            &Partition::new(source, &counts[..], &starts[..]),
            &mut PartitionMut::new(rows, vec![own; size], row_starts),
        );
        add_up(rows, sums);
        world.all_gather_varcount_into(sums, &mut PartitionMut::new(target, counts, starts));
    }
}
