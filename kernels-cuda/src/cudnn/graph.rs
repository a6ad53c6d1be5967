//! Describes a computation to cuDNN, as operations on tensors of four axes.

use cantus_runtime::DType;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};

use super::convolution;
use super::descriptor::{Descriptor, Outcome, Value};
use crate::driver::load::cudnn::Api;
use crate::launcher::{Geometry, Problem, Routine};

const ALIGNMENT: usize = 16;

#[derive(Clone)]
pub struct Tensor {
    pub descriptor: Descriptor,
}

/// The tensors in memory are numbered from one, in the order of the problem's.
pub struct Graph {
    pub api: &'static Api,
    pub operations: Vec<Descriptor>,
    problem: Problem,
}

pub fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        DType::F32 => CUDNN_DATA_FLOAT,
        DType::F64 => CUDNN_DATA_DOUBLE,
        _ => unreachable!("a problem has a floating-point dtype"),
    }
}

impl Graph {
    /// It needs no GPU.
    pub fn of(api: &'static Api, problem: &Problem) -> Outcome<Self> {
        let mut graph = Self { api, operations: Vec::new(), problem: problem.clone() };
        match problem.routine {
            Routine::Convolution(form) => convolution::describe(&mut graph, form, problem.dtype)?,
        }
        Ok(graph)
    }

    /// The problem's tensor at this position.
    pub fn given(&self, position: usize) -> Outcome<Tensor> {
        self.tensor(position + 1, self.problem.tensors[position], data_type(self.problem.dtype))
    }

    fn tensor(&self, id: usize, geometry: Geometry, dtype: DataType) -> Outcome<Tensor> {
        let attributes = [
            (CUDNN_ATTR_TENSOR_DATA_TYPE, Value::DataType(dtype)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Counts(&geometry.shape)),
            (CUDNN_ATTR_TENSOR_STRIDES, Value::Counts(&geometry.strides)),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Counts(&[id])),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Counts(&[ALIGNMENT])),
        ];
        let descriptor = Descriptor::new(self.api, CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)?;
        Ok(Tensor { descriptor })
    }

    pub fn push(&mut self, kind: Kind, attributes: &[(Name, Value<'_>)]) -> Outcome<()> {
        self.operations.push(Descriptor::new(self.api, kind, attributes)?);
        Ok(())
    }
}
