//! Looking at what reverse mode has recorded.

use std::collections::HashMap;
use std::fmt::Write;
use std::panic::Location;

use cantus_autograd::topological_order;

use crate::{DType, Device, GradId, Result, Tensor};

/// A snapshot of how a tensor was computed from its parameters and leaves.
#[derive(Clone, Debug)]
pub struct Graph {
    nodes: Vec<Node>,
}

/// One primitive, or one leaf. A composed op such as `softmax` is several nodes with one name and site.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// The op that was called.
    pub op: &'static str,
    /// The primitive, unless this is a leaf.
    pub primitive: Option<&'static str>,
    /// Whose gradient ends here, if this is a leaf.
    pub leaf: Option<GradId>,
    /// Where the op was called.
    pub location: &'static Location<'static>,
    /// The shape of its value.
    pub shape: Vec<usize>,
    /// The dtype of its value.
    pub dtype: DType,
    /// The device of its value.
    pub device: Device,
    /// The positions of its tracked inputs among the graph's nodes.
    pub inputs: Vec<usize>,
}

impl Tensor {
    /// The recorded graph behind this tensor, which is empty if it is not tracked.
    ///
    /// ```
    /// # use cantus::prelude::*;
    /// let graph = Tensor::from(1.0).requires_grad().sin().graph()?;
    /// let ops: Vec<_> = graph.nodes().iter().map(|node| node.op).collect();
    /// assert_eq!(ops, ["requires_grad", "sin"]);
    /// assert!(graph.to_dot().contains("n0 -> n1"));
    /// # Ok::<(), cantus::Error>(())
    /// ```
    pub fn graph(&self) -> Result<Graph> {
        let value = self.valid()?.value();
        let order = topological_order(value.node().map(|node| &**node));
        let positions: HashMap<_, _> =
            order.iter().map(|&node| std::ptr::from_ref(node)).zip(0..).collect();
        let describe = |node: &&cantus_autograd::Node| Node {
            op: node.call().name,
            primitive: node.primitive(),
            leaf: node.leaf().map(GradId),
            location: node.call().site,
            shape: node.spec().shape.to_vec(),
            dtype: node.spec().dtype,
            device: Device(node.spec().device),
            inputs: node.inputs().map(|input| positions[&std::ptr::from_ref(input)]).collect(),
        };
        Ok(Graph { nodes: order.iter().map(describe).collect() })
    }
}

impl Graph {
    /// The nodes, each after its inputs. The last is the tensor itself.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The graph in Graphviz's DOT language, for `dot -Tsvg`.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph {\n    node [shape=box];\n");
        for (position, node) in self.nodes.iter().enumerate() {
            let title = match node.primitive {
                Some(primitive) if primitive != node.op => format!("{}: {primitive}", node.op),
                _ => node.op.to_owned(),
            };
            let label = format!(
                "{title}\n{}{:?} on {}\n{}",
                node.dtype, node.shape, node.device, node.location
            );
            let style = if node.leaf.is_some() { ", style=filled" } else { "" };
            let _ = writeln!(dot, "    n{position} [label=\"{}\"{style}];", quoted(&label));
            for input in &node.inputs {
                let _ = writeln!(dot, "    n{input} -> n{position};");
            }
        }
        dot + "}\n"
    }
}

/// Keeps any name or path plain text inside a label. Graphviz stops at a NUL, and copies other control
/// characters into an SVG that is then not XML.
fn quoted(text: &str) -> String {
    let escaped = |letter: char| match letter {
        '\n' => "\\n".to_owned(),
        '&' => "&amp;".to_owned(),
        '\\' | '"' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\{}", letter.escape_default()),
        _ => letter.to_string(),
    };
    text.chars().map(escaped).collect()
}
