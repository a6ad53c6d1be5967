//! The loop of a communication thread: every job runs, in the order of posting, with its number.
//!
//! A collective pairs with those of other processes by position alone. So unlike an actor, this loop
//! lets no job overtake another, and skips none whose input has failed. Waiting for the oldest job
//! cannot deadlock, since it depends only on jobs that were posted before it.

use super::actor::Job;
use super::mailbox::{Load, Mail, Mailbox, Sleep};

/// Serves `mailbox` until it is closed. `run` gets each job, numbered from zero, once all of its
/// inputs are filled.
pub fn run_in_order<J: Job>(mailbox: &Mailbox<J>, mut run: impl FnMut(u64, J)) {
    let (mut mail, mut finished, mut number) = (Mail::new(), Load::default(), 0);
    loop {
        let sleep = if mail.jobs.is_empty() { Sleep::UntilNews } else { Sleep::Never };
        if !mailbox.collect(std::mem::take(&mut finished), &mut mail, sleep) {
            return;
        }
        let Some(job) = mail.jobs.pop_front() else { continue };
        job.inputs().for_each(|input| _ = input.wait());
        finished.add_job(job.bytes());
        run(number, job);
        number += 1;
    }
}
