//! The products that unpack a weight in registers: `kernels/quantized_matvec.h`, and on tensor
//! cores `cuda/sm80/quantized_mma.cu`. One launch serves up to [`FUSED_WEIGHTS`] weights.

use candle_core::{DType, Error, Result, Shape, Tensor};

use super::{DeviceWeight, only_on_a_gpu, result_of};
use crate::backend::cpu::{Input, Output};
use crate::backend::gpu::interface::{
    BLOCK_INPUTS, FUSED_WEIGHTS, MATVEC_THREADS, MMA_OUTPUTS, MMA_THREADS, MatvecParams, MmaParams,
    QuantizedProduct, QuantizedProductBuffers, TILE_OUTPUTS, WARP,
};
use crate::backend::gpu::{Format, Grid, Plan, View, kernel};
use crate::backend::{self, Allocating, Many, One, Operator};

/// A kernel, and the number of rows of `x` that one of its thread blocks takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Matvec1,
    Matvec4,
    Mma16,
    Mma32,
}

impl Kernel {
    /// The numbers of rows and of outputs that a thread block takes.
    fn share(self) -> (usize, usize) {
        match self {
            Self::Matvec1 => (1, TILE_OUTPUTS),
            Self::Matvec4 => (4, TILE_OUTPUTS),
            Self::Mma16 => (16, MMA_OUTPUTS),
            Self::Mma32 => (32, MMA_OUTPUTS),
        }
    }
}

/// # Safety
/// `x` is a contiguous float tensor that starts at a multiple of 16 bytes, on the weights' device
/// and with their number of inputs. Its rows, and the weights' outputs in all, fit in 31 bits.
pub(super) unsafe fn multiply(
    kernel: Kernel,
    x: &Tensor,
    weights: &[DeviceWeight],
) -> Result<Tensor> {
    let inputs = [x].into_iter().chain(weights.iter().map(|weight| &weight.tiles)).collect();
    // SAFETY: the caller guarantees the operator's conditions. `x` is empty only if the result is,
    // since a weight has inputs.
    unsafe { backend::allocate(&Product { kernel, weights }, inputs) }
}

/// The operator's inputs are `x`, and then the tiles of each weight.
struct Product<'a> {
    kernel: Kernel,
    weights: &'a [DeviceWeight],
}

impl Product<'_> {
    fn launch(
        &self,
        plan: &mut Plan,
        format: Format,
        blocks: usize,
        product: QuantizedProduct,
        buffers: QuantizedProductBuffers,
    ) -> Result<()> {
        let mut matvec = |kernel| {
            // A thread takes two cells or more, which spreads the cost of summing across threads.
            // The order of the sums follows from this number, so it depends on the inputs alone.
            let cells = self.weights[0].inputs() / BLOCK_INPUTS;
            let threads = (cells.div_ceil(2 * WARP) * WARP).min(MATVEC_THREADS);
            plan.launch(kernel, Grid { blocks, threads }, MatvecParams { product }, buffers)
        };
        let mma = match (self.kernel, format) {
            (Kernel::Matvec1, _) => return matvec(kernel!("quantized_matvec_" {format} "_1")),
            (Kernel::Matvec4, _) => return matvec(kernel!("quantized_matvec_" {format} "_4")),
            (Kernel::Mma16, Format::F16) => kernel!("quantized_mma_F16_16"),
            (Kernel::Mma32, Format::F16) => kernel!("quantized_mma_F16_32"),
            (Kernel::Mma16, Format::BF16) => kernel!("quantized_mma_BF16_16"),
            (Kernel::Mma32, Format::BF16) => kernel!("quantized_mma_BF16_32"),
            (Kernel::Mma16 | Kernel::Mma32, Format::F32) => {
                return Err(Error::msg("quantized_linear: tensor cores got F32, expected halves"));
            }
        };
        plan.launch(mma, Grid { blocks, threads: MMA_THREADS }, MmaParams { product }, buffers)
    }
}

// SAFETY: a thread block reads whole rows of `x` and whole tiles of one weight, with both indices
// clamped to the last. It writes only results whose row and output exist.
unsafe impl Operator for Product<'_> {
    type Outputs = One;
    type Inputs = Many;

    fn name(&self) -> &'static str {
        "quantized_linear"
    }

    unsafe fn cpu(&self, _: Output<'_>, _: Vec<Input<'_>>) -> Result<()> {
        Err(only_on_a_gpu(self.name()))
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, inputs: Vec<View<'_>>) -> Result<()> {
        let (x, tiles) = (inputs[0], &inputs[1..]);
        let rows = x.layout.shape().elem_count() / self.weights[0].inputs();
        let (block_rows, block_outputs) = self.kernel.share();
        let mut column = 0;
        for (weights, tiles) in self.weights.chunks(FUSED_WEIGHTS).zip(tiles.chunks(FUSED_WEIGHTS))
        {
            let mut product = QuantizedProduct {
                first_blocks: [u32::MAX; FUSED_WEIGHTS],
                x_start: x.layout.start_offset() as u64,
                rows: rows as u32,
                columns: (out.layout.shape().elem_count() / rows) as u32,
                ..QuantizedProduct::default()
            };
            let mut blocks = 0;
            for (index, weight) in weights.iter().enumerate() {
                product.weights[index] = weight.layout;
                product.first_columns[index] = column;
                // `Plan::launch` refuses a grid for which this would lose bits.
                product.first_blocks[index] = blocks as u32;
                column += weight.layout.outputs;
                blocks += weight.outputs().div_ceil(block_outputs) * rows.div_ceil(block_rows);
            }
            let [weight0, weight1, weight2, weight3] =
                std::array::from_fn(|index| tiles[index.min(tiles.len() - 1)].buffer);
            let (out, format, x) = (out.buffer, x.format()?, x.buffer);
            let buffers = QuantizedProductBuffers { out, x, weight0, weight1, weight2, weight3 };
            self.launch(plan, format, blocks, product, buffers)?;
        }
        Ok(())
    }
}

// SAFETY: the thread blocks cover every row and every output of every weight, and none loads from
// the result.
unsafe impl Allocating for Product<'_> {
    fn result(&self, inputs: &Vec<&Tensor>) -> (Shape, DType) {
        result_of(inputs[0], self.weights)
    }
}
