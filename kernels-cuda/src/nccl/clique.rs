//! The communicators of one group, as far as they lie in this process.
//!
//! Each has a stream of its own, so collectives run beside kernels. Every method but `abort` belongs on
//! NCCL's thread, and returns only when its work on the GPUs has ended.

use std::ffi::c_int;

use cantus_runtime::collective::{Kind, Place};
use cantus_runtime::{DType, Result, ensure};

use super::library::{Comm, Nccl, SUM, UniqueId, elements};
use crate::driver::{Context, Stream, launch_together};
use crate::open::with_room;

struct Member {
    context: Context,
    stream: Stream,
    comm: Comm,
}

pub struct Clique {
    nccl: &'static Nccl,
    members: Vec<Member>,
    /// The rank of the first member, and how many there are in all processes.
    first: usize,
    size: usize,
}

// SAFETY: the driver synchronises calls on a stream, and NCCL lets any thread abort a communicator.
unsafe impl Sync for Clique {}

impl Clique {
    /// Distinct GPUs of this process.
    pub fn local(nccl: &'static Nccl, contexts: &[Context]) -> Result<Self> {
        let ordinals: Vec<c_int> = contexts.iter().map(Context::ordinal).collect();
        let mut comms = vec![Comm(0); contexts.len()];
        // SAFETY: both lists have that many entries.
        let result =
            unsafe { (nccl.init_all)(comms.as_mut_ptr(), comms.len() as c_int, ordinals.as_ptr()) };
        nccl.check("start", result)?;
        Self::of(nccl, contexts, comms, 0, contexts.len())
    }

    /// One GPU in each process.
    pub fn across(
        nccl: &'static Nccl,
        context: Context,
        place: Place,
        id: UniqueId,
    ) -> Result<Self> {
        context.bind()?;
        let (mut comm, size, rank) = (Comm(0), place.size as c_int, place.rank as c_int);
        // SAFETY: it writes one handle, for the GPU whose context is current.
        nccl.check("start", unsafe { (nccl.init_rank)(&mut comm, size, id, rank) })?;
        Self::of(nccl, &[context], vec![comm], place.rank, place.size)
    }

    /// Runs a collective.
    ///
    /// # Safety
    /// Each member's source and target lie on its GPU, have the sizes that `kind` and `count` imply, and
    /// are written by nothing else. After an error they stay alive for good.
    pub unsafe fn run(
        &self,
        kind: Kind,
        dtype: DType,
        count: usize,
        ends: &[[usize; 2]],
    ) -> Result<()> {
        let (nccl, (dtype, count)) = (self.nccl, elements(dtype, count));
        let launch = |(member, &[from, to]): (&Member, &[usize; 2])| {
            let (comm, stream) = (member.comm, member.stream.raw());
            member.context.bind()?;
            // SAFETY: the caller's promise.
            let result = unsafe {
                match kind {
                    Kind::AllReduce => (nccl.all_reduce)(from, to, count, dtype, SUM, comm, stream),
                    Kind::Broadcast(root) => {
                        (nccl.broadcast)(from, to, count, dtype, root as c_int, comm, stream)
                    }
                    Kind::AllGather => (nccl.all_gather)(from, to, count, dtype, comm, stream),
                    Kind::ReduceScatter => {
                        (nccl.reduce_scatter)(from, to, count, dtype, SUM, comm, stream)
                    }
                }
            };
            nccl.check(kind.name(), result)
        };
        // SAFETY: it has no arguments. One thread may drive several GPUs only within a group.
        nccl.check(kind.name(), unsafe { (nccl.group_start)() })?;
        let launched = self.members.iter().zip(ends).try_for_each(launch);
        // SAFETY: it closes the group that was opened above.
        let end = || nccl.check(kind.name(), unsafe { (nccl.group_end)() });
        launched.and(if self.members.len() > 1 { launch_together(end) } else { end() })?;
        self.members.iter().try_for_each(Member::finish)
    }

    /// Ends its kernels, which would otherwise wait for ever for a member that has gone.
    ///
    /// # Safety
    /// It is called once, and no collective is started afterwards.
    pub unsafe fn abort(&self) {
        for member in &self.members {
            // SAFETY: the caller's promise.
            let _ = member.context.enter(|| Ok(unsafe { (self.nccl.abort)(member.comm) }));
        }
    }

    fn of(
        nccl: &'static Nccl,
        contexts: &[Context],
        comms: Vec<Comm>,
        first: usize,
        size: usize,
    ) -> Result<Self> {
        let member =
            |(&context, comm)| Ok(Member { context, stream: Stream::new(&context)?, comm });
        let members = contexts.iter().zip(comms).map(member).collect::<Result<_>>()?;
        Ok(Self { nccl, members, first, size })
    }

    /// Has the members add up their numbers. Faulty
    /// links between GPUs tend to give wrong sums rather than errors. After one, the few bytes
    /// used here are left to whatever may still write them.
    pub fn check(&self) -> Result<()> {
        let Self { first, size, .. } = *self;
        const COUNT: usize = 64;
        const BYTES: usize = size_of::<[i64; COUNT]>();
        let numbers =
            |factor: usize| std::array::from_fn::<_, COUNT, _>(|i| ((i + 1) * factor) as i64);
        let mut ends = Vec::new();
        for (rank, member) in (first..).zip(&self.members) {
            let block = with_room(|| member.context.allocate_device(BYTES))?;
            let own = numbers(rank + 1);
            member.context.bind()?;
            // SAFETY: both have `BYTES`, and the copy has ended before `own` is dropped.
            unsafe { member.stream.upload(own.as_ptr().cast(), block, BYTES) }?;
            member.finish()?;
            ends.push([block as usize; 2]);
        }
        // SAFETY: each block has `COUNT` numbers. NCCL can reduce in place.
        unsafe { self.run(Kind::AllReduce, DType::I64, COUNT, &ends) }?;
        for (member, [block, _]) in self.members.iter().zip(ends) {
            let mut sums = [0i64; COUNT];
            member.context.bind()?;
            // SAFETY: as for the upload.
            unsafe { member.stream.download(block as u64, sums.as_mut_ptr().cast(), BYTES) }?;
            member.finish()?;
            let is_right = sums == numbers(size * (size + 1) / 2);
            ensure!(is_right, Collective, "NCCL's all-reduce gave a wrong sum");
            // SAFETY: all work on it has ended.
            unsafe { member.context.free_device(block as u64) };
        }
        Ok(())
    }
}

impl Member {
    fn finish(&self) -> Result<()> {
        self.context.bind()?;
        self.stream.record()?.wait()
    }
}
