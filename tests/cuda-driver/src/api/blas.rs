//! As much of cuBLAS and cuRAND as candle needs to open a device and multiply matrices.

use super::*;
use crate::alu::round::{Rounding, narrow, widen};
use crate::memory::{OFFSET_MASK, Span};
use crate::ptx::Type;

const CUBLAS_EXECUTION_FAILED: Status = 13;
const CUBLAS_NOT_SUPPORTED: Status = 15;
const CURAND_LAUNCH_FAILURE: Status = 201;

giving!(Handle = HANDLE => cublasCreate_v2 curandCreateGenerator);
returning!(SUCCESS =>
    cublasDestroy_v2 cublasSetStream_v2 curandDestroyGenerator curandSetGeneratorOffset
    curandSetPseudoRandomGeneratorSeed curandSetStream
);
returning!(CUBLAS_NOT_SUPPORTED => cublasDgemmStridedBatched cublasSgemmStridedBatched);
returning!(CURAND_LAUNCH_FAILURE =>
    curandGenerateNormal curandGenerateNormalDouble curandGenerateUniform curandGenerateUniformDouble
);

struct Matrix {
    span: Span,
    ty: Type,
    start: usize,
    /// In elements: to the next matrix, row and column.
    strides: [usize; 3],
}

impl Matrix {
    fn new(
        address: u64,
        ty: Type,
        leading: i32,
        stride: i64,
        transposed: bool,
    ) -> Result<Self, Fault> {
        let (row, column) = if transposed { (leading as usize, 1) } else { (1, leading as usize) };
        let start = (address & OFFSET_MASK) as usize;
        Ok(Self {
            span: Span::around(address)?,
            ty,
            start,
            strides: [stride as usize, row, column],
        })
    }

    fn offset(&self, at: [usize; 3]) -> usize {
        self.start + self.ty.bytes() * (0..3).map(|i| at[i] * self.strides[i]).sum::<usize>()
    }

    fn get(&self, at: [usize; 3]) -> Result<f32, Fault> {
        let (mut bytes, len) = ([0; 8], self.ty.bytes());
        let from = self.span.readable(self.offset(at), len)?;
        // SAFETY: `readable` has checked the range.
        unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(from, len) };
        Ok(widen(self.ty, u64::from_le_bytes(bytes)) as f32)
    }

    fn set(&self, at: [usize; 3], value: f32) -> Result<(), Fault> {
        let bytes = narrow(self.ty, Rounding::Nearest, value.into()).to_le_bytes();
        let to = self.span.writable(self.offset(at), self.ty.bytes())?;
        // SAFETY: `writable` has checked the range.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), self.ty.bytes()) };
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cublasGemmStridedBatchedEx(
    _handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f32,
    a: u64,
    a_type: u32,
    lda: i32,
    stride_a: i64,
    b: u64,
    b_type: u32,
    ldb: i32,
    stride_b: i64,
    beta: *const f32,
    c: u64,
    c_type: u32,
    ldc: i32,
    stride_c: i64,
    batches: i32,
    compute_type: u32,
    _algorithm: i32,
) -> Status {
    const COMPUTE_32F: u32 = 68;
    let ty = match a_type {
        _ if compute_type != COMPUTE_32F || [b_type, c_type] != [a_type; 2] => {
            return CUBLAS_NOT_SUPPORTED;
        }
        0 => Type::F32,
        2 => Type::F16,
        14 => Type::Bf16,
        _ => return CUBLAS_NOT_SUPPORTED,
    };
    // SAFETY: with this compute type, the caller gives an f32 for each.
    let (alpha, beta) = unsafe { (*alpha, *beta) };
    let [m, n, k, batches] = [m, n, k, batches].map(|size| size as usize);
    count(Counter::Gemms, 1);
    let multiply = move || {
        let a = Matrix::new(a, ty, lda, stride_a, transpose_a != 0)?;
        let b = Matrix::new(b, ty, ldb, stride_b, transpose_b != 0)?;
        let c = Matrix::new(c, ty, ldc, stride_c, false)?;
        for batch in 0..batches {
            let rows =
                (0..m * k).map(|i| a.get([batch, i / k, i % k])).collect::<Result<Vec<_>, _>>()?;
            for j in 0..n {
                let column = (0..k).map(|i| b.get([batch, i, j])).collect::<Result<Vec<_>, _>>()?;
                for i in 0..m {
                    let dot: f32 = rows[i * k..][..k].iter().zip(&column).map(|(a, b)| a * b).sum();
                    let old = if beta == 0.0 { 0.0 } else { c.get([batch, i, j])? };
                    c.set([batch, i, j], alpha * dot + beta * old)?;
                }
            }
        }
        Ok(())
    };
    match enqueue(move || multiply().map_err(|fault: Fault| fault.within("gemm"))) {
        SUCCESS => SUCCESS,
        _ => CUBLAS_EXECUTION_FAILED,
    }
}
