//! Finding cuBLAS, and its entry points.

use std::ffi::{c_int, c_void};

use cudarc::cublas::sys::{
    cublasComputeType_t as Compute, cublasGemmAlgo_t as Algorithm, cublasHandle_t as Handle,
    cublasMath_t, cublasOperation_t as Op, cublasStatus_t as Status, cudaDataType_t as Type,
};

use super::release::{self, ByRelease};
use super::{Missing, Release, Wanted, entry_points};

type In = *const c_void;
type Out = *mut c_void;

entry_points! {
    /// A verified cuBLAS.
    Cublas:
    create = "cublasCreate_v2"(*mut Handle) -> Status;
    set_stream = "cublasSetStream_v2"(Handle, *mut c_void) -> Status;
    set_math_mode = "cublasSetMathMode"(Handle, cublasMath_t) -> Status;
    gemm = "cublasGemmEx"(
        Handle, Op, Op, c_int, c_int, c_int,
        In, In, Type, c_int, In, Type, c_int,
        In, Out, Type, c_int, Compute, Algorithm
    ) -> Status;
    gemm_batched = "cublasGemmStridedBatchedEx"(
        Handle, Op, Op, c_int, c_int, c_int,
        In, In, Type, c_int, i64, In, Type, c_int, i64,
        In, Out, Type, c_int, i64, c_int, Compute, Algorithm
    ) -> Status;
}

/// The cuBLAS that serves GPUs of this release.
pub fn api(release: Release) -> Result<&'static Cublas, Missing> {
    static FOUND: ByRelease<Cublas> = ByRelease::new();
    FOUND.get(release, find)
}

pub(super) fn advice(major: u32) -> String {
    release::advice(major, "nvidia-cublas", "libcublas")
}

fn find(release: Release) -> Result<Cublas, Missing> {
    let files = |major| match cfg!(windows) {
        true => vec![format!("cublas64_{major}.dll")],
        false => vec![format!("libcublasLt.so.{major}"), format!("libcublas.so.{major}")],
    };
    let wanted = Wanted { title: "cuBLAS (libcublas)", advice: advice(release.major()) };
    Cublas::bind(&wanted.open_for(release, files)?)
}
