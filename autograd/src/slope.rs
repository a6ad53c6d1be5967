//! How a loss depends on some of the values that it was computed from.

use cantus_runtime::op::{Arg, Reduction, ScalarOp};
use cantus_runtime::{Op, Result};
use rustc_hash::FxHashSet;

use crate::backward::key;
use crate::node::Source;
use crate::{Node, Pass, Primitive, Value, topological_order};

/// How a root changes with one node of its graph.
pub enum Slope {
    /// It does not depend on it.
    Absent,
    /// It is the node times a factor that has no gradient, plus terms that do not depend on the node.
    /// This is the node's cotangent.
    Constant(Value),
    /// Any other way.
    Varying,
}

/// The slope of `root` by each of `nodes`, given its own cotangent. The graph keeps its saved values.
pub fn slopes(root: &Node, cotangent: Value, nodes: &[&Node]) -> Result<Vec<Slope>> {
    let targets: FxHashSet<_> = nodes.iter().map(|node| key(node)).collect();
    let (mut between, mut reached) = (topological_order([root]), FxHashSet::default());
    between.retain(|&node| {
        let depends = || node.inputs().any(|input| reached.contains(&key(input)));
        (targets.contains(&key(node)) || depends()) && reached.insert(key(node))
    });
    let mut varying = FxHashSet::default();
    for &node in between.iter().rev() {
        if varying.contains(&key(node)) || targets.contains(&key(node)) || !is_linear(node) {
            varying.extend(node.inputs().map(key));
        }
    }
    let is_wanted = |node: &Node| reached.contains(&key(node)) && !varying.contains(&key(node));
    between.retain(|node| is_wanted(node) && !targets.contains(&key(node)));
    let pass = Pass { retain: true, only: None };
    let mut sums = pass.pull(&between, vec![(root, cotangent)], is_wanted, &mut |_, _| Ok(()))?;
    let slope = |node: &&Node| match sums.remove(&key(node)) {
        Some(sum) => sum.total(node.spec()).map(Slope::Constant),
        None if reached.contains(&key(node)) => Ok(Slope::Varying),
        None => Ok(Slope::Absent),
    };
    nodes.iter().map(slope).collect()
}

/// Whether it is linear in its tracked inputs, taken together.
fn is_linear(node: &Node) -> bool {
    let Source::Applied(primitive) = &node.source else { return false };
    match primitive {
        Primitive::View(_) | Primitive::Transfer(_) => true,
        Primitive::Op(Op::Copy | Op::Place(_) | Op::Reduce(Reduction::Sum, _)) => true,
        Primitive::Op(Op::Map(program)) => program.single_step().is_some_and(|step| {
            use ScalarOp::{Add, Cast, Div, Mul, Neg, Select, Sub};
            match step.op {
                Add | Sub | Neg | Select | Cast(_) => true,
                Mul => node.inputs().count() == 1,
                Div => {
                    let is_numerator = matches!(step.args()[0], Arg::Input(0));
                    is_numerator && node.edges[0].is_some() && node.inputs().count() == 1
                }
                _ => false,
            }
        }),
        _ => false,
    }
}
