//! A GGUF file's weights in f32, against which tests and benchmarks measure the quantized product.
#![allow(dead_code, reason = "the tests of `batch` do not use it")]

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_decode::nn::Linear;

use super::super::weights::{Part, Projection, Weights};
use super::Gguf;

pub struct Dequantized<'a>(pub &'a Gguf);

impl Dequantized<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(self.0.quantized(&self.0.name_of(name)?, &Device::Cpu)?.dequantize(&Device::Cpu)?)
    }
}

impl Weights for Dequantized<'_> {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn are_converted(&self) -> bool {
        true
    }

    fn vector(&self, name: &str, _: usize) -> Result<Tensor> {
        self.tensor(name)
    }

    fn projection(&self, _: usize, parts: &[Part], bias: Option<Tensor>) -> Result<Projection> {
        let parts = parts
            .iter()
            .map(|part| self.tensor(&format!("{}.weight", part.name)))
            .collect::<Result<Vec<_>>>()?;
        Ok(Projection::Float(Linear::new(Tensor::cat(&parts, 0)?, bias)))
    }
}
