//! The RMSNorm layer. It wraps candle-nn's, and replaces its forward pass with this crate's
//! operator.

use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNorm, VarBuilder};

/// A drop-in for [`candle_nn::RmsNorm`] on [`crate::rms_norm`]: change the `use` line.
///
/// It also takes any view without a copy, and a weight whose dtype differs from the input's.
///
/// # From candle-transformers' wrappers
///
/// `with_tracing::RmsNorm::new(size, eps, vb)` becomes [`rms_norm`] with the same arguments. Enter a
/// span around the call if you want to keep it.
///
/// ```
/// # use candle_core::{DType, Device};
/// # let vb = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let norm = candle_decode::nn::rms_norm(576, 1e-5, vb.pp("input_layernorm"))?;
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// `quantized_nn::RmsNorm::from_qtensor(weight, eps)` dequantizes a GGUF weight once. Do the same:
///
/// ```
/// # use candle_core::quantized::{GgmlDType, QTensor};
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_decode::nn::RmsNorm;
/// # let weight = QTensor::quantize(&Tensor::ones(32, DType::F32, &Device::Cpu)?, GgmlDType::Q8_0)?;
/// let norm = RmsNorm::new(weight.dequantize(&weight.device())?, 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// Gemma multiplies by `1 + weight`. Add the 1 when loading, in f32, where it rounds nothing away:
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_decode::nn::RmsNorm;
/// # let vb = candle_nn::VarBuilder::zeros(DType::BF16, &Device::Cpu);
/// let weight = vb.get(4, "weight")?.to_dtype(DType::F32)?;
/// let norm = RmsNorm::new((weight + 1.0)?, 1e-6);
/// let y = norm.forward(&Tensor::ones(4, DType::BF16, &Device::Cpu)?)?;
/// assert_eq!(y.dtype(), DType::BF16);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm(candle_nn::RmsNorm);

impl RmsNorm {
    /// A layer with this weight. Its arguments are checked at each forward pass.
    ///
    /// ```
    /// use candle_core::{Device, Module, Tensor};
    /// use candle_decode::nn::RmsNorm;
    ///
    /// let norm = RmsNorm::new(Tensor::new(&[1f32, 3.], &Device::Cpu)?, 0.0);
    /// let y = norm.forward(&Tensor::new(&[2f32, 2.], &Device::Cpu)?)?;
    /// assert_eq!(y.to_vec1::<f32>()?, [1., 3.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::RmsNorm::new(weight, eps))
    }

    /// The weight.
    ///
    /// ```
    /// # let weight = candle_core::Tensor::new(&[1f32, 3.], &candle_core::Device::Cpu)?;
    /// let norm = candle_decode::nn::RmsNorm::new(weight, 1e-5);
    /// assert_eq!(norm.weight().dims(), [2]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    ///
    /// ```
    /// # let weight = candle_core::Tensor::new(&[1f32, 3.], &candle_core::Device::Cpu)?;
    /// assert_eq!(candle_decode::nn::RmsNorm::new(weight, 1e-5).eps(), 1e-5);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// candle-nn's general layer with the same weight.
    ///
    /// ```
    /// # let weight = candle_core::Tensor::new(&[1f32, 3.], &candle_core::Device::Cpu)?;
    /// let layer = candle_decode::nn::RmsNorm::new(weight, 1e-5).into_inner();
    /// assert!(!layer.remove_mean());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn into_inner(self) -> LayerNorm {
        self.0.into_inner()
    }

    /// The forward pass for training. It is candle-nn's, so it is slower and has a gradient.
    ///
    /// # Errors
    /// If the input's last dimension, dtype or device is not the weight's.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor, Var};
    /// let norm = candle_decode::nn::RmsNorm::new(Tensor::new(&[1f32, 3.], &Device::Cpu)?, 1e-5);
    /// let x = Var::new(&[2f32, 5.], &Device::Cpu)?;
    /// assert!(norm.forward_diff(&x)?.backward()?.get(&x).is_some());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.0.forward_diff(xs)
    }
}

impl From<candle_nn::RmsNorm> for RmsNorm {
    fn from(layer: candle_nn::RmsNorm) -> Self {
        Self(layer)
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        crate::ops::rms_norm::rms_norm(xs, self.weight(), self.eps() as f32)
    }
}

/// Loads a layer as [`candle_nn::rms_norm`] does: from `weight` or `gamma`, or as ones if `vb`
/// creates its variables.
///
/// # Errors
/// If `vb` has no such tensor of this size.
///
/// ```
/// use candle_core::{DType, Device};
///
/// let vb = candle_nn::VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let norm = candle_decode::nn::rms_norm(576, 1e-5, vb.pp("model.norm"))?;
/// assert_eq!(norm.weight().dims(), [576]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(RmsNorm)
}
