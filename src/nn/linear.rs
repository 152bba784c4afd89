//! The linear layer. It runs the kernel of `ops/linear` on the CPU, and candle's matrix product on
//! a GPU and for F64.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::backend::{empty, runs_on_host};
use crate::ops::linear as operator;

/// A drop-in for [`candle_nn::Linear`]: change the `use` line.
///
/// The input, the weight and the bias are each F32, F16 or BF16, and the result has the input's dtype.
///
/// On the CPU, weights are read as they are stored, once for all rows of a small batch, and products are
/// summed in f32. So F32 activations with half weights cost no more, and are the most exact. A row's
/// result has the same bits in any batch, prefill included, apart from which NaN a NaN is. Any views work;
/// a weight whose rows are contiguous is fastest, and then one whose columns are.
///
/// BF16 inputs and a BF16 weight with contiguous rows are multiplied with the dot product of
/// AVX-512 BF16, if the processor has it. Intel's processors with AMX are the exception, because
/// the instruction is slow there. With that instruction, subnormal numbers count as zero.
///
/// On a GPU, and for F64, this is candle's matrix product in the weight's dtype, which keeps fewer of
/// [the crate's promises](crate#what-every-operator-promises). The input is rounded to that dtype,
/// and so is the product, before the bias is added. A row's last bits may depend on its batch. A
/// weight that is stored neither by rows nor by columns is copied at each call, by candle's copy,
/// whose offsets have 32 bits. Gradients flow as through candle-nn's layer.
#[derive(Clone, Debug)]
pub struct Linear {
    layer: candle_nn::Linear,
    round_activations: bool,
}

impl Linear {
    /// A layer with a weight of `[outputs, inputs]`. Its arguments are checked at each forward pass.
    ///
    /// ```
    /// use candle_core::{DType, Device, Module, Tensor};
    ///
    /// let weight = Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::Cpu)?.to_dtype(DType::BF16)?;
    /// let layer = candle_decode::nn::Linear::new(weight, None);
    /// let y = layer.forward(&Tensor::new(&[[10f32, 1.]], &Device::Cpu)?)?;
    /// assert_eq!(y.to_vec2::<f32>()?, [[12., 34.]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        candle_nn::Linear::new(weight, bias).into()
    }

    /// Lets a BF16 weight round F32 inputs to BF16, as llama.cpp does. It is off by default.
    ///
    /// Each input then has a relative error of up to 2⁻⁸, on every processor. Products are still summed in
    /// f32, and the result stays F32. In return, a processor with AVX-512 BF16 can use its dot product, as
    /// it does for inputs that are BF16 already. Other dtypes are not affected, and a GPU always rounds.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Module, Tensor};
    /// let weight = Tensor::ones((1, 1), DType::BF16, &Device::Cpu)?;
    /// let layer = candle_decode::nn::Linear::new(weight, None).round_activations(true);
    /// let y = layer.forward(&Tensor::new(&[257f32], &Device::Cpu)?)?;
    /// assert_eq!(y.to_vec1::<f32>()?, [256.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn round_activations(self, round: bool) -> Self {
        Self { round_activations: round, ..self }
    }

    /// The weight.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// let layer = candle_decode::nn::Linear::new(Tensor::new(&[[1f32, 2.]], &Device::Cpu)?, None);
    /// assert_eq!(layer.weight().dims(), [1, 2]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn weight(&self) -> &Tensor {
        self.layer.weight()
    }

    /// The bias, if there is one.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// let layer = candle_decode::nn::Linear::new(Tensor::new(&[[1f32, 2.]], &Device::Cpu)?, None);
    /// assert!(layer.bias().is_none());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn bias(&self) -> Option<&Tensor> {
        self.layer.bias()
    }

    /// The forward pass for training. It is candle-nn's, so it is slower and has a gradient.
    ///
    /// # Errors
    /// If the input's last dimension, dtype or device is not the weight's.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// let layer = candle_decode::nn::Linear::new(Tensor::new(&[[1f32, 2.]], &Device::Cpu)?, None);
    /// let x = candle_core::Var::new(&[[2f32, 5.]], &Device::Cpu)?;
    /// assert!(layer.forward_diff(&x)?.backward()?.get(&x).is_some());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(x)
    }

    /// Computes the layer with candle's matrix product in the weight's dtype, after the checks.
    fn with_candles_matmul(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight();
        let leading = &x.dims()[..x.rank() - 1];
        let (outputs, inputs) = weight.dims2()?;
        let rows = leading.iter().product::<usize>();
        let shape = [leading, &[outputs]].concat();
        // A GPU accepts neither an empty matrix product nor an empty launch, so an empty result is
        // made directly.
        if rows * outputs == 0 {
            return empty(&shape, x.dtype(), x.device());
        }
        let y = if inputs == 0 {
            Tensor::zeros(shape, x.dtype(), x.device())?
        } else {
            // The GPU vendors' matrix products take a matrix that is stored by rows or by columns,
            // so any other view is copied.
            let transposed = match weight.t()? {
                transposed if transposed.is_contiguous() => transposed,
                _ => weight.contiguous()?.t()?,
            };
            let x_rows = x.to_dtype(weight.dtype())?.reshape((rows, inputs))?;
            x_rows.matmul(&transposed)?.to_dtype(x.dtype())?.reshape(shape)?
        };
        self.bias().map_or(Ok(y.clone()), |bias| y.broadcast_add(&bias.to_dtype(x.dtype())?))
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self { layer, round_activations: false }
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if runs_on_host(x.device()) && self.weight().dtype() != DType::F64 {
            return operator::linear(x, self.weight(), self.bias(), self.round_activations);
        }
        operator::check_for_candle(x, self.weight(), self.bias())?;
        self.with_candles_matmul(x)
    }
}

/// Loads a layer with a bias, as [`candle_nn::linear()`] does.
///
/// # Errors
/// If `vb` has no such tensors.
///
/// ```
/// # use candle_core::{DType, Device};
/// let vb = candle_nn::VarBuilder::zeros(DType::BF16, &Device::Cpu);
/// let layer = candle_decode::nn::linear(576, 192, vb.pp("k_proj"))?;
/// assert!(layer.bias().is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear(in_dim, out_dim, vb).map(Linear::from)
}

/// Loads a layer without a bias, as [`candle_nn::linear_no_bias`] does.
///
/// # Errors
/// If `vb` has no such tensor.
///
/// ```
/// # use candle_core::{DType, Device};
/// let vb = candle_nn::VarBuilder::zeros(DType::BF16, &Device::Cpu);
/// let layer = candle_decode::nn::linear_no_bias(576, 192, vb.pp("k_proj"))?;
/// assert!(layer.bias().is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_no_bias(in_dim, out_dim, vb).map(Linear::from)
}

/// Loads a layer with or without a bias, as [`candle_nn::linear_b`] does.
///
/// # Errors
/// If `vb` has no such tensors.
///
/// ```
/// # use candle_core::{DType, Device};
/// let vb = candle_nn::VarBuilder::zeros(DType::BF16, &Device::Cpu);
/// let layer = candle_decode::nn::linear_b(576, 192, false, vb.pp("k_proj"))?;
/// assert!(layer.bias().is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Linear::from)
}
