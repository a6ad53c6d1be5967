//! Attention as the graphs that cuDNN recognises and replaces with its flash kernels.
//!
//! It matches patterns, so steps that look needless are not: the product with one, the order of
//! operands, and the types of virtual tensors are all as NVIDIA's own front end has them. Going
//! backward, the gradient of the queries is one product with no `f32` accumulator in memory, which is
//! the form that has a deterministic engine.

use cantus_runtime::op::Direction;
use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::*;

use super::descriptor::Outcome;
use super::graph::{Graph, Tensor, data_type};
use crate::driver::load::cudnn::Api;
use crate::launcher::{Geometry, KEY_TILE, Problem, Routine};

/// From this version on a hidden score is minus infinity, and before it the lowest number.
const MASKS_WITH_INFINITY: usize = 91_000;

/// Whether this is attention that cuDNN would plan, and then get wrong.
pub fn has_known_fault(api: &Api, architecture: u32, problem: &Problem) -> bool {
    let Routine::Attention { causal, direction, .. } = problem.routine else { return false };
    // SAFETY: it has no arguments.
    let version = unsafe { (api.version)() };
    // NVIDIA's front end refuses 9.10.0 and 9.10.1 altogether.
    let is_withdrawn = matches!(version, 91_000 | 91_001);
    let last_keys = problem.tensors[1].shape[2] % KEY_TILE;
    // Up to 9.15.0 it hides the rest of the last tile with a padding mask, which our graphs lack.
    let needs_mask = version <= 91_500 && last_keys != 0;
    // The gradient of a query is NaN if all its scores are below -88.
    let overflows = architecture == 90 && !causal && last_keys == 64;
    is_withdrawn || (direction == Direction::Backward && (needs_mask || overflows))
}

pub fn describe(
    graph: &mut Graph,
    problem: &Problem,
    scale: f32,
    causal: bool,
    direction: Direction,
) -> Outcome<()> {
    let (half, [q, k, v]) = (data_type(problem.dtype), [0, 1, 2].map(|i| problem.tensors[i]));
    let [batch, heads, queries, _] = q.shape;
    let y = Geometry::by_position([batch, heads, queries, v.shape[3]]);
    let by_query = Geometry::packed([batch, heads, queries, 1]);
    let queries = graph.given(q, half)?;
    let keys = graph.given(k.transposed(), half)?;
    let values =
        graph.given(if direction == Direction::Forward { v } else { v.transposed() }, half)?;
    let (output, stats) = (graph.given(y, half)?, graph.given(by_query, CUDNN_DATA_FLOAT)?);
    let tensors = [&queries, &keys, &values, &output, &stats];
    if direction == Direction::Forward {
        return forward(graph, tensors, scale, causal);
    }
    let gradients =
        [y, q, k, v].into_iter().map(|x| graph.given(Geometry::by_position(x.shape), half));
    let gradients = gradients.collect::<Outcome<Vec<_>>>()?;
    let sums = graph.given(by_query, CUDNN_DATA_FLOAT)?;
    backward(graph, tensors, [0, 1, 2, 3].map(|i| &gradients[i]), &sums, scale, causal)
}

fn forward(
    graph: &mut Graph,
    [q, k, v, y, stats]: [&Tensor; 5],
    scale: f32,
    causal: bool,
) -> Outcome<()> {
    let (products, scale) = (graph.product(q, k, CUDNN_DATA_FLOAT)?, graph.scalar(scale)?);
    let scores = graph.map(CUDNN_POINTWISE_MUL, &[&products, &scale])?;
    let scores = if causal { masked(graph, &scores)? } else { scores };
    let peak = graph.temporary(stats.geometry, CUDNN_DATA_FLOAT)?;
    graph.reduce_into(CUDNN_REDUCE_TENSOR_MAX, &scores, &peak)?;
    let shifted = graph.map(CUDNN_POINTWISE_SUB, &[&scores, &peak])?;
    let powers = graph.map(CUDNN_POINTWISE_EXP, &[&shifted])?;
    let total = graph.temporary(stats.geometry, CUDNN_DATA_FLOAT)?;
    graph.reduce_into(CUDNN_REDUCE_TENSOR_ADD, &powers, &total)?;
    let log_total = graph.map(CUDNN_POINTWISE_LOG, &[&total])?;
    graph.map_into(CUDNN_POINTWISE_ADD, &[&peak, &log_total], stats)?;
    let weights = graph.temporary(powers.geometry, q.dtype)?;
    graph.map_into(CUDNN_POINTWISE_DIV, &[&powers, &total], &weights)?;
    graph.product_into(&weights, v, y)
}

fn backward(
    graph: &mut Graph,
    [q, k, v, y, stats]: [&Tensor; 5],
    [dy, dq, dk, dv]: [&Tensor; 4],
    sums: &Tensor,
    scale: f32,
    causal: bool,
) -> Outcome<()> {
    let (one, scale) = (graph.scalar(1.0)?, graph.scalar(scale)?);
    let terms = graph.map(CUDNN_POINTWISE_MUL, &[dy, y])?;
    let total = graph.temporary(sums.geometry, CUDNN_DATA_FLOAT)?;
    graph.reduce_into(CUDNN_REDUCE_TENSOR_ADD, &terms, &total)?;
    graph.map_into(CUDNN_POINTWISE_MUL, &[&total, &one], sums)?;

    let products = graph.product(q, k, CUDNN_DATA_FLOAT)?;
    let scores = graph.map(CUDNN_POINTWISE_MUL, &[&products, &scale])?;
    let shifted = graph.map(CUDNN_POINTWISE_SUB, &[&scores, stats])?;
    let shifted = if causal { masked(graph, &shifted)? } else { shifted };
    let weights = graph.map(CUDNN_POINTWISE_EXP, &[&shifted])?;
    sum_over_queries(graph, &weights, dy, dv)?;

    let of_weights = graph.product(dy, v, CUDNN_DATA_FLOAT)?;
    let centred = graph.map(CUDNN_POINTWISE_SUB, &[&of_weights, sums])?;
    let of_scores = graph.map(CUDNN_POINTWISE_MUL, &[&centred, &weights])?;
    let of_products = graph.map(CUDNN_POINTWISE_MUL, &[&of_scores, &scale])?;
    sum_over_queries(graph, &of_products, q, dk)?;
    let keys = graph.transposed(k, CUDNN_DATA_FLOAT)?;
    graph.product_into(&of_products, &keys, dq)
}

/// `output = factorsᵀ · x`, summed over the heads that share one of its own.
fn sum_over_queries(
    graph: &mut Graph,
    factors: &Tensor,
    x: &Tensor,
    output: &Tensor,
) -> Outcome<()> {
    let by_key = graph.transposed(factors, x.dtype)?;
    if output.geometry.shape[1] == x.geometry.shape[1] {
        return graph.product_into(&by_key, x, output);
    }
    let by_head = graph.product(&by_key, x, x.dtype)?;
    graph.reduce_into(CUDNN_REDUCE_TENSOR_ADD, &by_head, output)
}

/// Hides from each query the keys after its own position.
fn masked(graph: &mut Graph, scores: &Tensor) -> Outcome<Tensor> {
    let (query, key) = (graph.positions(scores, 2)?, graph.positions(scores, 3)?);
    let is_visible = graph.temporary(scores.geometry, CUDNN_DATA_BOOLEAN)?;
    graph.map_into(CUDNN_POINTWISE_CMP_GE, &[&query, &key], &is_visible)?;
    // SAFETY: it has no arguments.
    let version = unsafe { (graph.api.version)() };
    let hidden =
        graph.scalar(if version < MASKS_WITH_INFINITY { f32::MIN } else { f32::NEG_INFINITY })?;
    graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, &hidden, &is_visible])
}
