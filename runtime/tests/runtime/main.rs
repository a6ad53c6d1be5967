//! Tests of the runtime alone, on the small back end in `backend`.

mod backend;
mod ops;

mod checks;
mod commit;
mod donation;
mod failure;
mod memory;
mod process;
mod promotion;
mod run_ahead;
mod transfer;
mod views;
