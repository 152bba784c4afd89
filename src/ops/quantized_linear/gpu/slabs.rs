//! The product with many rows. Each slab of a weight is dequantized to the dtype of `x`
//! (`kernels/dequantize.h`), multiplied by candle, and freed. Then the slabs' products are joined,
//! and the bias is added (`kernels/entry/join_slab.h`).

use std::ops::Range;

use candle_core::{DType, Result, Shape, Tensor};

use super::{COPY_THREADS, DeviceWeight, only_on_a_gpu, result_of};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::interface::{
    DequantizeBuffers, DequantizeParams, JoinSlabBuffers, JoinSlabParams, OCTET, PACK, TILE_OUTPUTS,
};
use crate::backend::gpu::{Grid, Plan, View, kernel};
use crate::backend::{self, Allocating, Many, One, Operator};

/// A slab has about this many weights at most, which is 64 MiB of halves.
const SLAB_WEIGHTS: usize = 32 << 20;
/// More rows than this would give a matrix product no more speed.
const MAX_SLAB_ROWS: usize = 8192;
/// The vendors' matrix products work in tiles whose sides divide this.
const SLAB_ROWS_MULTIPLE: usize = 256;

/// Consecutive rows of a weight, of which the first is the first of a tile.
struct Slab<'a> {
    weight: &'a DeviceWeight,
    rows: Range<usize>,
    dtype: DType,
}

fn slabs_of(weight: &DeviceWeight, dtype: DType) -> impl Iterator<Item = Slab<'_>> {
    let len = match (SLAB_WEIGHTS / weight.inputs()).min(MAX_SLAB_ROWS) {
        rows @ SLAB_ROWS_MULTIPLE.. => rows - rows % SLAB_ROWS_MULTIPLE,
        rows => rows.max(1).next_multiple_of(TILE_OUTPUTS),
    };
    let outputs = weight.outputs();
    let slab = move |start| Slab { weight, rows: start..outputs.min(start + len), dtype };
    (0..outputs).step_by(len).map(slab)
}

/// # Safety
/// `x` is a float tensor that is not empty, on the weights' device and with their number of inputs.
pub(super) unsafe fn multiply(x: &Tensor, weights: &[DeviceWeight]) -> Result<Tensor> {
    let rows = x.reshape(((), weights[0].inputs()))?;
    let slabs = Vec::from_iter(weights.iter().flat_map(|weight| slabs_of(weight, x.dtype())));
    let products = slabs.iter().map(|slab| {
        // SAFETY: the operator's input is its own weight's tiles.
        let unpacked = unsafe { backend::allocate(slab, &slab.weight.tiles) }?;
        rows.matmul(&unpacked.t()?)
    });
    let products = products.collect::<Result<Vec<_>>>()?;
    let result = result_of(x, weights);
    // `Join` is also what refuses a gradient.
    if let [product] = &products[..]
        && weights[0].layout.bias_at == 0
        && !product.track_op()
    {
        return product.reshape(result.0);
    }
    let pairs = products.iter().zip(&slabs);
    let inputs = pairs.flat_map(|(product, slab)| [product, &slab.weight.tiles]).collect();
    // SAFETY: each slab comes with its weight's tiles and its product, which `matmul` has just made
    // on that device, in the dtype of `x`.
    unsafe { backend::allocate(&Join { slabs: &slabs, result }, inputs) }
}

// SAFETY: a thread reads one cell of one of the slab's tiles, and writes only the slab's rows.
unsafe impl Operator for Slab<'_> {
    type Outputs = One;
    type Inputs = One;

    fn name(&self) -> &'static str {
        "quantized_linear"
    }

    unsafe fn cpu(&self, _: Output<'_>, _: Input<'_>) -> Result<()> {
        Err(only_on_a_gpu(self.name()))
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, tiles: View<'_>) -> Result<()> {
        let params = DequantizeParams {
            weight: self.weight.layout,
            rows: self.rows.len() as u64,
            start: (self.rows.start / TILE_OUTPUTS) as u64,
            format: out.format()?.code(),
        };
        let threads = self.rows.len().div_ceil(TILE_OUTPUTS) * (self.weight.inputs() / OCTET);
        let buffers =
            DequantizeBuffers { out: out.buffer, weight: tiles.buffer, ids: tiles.buffer };
        let grid = Grid::covering(threads, COPY_THREADS);
        plan.launch(kernel!("dequantize_slab"), grid, params, buffers)
    }
}

// SAFETY: every octet of every row has a thread that stores it, and none loads from the result.
unsafe impl Allocating for Slab<'_> {
    fn result(&self, _: &&Tensor) -> (Shape, DType) {
        ((self.rows.len(), self.weight.inputs()).into(), self.dtype)
    }
}

/// The operator's inputs are two for each slab: its product, a new matrix with the result's rows
/// and dtype, and its weight's tiles. The slabs have as many rows in all as the result has columns.
struct Join<'a> {
    slabs: &'a [Slab<'a>],
    result: (Shape, DType),
}

// SAFETY: a launch reads one product and the bias of that slab's rows, and writes that slab's
// columns.
unsafe impl Operator for Join<'_> {
    type Outputs = One;
    type Inputs = Many;

    fn name(&self) -> &'static str {
        "quantized_linear"
    }

    unsafe fn cpu(&self, _: Output<'_>, _: Vec<Input<'_>>) -> Result<()> {
        Err(only_on_a_gpu(self.name()))
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, inputs: Vec<View<'_>>) -> Result<()> {
        let columns: usize = self.slabs.iter().map(|slab| slab.rows.len()).sum();
        let rows = out.layout.shape().elem_count() / columns;
        let mut first_column = 0;
        for (slab, [product, tiles]) in self.slabs.iter().zip(inputs.as_chunks().0) {
            let params = JoinSlabParams {
                weight: slab.weight.layout,
                first_output: slab.rows.start as u64,
                outputs: slab.rows.len() as u64,
                first_column,
                rows: rows as u64,
                columns: columns as u64,
            };
            first_column += params.outputs;
            let grid = Grid::covering(rows * slab.rows.len().div_ceil(PACK), COPY_THREADS);
            let buffers =
                JoinSlabBuffers { out: out.buffer, product: product.buffer, weight: tiles.buffer };
            plan.launch(kernel!("join_slab_" { out.format()? }), grid, params, buffers)?;
        }
        Ok(())
    }
}

// SAFETY: the slabs' columns cover the result, each launch stores all of its own, and none loads
// from the result.
unsafe impl Allocating for Join<'_> {
    fn result(&self, _: &Vec<&Tensor>) -> (Shape, DType) {
        self.result.clone()
    }
}
