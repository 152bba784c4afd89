//! Where a model's weights come from, and the layer that each matrix becomes.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_decode::nn::{Linear, QuantizedLinear};
use candle_nn::VarBuilder;

/// Weights under transformers' names, without the final `.weight`.
pub trait Weights {
    /// The dtype of the cache, and on a GPU of the activations.
    fn dtype(&self) -> DType;

    fn device(&self) -> &Device;

    /// Whether the rows of queries and keys are ordered so that RoPE turns neighbours, and not halves.
    fn interleaves_rope(&self) -> bool;

    fn vector(&self, name: &str, len: usize) -> Result<Tensor>;

    /// One layer that computes the named matrices side by side. Each comes with its number of outputs.
    fn projection(&self, inputs: usize, parts: &[(String, usize)]) -> Result<Projection>;
}

#[derive(Clone)]
pub enum Projection {
    Float(Linear),
    Quantized(QuantizedLinear),
}

impl Projection {
    /// The weight's rows with these numbers.
    pub fn embedding(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Float(layer) => layer.weight().index_select(ids, 0),
            Self::Quantized(layer) => layer.embedding(ids),
        }
    }

    pub fn round_activations(&mut self) {
        if let Self::Float(layer) = self {
            *layer = layer.clone().round_activations(true);
        }
    }
}

impl Module for Projection {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Float(layer) => layer.forward(x),
            Self::Quantized(layer) => layer.forward(x),
        }
    }
}

impl Weights for VarBuilder<'_> {
    fn dtype(&self) -> DType {
        VarBuilder::dtype(self)
    }

    fn device(&self) -> &Device {
        VarBuilder::device(self)
    }

    fn interleaves_rope(&self) -> bool {
        false
    }

    fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        Ok(self.pp(name).get(len, "weight")?)
    }

    fn projection(&self, inputs: usize, parts: &[(String, usize)]) -> Result<Projection> {
        let weights =
            parts.iter().map(|(name, outputs)| self.pp(name).get((*outputs, inputs), "weight"));
        let weight = Tensor::cat(&weights.collect::<Result<Vec<_>, _>>()?, 0)?;
        Ok(Projection::Float(Linear::new(weight, None)))
    }
}
