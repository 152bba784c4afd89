//! Rotary position embeddings (RoPE), which rotate each token by the angles of its own position.
//!
//! `Rope` holds the RoPE tables and checks the arguments. `tables` computes them from frequencies.

mod cpu;
pub(super) mod gpu;
mod tables;

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::step_table::StepTable;
use crate::backend::cpu::{Input, Output, fits_in_memory};
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Allocating, One, Operator, operands};
use crate::error::Check;

/// Rotary position embeddings, from the model's frequencies or from tables of your own.
///
/// Many models compute their angles in bf16, which rounds the positions above 256. Such tables are refused.
/// Tables are `[positions, pairs]`, as candle-nn's `rotary_emb` takes them. The first `2 * pairs`
/// elements of a head turn, and any others pass through. Tables that are not contiguous F32 are copied
/// to that once, so make one `Rope` and clone it for each layer: clones share them.
#[derive(Clone, Debug)]
pub struct Rope {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
}

impl Rope {
    /// Pairs element `i` with element `i + pairs`, as Llama, Qwen and Gemma do in transformers.
    ///
    /// # Errors
    /// If the tables are not float matrices of one shape on one device, are empty, do not fit in
    /// memory, or were computed from positions that BF16 or F16 had rounded.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    ///
    /// let positions = Tensor::arange(0f32, 2048., &Device::Cpu)?.unsqueeze(1)?;
    /// let frequencies = Tensor::from_iter((0..32).map(|i| 1e4f32.powf(i as f32 / -32.)), &Device::Cpu)?;
    /// let angles = positions.broadcast_mul(&frequencies)?;
    /// let rope = candle_decode::Rope::halves(&angles.cos()?, &angles.sin()?)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn halves(cos: &Tensor, sin: &Tensor) -> Result<Self> {
        Self::new(Check("Rope::halves"), cos, sin, false)
    }

    /// Pairs element `2 i` with element `2 i + 1`, as GPT-J and GGUF's Llama do.
    ///
    /// # Errors
    /// As [`Rope::halves`].
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// let angles = Tensor::new(&[[0f32, 0.], [1., 0.01]], &Device::Cpu)?;
    /// let rope = candle_decode::Rope::interleaved(&angles.cos()?, &angles.sin()?)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn interleaved(cos: &Tensor, sin: &Tensor) -> Result<Self> {
        Self::new(Check("Rope::interleaved"), cos, sin, true)
    }

    /// [`Rope::halves`] for `positions` positions, in which pair `i` turns by `radians_per_position[i]` from one
    /// position to the next. Apply any frequency scaling first.
    ///
    /// The angles and their cosines and sines are computed in f64, and rounded once to f32.
    ///
    /// # Errors
    /// If there is no frequency or one is not finite, or if `positions` is 0 or the tables do not fit in memory.
    ///
    /// ```
    /// let frequencies = Vec::from_iter((0..32).map(|pair| 1e4f32.powf(pair as f32 / -32.)));
    /// let rope = candle_decode::Rope::halves_from_frequencies(&frequencies, 2048, &candle_core::Device::Cpu)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn halves_from_frequencies(
        radians_per_position: &[f32],
        positions: usize,
        device: &Device,
    ) -> Result<Self> {
        let check = Check("Rope::halves_from_frequencies");
        let [cos, sin] = tables::from_frequencies(check, radians_per_position, positions, device)?;
        Ok(Self { cos, sin, interleaved: false })
    }

    /// [`Rope::halves_from_frequencies`] with the pairs of [`Rope::interleaved`].
    ///
    /// # Errors
    /// As [`Rope::halves_from_frequencies`].
    ///
    /// ```
    /// let rope = candle_decode::Rope::interleaved_from_frequencies(&[1., 0.01], 2048, &candle_core::Device::Cpu)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn interleaved_from_frequencies(
        radians_per_position: &[f32],
        positions: usize,
        device: &Device,
    ) -> Result<Self> {
        let check = Check("Rope::interleaved_from_frequencies");
        let [cos, sin] = tables::from_frequencies(check, radians_per_position, positions, device)?;
        Ok(Self { cos, sin, interleaved: true })
    }

    fn new(check: Check, cos: &Tensor, sin: &Tensor, interleaved: bool) -> Result<Self> {
        if cos.rank() != 2 || check.element_count("cos", cos)? == 0 {
            return Err(check.wrong_shape("cos", cos, "[positions, pairs], each 1 or more"));
        }
        check.float("cos", cos.dtype())?;
        check.like("sin", sin, cos)?;
        let [cos, sin] = [("cos", cos), ("sin", sin)].map(|(name, table)| {
            backend::check_host_storage(table)?;
            // A broadcast view can stand for more elements than memory holds.
            if !table.is_contiguous() && !fits_in_memory::<f32>(table.elem_count()) {
                return Err(check.wrong_shape(name, table, "tables that fit in memory"));
            }
            table.to_dtype(DType::F32)?.contiguous()
        });
        let (cos, sin) = (cos?, sin?);
        tables::check_positions(check, &cos, &sin)?;
        Ok(Self { cos, sin, interleaved })
    }

    /// Turns any view of `[tokens, heads, head_dim]` by each token's position.
    ///
    /// `x` is F32, F16 or BF16. The result is computed in f32 and rounded once to that dtype. Within a
    /// step, [`Step::rotate`](crate::kv_cache::Step::rotate) spares a GPU the upload of the positions.
    ///
    /// # Errors
    /// If a shape, dtype or device does not fit, or a position is past the tables.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    ///
    /// // Position 1 is a quarter turn.
    /// let cos = Tensor::new(&[[1f32], [0.]], &Device::Cpu)?;
    /// let sin = Tensor::new(&[[0f32], [1.]], &Device::Cpu)?;
    /// let x = Tensor::new(&[[[1f32, 2., 3.]], [[1., 2., 3.]]], &Device::Cpu)?;
    /// let y = candle_decode::Rope::halves(&cos, &sin)?.apply(&x, &[1, 0])?;
    /// assert_eq!(y.squeeze(1)?.to_vec2::<f32>()?, [[-2., 1., 3.], [1., 2., 3.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn apply(&self, x: &Tensor, positions: &[u32]) -> Result<Tensor> {
        // SAFETY: `rotate` has a condition only for a step table, and none is passed.
        unsafe { self.rotate(Check("Rope::apply"), ("x", x), positions, None) }
    }

    /// The number of positions that the RoPE tables cover.
    pub(crate) fn positions(&self) -> usize {
        self.cos.dims()[0]
    }

    /// The cosines, as a contiguous F32 tensor `[positions, pairs]`.
    pub(super) fn cos(&self) -> &Tensor {
        &self.cos
    }

    /// The sines, in the form of [`Self::cos`].
    pub(super) fn sin(&self) -> &Tensor {
        &self.sin
    }

    pub(super) fn is_interleaved(&self) -> bool {
        self.interleaved
    }

    /// Checks that `x` can be rotated by these positions. Errors call it `name`.
    pub(crate) fn check(
        &self,
        check: Check,
        (name, x): (&str, &Tensor),
        positions: &[u32],
    ) -> Result<()> {
        let (rows, pairs) = self.cos.dims2()?;
        let tokens = positions.len();
        if !matches!(*x.dims(), [found, _, head_dim] if found == tokens && head_dim / 2 >= pairs) {
            let expected =
                format_args!("[{tokens}, heads, head_dim], with the {pairs} pairs that turn");
            return Err(check.wrong_shape(name, x, expected));
        }
        check.float(name, x.dtype())?;
        check.element_count(name, x)?;
        check.same_device(name, x, &self.cos)?;
        if let Some(token) = positions.iter().position(|&position| position as usize >= rows) {
            let argument = format_args!("positions[{token}]");
            let position = positions[token];
            let expected = format_args!("less than the {rows} positions of the RoPE tables");
            return Err(check.refusal(argument, format_args!("is {position}"), expected));
        }
        Ok(())
    }

    /// Checks and rotates `x`. Given a step table, a GPU reads the positions from it, so the call
    /// uploads nothing.
    ///
    /// # Safety
    /// The step table, if there is one, holds exactly these positions.
    pub(crate) unsafe fn rotate(
        &self,
        check: Check,
        (name, x): (&str, &Tensor),
        positions: &[u32],
        table: Option<&StepTable>,
    ) -> Result<Tensor> {
        self.check(check, (name, x), positions)?;
        let positions_at = table.map(|table| table.layout.positions_at);
        let operator = Rotate { interleaved: self.interleaved, positions, positions_at };
        let step_table = table.map(|table| &table.entries);
        step_table.map_or(Ok(()), |entries| check.same_device(name, x, entries))?;
        let inputs = Inputs { x, cos: &self.cos, sin: &self.sin, step_table };
        // SAFETY: `check` has shown that `x` and `positions` fit the RoPE tables, and the caller
        // guarantees that a step table holds those same positions.
        unsafe { backend::allocate(&operator, inputs) }
    }
}

operands! {
    struct Inputs<T> {
        x: T,
        cos: T,
        sin: T,
        /// The step table, if [`Rotate::positions_at`] is set.
        step_table: Option<T>,
    }
}

/// The RoPE operator.
struct Rotate<'a> {
    interleaved: bool,
    positions: &'a [u32],
    /// The offset of the positions in the step table, in `u32`s.
    positions_at: Option<u32>,
}

// SAFETY: the kernels take all sizes and strides from the views, and the RoPE tables have a row for
// every position.
unsafe impl Operator for Rotate<'_> {
    type Outputs = One;
    type Inputs = Inputs;

    fn name(&self) -> &'static str {
        "rope"
    }

    unsafe fn cpu(&self, out: Output<'_>, inputs: Inputs<Input<'_>>) -> Result<()> {
        cpu::run(self, &out.as_new()?, &inputs)
    }

    fn gpu(&self, plan: &mut Plan, out: View<'_>, inputs: Inputs<View<'_>>) -> Result<()> {
        gpu::plan(plan, self, out, inputs)
    }
}

// SAFETY: the kernels store both the rotated pairs and the remaining elements of every row, and
// load only from their inputs.
unsafe impl Allocating for Rotate<'_> {
    fn result(&self, inputs: &Inputs<&Tensor>) -> (Shape, DType) {
        backend::result_like(inputs.x)
    }
}
