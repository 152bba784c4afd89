//! The embedding lookup, in one launch that reads its IDs on the device: `kernels/dequantize.h`
//! for a quantized weight, and `kernels/entry/float_embedding.h` for one of floats.

use candle_core::{DType, Result, Shape, Tensor};

use super::super::check_ids;
use super::{COPY_THREADS, DeviceWeight, only_on_a_gpu};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::interface::{
    DequantizeBuffers, DequantizeParams, FloatEmbeddingParams, OCTET, TiledWeight,
};
use crate::backend::gpu::{Grid, Plan, View, kernel};
use crate::backend::{self, Allocating, One, Operator, operands};

/// Returns the weight's rows at `ids`, as `[ids.., inputs]` of `dtype`. An ID past the last row
/// gives a row of NaN.
pub(crate) fn quantized_embedding(
    weight: &DeviceWeight,
    ids: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let dims = [weight.outputs(), weight.inputs()];
    Embedding { tiled: Some(weight.layout), dims, dtype }.run(&weight.tiles, ids)
}

/// [`quantized_embedding`] for a matrix of floats.
pub(crate) fn float_embedding(weight: &Tensor, ids: &Tensor, dtype: DType) -> Result<Tensor> {
    Embedding { tiled: None, dims: weight.dims2()?.into(), dtype }.run(&weight.contiguous()?, ids)
}

operands! {
    /// Both are contiguous. A weight of floats may have no rows.
    struct Inputs<T> {
        weight: T,
        ids: T,
    }
}

struct Embedding {
    /// The layout of the weight's tiles, unless it is a matrix of floats.
    tiled: Option<TiledWeight>,
    dims: [usize; 2],
    dtype: DType,
}

impl Embedding {
    /// `weight` is the one that `self` describes.
    fn run(&self, weight: &Tensor, ids: &Tensor) -> Result<Tensor> {
        check_ids(ids, self.dims[1], weight.device())?;
        // SAFETY: `check_ids` found U32 on the weight's device, and both are contiguous.
        unsafe { backend::allocate(self, Inputs { weight, ids: &ids.contiguous()? }) }
    }
}

// SAFETY: a thread reads one ID, reads that row only if the weight has it, and writes its own
// elements of the result.
unsafe impl Operator for Embedding {
    type Outputs = One;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "QuantizedLinear::embedding"
    }

    unsafe fn cpu(&self, _: Output<'_>, _: Inputs<Input<'_>>) -> Result<()> {
        Err(only_on_a_gpu(self.name()))
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, inputs: Inputs<View<'_>>) -> Result<()> {
        let Inputs { weight, ids } = inputs;
        let elements = out.layout.shape().elem_count();
        let rows = ids.layout.shape().elem_count() as u64;
        let (ids_start, format) = (ids.layout.start_offset() as u64, out.format()?.code());
        let buffers = DequantizeBuffers { out: out.buffer, weight: weight.buffer, ids: ids.buffer };
        if let Some(weight) = self.tiled {
            let params = DequantizeParams { weight, rows, start: ids_start, format };
            let grid = Grid::covering(elements / OCTET, COPY_THREADS);
            return plan.launch(kernel!("dequantize_embedding"), grid, params, buffers);
        }
        let params = FloatEmbeddingParams {
            weight_start: weight.layout.start_offset() as u64,
            weight_format: weight.format()?.code(),
            outputs: self.dims[0] as u64,
            inputs: self.dims[1] as u64,
            rows,
            ids_start,
            format,
        };
        let grid = Grid::covering(elements, COPY_THREADS);
        plan.launch(kernel!("float_embedding"), grid, params, buffers)
    }
}

// SAFETY: every element has a thread that stores it, whatever its ID, and none loads from the
// result.
unsafe impl Allocating for Embedding {
    fn result(&self, Inputs { ids, .. }: &Inputs<&Tensor>) -> (Shape, DType) {
        ([ids.dims(), &self.dims[1..]].concat().into(), self.dtype)
    }
}
