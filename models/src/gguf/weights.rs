//! A GGUF file's tensors as layers. Each keeps the format in which it is stored.

use anyhow::{Context, Result};
use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{DType, Device, Tensor, WithDType};
use candle_decode::nn::{Linear, QuantizedLinear};
use half::{bf16, f16};

use super::Gguf;
use super::header::Stored;
use crate::decoder::weights::{Part, Projection, Weights};

/// The tensors of a file whose [`Gguf::config`] has checked their shapes.
pub struct GgufWeights<'a> {
    pub file: &'a Gguf,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Gguf {
    /// The dtype that holds all matrices as they are stored, unless some are quantized.
    pub fn float_dtype(&self) -> Option<DType> {
        let matrices = self.tensors.values().filter(|stored| stored.dims.len() == 2);
        let dtypes = matrices.map(|stored| match stored.dtype {
            GgmlDType::F32 => Some(DType::F32),
            GgmlDType::F16 => Some(DType::F16),
            GgmlDType::BF16 => Some(DType::BF16),
            _ => None,
        });
        dtypes.reduce(|first, second| Some(if first? == second? { first? } else { DType::F32 }))?
    }

    pub fn quantized(&self, name: &str, device: &Device) -> Result<QTensor> {
        let stored = self.tensor(name)?;
        let mut bytes = vec![0; stored.bytes];
        stored.read_into(&mut bytes).with_context(|| format!("cannot read tensor {name}"))?;
        let storage = QStorage::from_data(bytes.into(), device, stored.dtype)?;
        Ok(QTensor::new(storage, &stored.dims[..])?)
    }
}

impl GgufWeights<'_> {
    /// Matrices of floats are read straight into the one tensor that holds them all.
    fn floats<T: WithDType + bytemuck::Pod>(
        &self,
        inputs: usize,
        parts: &[&Stored],
        bias: Option<Tensor>,
    ) -> Result<Projection> {
        let outputs: usize = parts.iter().map(|part| part.dims[0]).sum();
        let mut values = vec![T::zeroed(); outputs * inputs];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for part in parts {
            let bytes;
            (bytes, rest) = rest.split_at_mut(part.bytes);
            part.read_into(bytes)?;
        }
        let weight = Tensor::from_vec(values, (outputs, inputs), self.device)?;
        Ok(Projection::Float(Linear::new(weight, bias)))
    }
}

impl Weights for GgufWeights<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        self.device
    }

    fn are_converted(&self) -> bool {
        true
    }

    fn contains(&self, name: &str) -> bool {
        self.file.name_of(name).is_ok_and(|name| self.file.tensors.contains_key(&name))
    }

    fn vector(&self, name: &str, _: usize) -> Result<Tensor> {
        Ok(self.file.quantized(&self.file.name_of(name)?, &Device::Cpu)?.dequantize(self.device)?)
    }

    fn projection(
        &self,
        inputs: usize,
        parts: &[Part],
        bias: Option<Tensor>,
    ) -> Result<Projection> {
        let names = parts.iter().map(|part| self.file.name_of(&format!("{}.weight", part.name)));
        let names = names.collect::<Result<Vec<_>>>()?;
        let stored = names.iter().map(|name| self.file.tensor(name)).collect::<Result<Vec<_>>>()?;
        let all_are = |dtype| stored.iter().all(|part| part.dtype == dtype);
        if all_are(GgmlDType::F32) {
            self.floats::<f32>(inputs, &stored, bias)
        } else if all_are(GgmlDType::F16) {
            self.floats::<f16>(inputs, &stored, bias)
        } else if all_are(GgmlDType::BF16) {
            self.floats::<bf16>(inputs, &stored, bias)
        } else {
            let mut layers = Vec::new();
            let mut start = 0;
            for (name, part) in names.iter().zip(parts) {
                let bias =
                    bias.as_ref().map(|bias| bias.narrow(0, start, part.outputs)).transpose()?;
                layers.push(QuantizedLinear::new(self.file.quantized(name, self.device)?, bias)?);
                start += part.outputs;
            }
            Ok(Projection::Quantized(QuantizedLinear::fuse(layers)?))
        }
    }
}
