//! Tests of the public API's behaviour. Each op's own values and derivatives are checked in
//! `stress-tests`.

mod autocast;
mod autograd;
mod checkpoint;
mod collectives;
mod custom;
mod data;
mod errors;
mod fast_paths;
mod files;
mod fixtures;
mod handles;
mod layers;
mod layers_cache;
mod layers_use;
mod modules;
mod optimizers;
mod optimizers_state;
mod parallel;
mod parallel_order;
mod parallel_training;
mod pitfalls;
mod pytorch_edges;
mod scaling;
mod schedules;
mod transforms;
