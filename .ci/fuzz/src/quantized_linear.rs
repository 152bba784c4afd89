//! The quantized linear layer, against a plain product with the dequantized weights.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_decode::nn::QuantizedLinear;
use candle_decode::weights::Format;

use crate::choices::Choices;
use crate::support::blocks::random_weight;
use crate::support::data::values;
use crate::tensors::Tensors;

/// The number of activations that share a scale.
const BLOCK: usize = 32;

/// One output of a layer.
struct Row {
    weights: Vec<f64>,
    bias: f64,
    is_quantized: bool,
}

impl Row {
    /// The exact product with `x`, and the distance from it that the docs allow.
    fn product(&self, x: &[f64]) -> (f64, f64) {
        let mut sum = self.bias;
        let mut size = self.bias.abs();
        for (x, weights) in x.chunks(BLOCK).zip(self.weights.chunks(BLOCK)) {
            let largest = x.iter().fold(0f64, |largest, x| largest.max(x.abs()));
            sum += x.iter().zip(weights).map(|(x, weight)| x * weight).sum::<f64>();
            size += largest * weights.iter().map(|weight| weight.abs()).sum::<f64>();
        }
        let of_activations = if self.is_quantized { 1.0 / 254.0 } else { 0.0 };
        let of_sums = (x.len() + 1) as f64 * f64::from(f32::EPSILON) / 2.0;
        (sum, size * (of_activations + of_sums))
    }
}

/// A layer, and its rows as plain numbers.
fn layer(
    c: &mut Choices,
    tensors: &mut Tensors,
    inputs: usize,
) -> Result<(QuantizedLinear, Vec<Row>)> {
    let outputs = c.length(100);
    let formats = Format::all().filter(|format| inputs.is_multiple_of(format.block_size()));
    let weight = random_weight(c.pick(&Vec::from_iter(formats)), [outputs, inputs], c.seed())?;
    let bias = c.one_in(2).then(|| tensors.floats(c, &[outputs])).transpose()?;
    let is_quantized = weight.format().block_size() > 1;
    let weights = values(&weight.dequantize(&Device::Cpu)?)?;
    let biases = bias.as_ref().map_or(Ok(vec![0.0; outputs]), values)?;
    let rows = weights.chunks(inputs).zip(biases);
    let rows = rows.map(|(weights, bias)| Row { weights: weights.to_vec(), bias, is_quantized });
    Ok((QuantizedLinear::from_weight(&weight, bias, &Device::Cpu)?, rows.collect()))
}

fn check_embedding(c: &mut Choices, layer: &QuantizedLinear, rows: &[Row]) -> Result<()> {
    let ids = c.list(1..=3, |c| c.within(0..=rows.len()));
    let found = layer.embedding(&Tensor::from_iter(ids.iter().map(|&id| id as u32), &Device::Cpu)?);
    if ids.contains(&rows.len()) {
        assert!(found.is_err());
        return Ok(());
    }
    let expected = ids.iter().flat_map(|&id| &rows[id].weights);
    assert!(values(&found?)?.iter().eq(expected));
    Ok(())
}

pub fn forward(c: &mut Choices) -> Result<()> {
    let mut tensors = Tensors::default();
    let inputs = c.pick(&[32, 64, 96, 256, 256, 512]);
    let mut layers = Vec::new();
    let mut rows = Vec::new();
    for _ in 0..c.pick(&[1, 1, 2, 3]) {
        let (layer, own_rows) = layer(c, &mut tensors, inputs)?;
        check_embedding(c, &layer, &own_rows)?;
        layers.push(layer);
        rows.extend(own_rows);
    }
    let fused = QuantizedLinear::fuse(layers)?;
    // More than 128 input rows take a second panel.
    let leading =
        if c.one_in(16) { vec![c.within(120..=140)] } else { c.list(0..=2, |c| c.within(0..=4)) };
    let x = tensors.floats(c, &[&leading[..], &[inputs]].concat())?;
    let snapshot = tensors.snapshot()?;
    let found = fused.forward(&x)?;
    assert_eq!(found.dims(), [&leading[..], &[rows.len()]].concat());
    assert_eq!(found.dtype(), x.dtype());

    let rounding = match x.dtype() {
        DType::F16 => 2f64.powi(-11),
        DType::BF16 => 2f64.powi(-8),
        _ => 0.0,
    };
    for (x, results) in values(&x)?.chunks(inputs).zip(values(&found)?.chunks(rows.len())) {
        for (row, result) in rows.iter().zip(results) {
            let (expected, error) = row.product(x);
            let tolerance = error + rounding * result.abs();
            assert!((result - expected).abs() <= tolerance, "{result} for {expected}");
        }
    }

    if !leading.is_empty() && !leading.contains(&0) {
        let index = c.within(0..=leading[0] - 1);
        let alone = fused.forward(&x.narrow(0, index, 1)?)?;
        assert_eq!(values(&alone)?, values(&found.narrow(0, index, 1)?)?);
    }
    snapshot.assert()
}
