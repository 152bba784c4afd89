use std::sync::Arc;

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::{QStorage, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_decode::nn::{Linear, QuantizedLinear};
use candle_decode::weights::Format;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::allocator::live_bytes;
use crate::support::blocks::random_weight;
use crate::support::data::{normal, normal_values, tensor, values};
use crate::support::rows::bits;
use crate::support::views::View;
use crate::support::{
    FLOATS, assert_refused, for_all, on_every_device, on_every_instruction_set, on_the_cpu,
    on_the_host,
};

const QUANTIZED: [GgmlDType; 12] =
    [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K];

/// Blocks are quantized once and then shuffled, since candle's quantizers are slow without optimisation.
fn weight(format: GgmlDType, dims: [usize; 2], device: &Device) -> Result<Arc<QTensor>> {
    const DISTINCT: usize = 13;
    let len = format.block_size().max(32);
    // The spread varies within a super-block, so that the scales of its sub-blocks do.
    let values = normal_values(DISTINCT * len, 0.02, 1).into_iter().enumerate();
    let values = values.map(|(at, value)| value * (1 + at / 16 * 5 % 7) as f32 + 0.01);
    let distinct = Tensor::from_iter(values, &Device::Cpu)?;
    let distinct = QTensor::quantize(&distinct, format)?.data()?.into_owned();
    let blocks: Vec<_> = distinct.chunks(distinct.len() / DISTINCT).collect();
    let picks = (0..dims[0] * dims[1] / len).map(|at| blocks[(at * at / 3 + at) % DISTINCT]);
    let mut bytes = Vec::with_capacity(16);
    picks.for_each(|block| bytes.extend(block));
    let storage = QStorage::from_data(bytes[..].into(), device, format)?;
    Ok(Arc::new(QTensor::new(storage, &dims[..])?))
}

fn layer(format: GgmlDType, dims: [usize; 2], device: &Device) -> Result<QuantizedLinear> {
    QuantizedLinear::new(weight(format, dims, device)?, None)
}

/// Each result is as near to the dequantized product as the docs say, where rounding an activation moves it
/// by at most `step` of the largest in its block.
#[track_caller]
fn assert_within(
    step: f64,
    found: &Tensor,
    x: &Tensor,
    weight: &QTensor,
    bias: Option<&Tensor>,
) -> Result<()> {
    let (outputs, inputs) = weight.shape().dims2()?;
    assert_eq!(found.dims(), [&x.dims()[..x.rank() - 1], &[outputs]].concat());
    assert_eq!(found.dtype(), x.dtype());
    let rounding = match x.dtype() {
        DType::F16 => 2f64.powi(-11),
        DType::BF16 => 2f64.powi(-8),
        _ => 0.0,
    };
    let weights = values(&weight.dequantize(&Device::Cpu)?)?;
    let bias = bias.map_or(Ok(vec![0.0; outputs]), values)?;
    for (row, found) in values(x)?.chunks(inputs).zip(values(found)?.chunks(outputs)) {
        for ((weights, bias), found) in weights.chunks(inputs).zip(&bias).zip(found) {
            let mut expected = *bias;
            let mut terms = bias.abs();
            for (x, weights) in row.chunks(32).zip(weights.chunks(32)) {
                let largest = x.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
                expected += x.iter().zip(weights).map(|(x, weight)| x * weight).sum::<f64>();
                terms += largest * weights.iter().map(|weight| weight.abs()).sum::<f64>();
            }
            let tolerance = (step + 1e-6) * terms + rounding * found.abs();
            assert!((found - expected).abs() <= tolerance, "{weight:?}: {found} for {expected}");
        }
    }
    Ok(())
}

/// Activations that 8 bits hold exactly, so that only sums in f32 are left to err.
fn exact_activations(dims: [usize; 2], scale: f32, device: &Device) -> Result<Tensor> {
    let value =
        |at: usize| if at % 32 == at / 32 % 32 { 127 } else { (at * at % 255) as i32 - 127 };
    let values =
        (0..dims[0] * dims[1]).map(|at| value(at) as f32 * scale / (1 << (at / 32 % 3)) as f32);
    tensor(&values.collect::<Vec<_>>(), &dims[..], DType::F32, device)
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn every_format_multiplies_its_dequantized_weights() {
    on_every_instruction_set(|device| {
        QUANTIZED.into_iter().try_for_each(|format| {
            let weight = weight(format, [37, 512], device)?;
            let x = exact_activations([5, 512], 0.125, device)?;
            let found = QuantizedLinear::new(weight.clone(), None)?.forward(&x)?;
            assert_within(0.0, &found, &x, &weight, None)
        })
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn raw_blocks_of_every_format_keep_the_promises_on_every_instruction_set() -> Result<()> {
    let exact_x = exact_activations([7, 512], 0.125, &Device::Cpu)?;
    let x = normal((7, 512), DType::F32, 7, &Device::Cpu)?;
    let ids = Tensor::new(&[36u32, 0, 31], &Device::Cpu)?;
    for format in Format::all().filter(|format| format.block_size() > 1) {
        let weight = random_weight(format, [37, 512], 1)?;
        let floats = weight.dequantize(&Device::Cpu)?;
        let layer = QuantizedLinear::from_weight(&weight, None, &Device::Cpu)?;
        assert_eq!(
            bits(&layer.embedding(&ids)?)?,
            bits(&floats.index_select(&ids, 0)?)?,
            "{format:?}"
        );
        let floats = QTensor::quantize(&floats, F32)?;
        assert_within(0.0, &layer.forward(&exact_x)?, &exact_x, &floats, None)?;
        let expected = layer.forward(&x)?;
        assert_within(1.0 / 254.0, &expected, &x, &floats, None)?;
        on_every_instruction_set(|_| {
            for (start, len) in [(0, 7), (6, 1), (2, 2)] {
                let found = layer.forward(&x.narrow(0, start, len)?)?;
                assert_eq!(bits(&found)?, bits(&expected.narrow(0, start, len)?)?, "{format:?}");
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn any_views_and_dtypes_are_within_the_documented_error() {
    let sizes = (1..3usize, 1..6usize, 1..4usize, 1..70usize);
    let dtypes = prop::array::uniform2(select(&FLOATS[..]));
    let case =
        (select(&QUANTIZED[..]), sizes, dtypes, View::any(3), prop::option::of(View::any(1)));
    on_every_instruction_set(|device| {
        for_all(24, &case, |(format, (batch, rows, blocks, outputs), dtypes, x, bias)| {
            let inputs = blocks * format.block_size();
            let x = x.make(&[batch, rows, inputs], |room| normal(room, dtypes[0], 2, device))?;
            let bias =
                bias.map(|bias| bias.make(&[outputs], |room| normal(room, dtypes[1], 3, device)));
            let bias = bias.transpose()?;
            let weight = weight(format, [outputs, inputs], device)?;
            let found = QuantizedLinear::new(weight.clone(), bias.clone())?.forward(&x)?;
            assert_within(1.0 / 254.0, &found, &x, &weight, bias.as_ref())
        })
    });
}

#[test]
fn the_typical_error_is_half_a_percent() -> Result<()> {
    on_the_cpu(|device| {
        let weight = weight(Q4K, [64, 512], device)?;
        let x = normal((16, 512), DType::F32, 4, device)?;
        let exact = values(&Linear::new(weight.dequantize(device)?, None).forward(&x)?)?;
        let found = values(&QuantizedLinear::new(weight, None)?.forward(&x)?)?;
        let error: f64 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (error / exact.iter().map(|b| b * b).sum::<f64>()).sqrt();
        assert!((0.004..0.006).contains(&relative), "{relative}");
        Ok(())
    })
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn a_row_has_the_same_bits_in_any_batch_and_on_any_instruction_set() {
    // Several panels, several pieces to quantize, streams of unequal length, and claims for each thread.
    for (format, [rows, inputs, outputs]) in
        [(Q4_0, [270, 96, 70]), (Q6K, [7, 768, 300]), (Q8_0, [40, 288, 161]), (Q5K, [2, 256, 1100])]
    {
        let x = normal((rows, inputs), DType::F32, 5, &Device::Cpu).unwrap();
        let layer = on_the_cpu(|device| layer(format, [outputs, inputs], device)).unwrap();
        let expected = on_the_cpu(|_| layer.forward(&x)).unwrap();
        on_every_instruction_set(|_| {
            for (start, len) in [(0, rows), (rows - 1, 1), (1, rows / 2), (0, 2)] {
                let found = layer.forward(&x.narrow(0, start, len)?)?;
                assert_eq!(bits(&found)?, bits(&expected.narrow(0, start, len)?)?);
            }
            Ok(())
        });
    }
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn extreme_rows_overflow_nothing_and_spoil_no_other() {
    on_every_instruction_set(|device| {
        for format in [Q4_0, Q8_0, Q4K, Q6K] {
            let weight = weight(format, [9, 256], device)?;
            let layer = QuantizedLinear::new(weight.clone(), None)?;
            // A scale in f16 would overflow or vanish, and so would the reciprocal of the tiny one.
            for scale in [2f32.powi(116), 2f32.powi(-124)] {
                let x = exact_activations([2, 256], scale, device)?;
                assert_within(0.0, &layer.forward(&x)?, &x, &weight, None)?;
            }
            let mut largest = vec![0.0; 256];
            largest[40] = -f32::MAX;
            let x = tensor(&largest, (1, 256), DType::F32, device)?;
            assert_within(0.0, &layer.forward(&x)?, &x, &weight, None)?;

            let mut rows = normal_values(6 * 256, 1.0, 6);
            rows[..256].fill(0.0);
            rows[256 + 31] = f32::NAN;
            rows[2 * 256..3 * 256].fill(f32::NAN);
            rows[3 * 256 + 200] = f32::NEG_INFINITY;
            rows[4 * 256..5 * 256].fill(f32::from_bits(1));
            let x = tensor(&rows, (6, 256), DType::F32, device)?;
            let found = layer.forward(&x)?;
            let results = values(&found)?;
            assert_eq!(results[..9], [0.0; 9]);
            assert!(results[9..36].iter().all(|result| result.is_nan()));
            assert!(results[36..45].iter().all(|result| result.abs() < 1e-40));
            assert_eq!(bits(&found.get(5)?)?, bits(&layer.forward(&x.get(5)?)?)?);
        }
        Ok(())
    });
}

#[test]
fn every_device_takes_any_format_view_and_dtype() {
    on_every_device(|device| {
        for (format, dtype) in QUANTIZED.into_iter().zip(FLOATS.into_iter().cycle()) {
            let weight = weight(format, [8, 512], device)?;
            let bias = normal(8, DType::F16, 1, device)?;
            let layer = QuantizedLinear::new(weight.clone(), Some(bias.clone()))?;
            let all = normal((4, 2, 512), dtype, 2, device)?;
            for x in [all.get(1)?.get(1)?, all.narrow(0, 1, 2)?, all.narrow(1, 1, 1)?] {
                // A GPU may round each weight to BF16 instead, which moves it by 1/256 of itself.
                assert_within(1.0 / 254.0, &layer.forward(&x)?, &x, &weight, Some(&bias))?;
            }
        }
        Ok(())
    });
}

#[test]
fn floats_are_a_linear_layer_in_their_own_dtype() {
    on_every_device(|device| {
        for (format, dtype) in [F32, F16, BF16].into_iter().zip(FLOATS) {
            let weight = weight(format, [5, 64], device)?;
            let bias = Some(normal(5, DType::F32, 1, device)?);
            let plain = Linear::new(weight.dequantize(device)?.to_dtype(dtype)?, bias.clone());
            let x = normal((3, 64), DType::F32, 2, device)?;
            let found = QuantizedLinear::new(weight, bias)?.forward(&x)?;
            assert_eq!(bits(&found)?, bits(&plain.forward(&x)?)?);
        }
        Ok(())
    });
}

#[test]
fn looked_up_rows_are_the_dequantized_ones() {
    on_every_device(|device| {
        let ids = Tensor::new(&[[39u32, 0], [32, 7], [39, 31]], device)?.t()?;
        for format in QUANTIZED.into_iter().chain([F32, F16, BF16]) {
            let table = weight(format, [40, 512], &Device::Cpu)?.dequantize(&Device::Cpu)?;
            let expected = table.index_select(&ids.to_device(&Device::Cpu)?.flatten_all()?, 0)?;
            let found = layer(format, [40, 512], device)?.embedding(&ids)?;
            assert_eq!((found.dims(), found.dtype()), (&[2, 3, 512][..], DType::F32));
            assert_eq!(values(&found)?, values(&expected)?, "{format:?}");
        }
        Ok(())
    });
}

#[test]
fn fused_layers_give_the_bits_of_their_parts() {
    on_every_device(|device| {
        let parts = [(Q4K, 33), (Q8_0, 0), (Q6K, 130), (F16, 3), (Q5_0, 5), (Q4_0, 1)];
        let parts = parts.map(|(format, outputs)| {
            let bias = (outputs == 33).then(|| normal(33, DType::F32, 1, device)).transpose()?;
            QuantizedLinear::new(weight(format, [outputs, 256], device)?, bias)
        });
        let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
        let x = normal((3, 256), DType::F32, 2, device)?;
        for count in [1, 3, 6] {
            let found = QuantizedLinear::fuse(parts[..count].to_vec())?.forward(&x)?;
            let mut start = 0;
            for part in &parts[..count] {
                let expected = part.forward(&x)?;
                assert_eq!(values(&found.narrow(1, start, expected.dim(1)?)?)?, values(&expected)?);
                start += expected.dim(1)?;
            }
            assert_eq!(found.dims(), [3, start]);
        }
        Ok(())
    });
}

#[test]
fn empty_batches_and_weights_work() {
    on_every_device(|device| {
        let fused =
            QuantizedLinear::fuse([layer(Q4_0, [3, 32], device)?, layer(F16, [2, 32], device)?])?;
        let x = normal((2, 1, 32), DType::BF16, 1, device)?;
        assert_eq!(fused.forward(&x.narrow(1, 0, 0)?)?.dims(), [2, 0, 5]);
        assert_eq!(layer(Q4_0, [0, 32], device)?.forward(&x)?.dims(), [2, 1, 0]);
        let bias = tensor(&[1.0, 2.0], 2, DType::F32, device)?;
        let no_inputs = QuantizedLinear::new(weight(Q4K, [2, 0], device)?, Some(bias))?;
        assert_eq!(values(&no_inputs.forward(&x.narrow(2, 0, 0)?)?)?, [1.0, 2.0, 1.0, 2.0]);
        let ids = Tensor::new(&[1u32], device)?;
        assert_eq!(no_inputs.embedding(&ids)?.dims(), [1, 0]);
        assert_eq!(layer(Q8_0, [3, 32], device)?.embedding(&ids.narrow(0, 0, 0)?)?.dims(), [0, 32]);
        Ok(())
    });
}

#[test]
fn a_layer_holds_one_copy_of_its_weight() -> Result<()> {
    on_the_cpu(|device| {
        // The first large call starts the pool.
        layer(Q8_0, [512, 512], device)?;
        for format in QUANTIZED.into_iter().chain([F16]) {
            let before = live_bytes();
            let weight = weight(format, [256, 1024], device)?;
            let stored = weight.storage_size_in_bytes();
            let layer = QuantizedLinear::new(weight, None)?;
            let _shared = QuantizedLinear::fuse([layer.clone(), layer])?;
            let held = (live_bytes() - before) as f64 / stored as f64;
            assert!((0.85..1.05).contains(&held), "{format:?} holds {held} of its size");
        }
        Ok(())
    })
}

#[test]
fn bad_arguments_are_refused() {
    on_every_device(|device| {
        let storage = || QStorage::from_data(vec![0; 36].into(), device, Q4_0);
        let new =
            |dims: &[usize], bias| QuantizedLinear::new(QTensor::new(storage()?, dims)?, bias);
        assert_refused(
            new(&[64], None),
            &["QuantizedLinear::new", "`weight`", "[64]", "[outputs, inputs]"],
        );
        for dims in [[3, 32], [1, 32], [usize::MAX, 64]] {
            assert_refused(new(&dims, None), &["`weight`", "36 bytes of Q4_0"]);
        }
        let zeros = |dims: &[usize], dtype| Tensor::zeros(dims, dtype, device);
        assert_refused(new(&[2, 32], Some(zeros(&[3], DType::F32)?)), &["`bias`", "[3]", "[2]"]);
        assert_refused(new(&[2, 32], Some(zeros(&[2], DType::U8)?)), &["`bias`", "U8"]);

        let small = new(&[2, 32], None)?;
        let words = ["QuantizedLinear::forward", "`x`", "[4, 33]", "[.., 32]"];
        assert_refused(small.forward(&zeros(&[4, 33], DType::F32)?), &words);
        assert_refused(small.forward(&zeros(&[], DType::F32)?), &["`x`", "[]"]);
        assert_refused(small.forward(&zeros(&[32], DType::U32)?), &["`x`", "U32"]);

        let words = ["QuantizedLinear::embedding", "`ids` holds 2", "2 rows"];
        let past_the_end = small.embedding(&Tensor::new(&[1u32, 2], device)?);
        if on_the_host(device) {
            assert_refused(past_the_end, &words);
        } else {
            let is_nan = values(&past_the_end?)?.into_iter().map(f64::is_nan);
            assert!(is_nan.eq([[false; 32], [true; 32]].concat()));
        }
        assert_refused(small.embedding(&zeros(&[1], DType::F32)?), &["`ids`", "F32", "U32"]);
        let vast = zeros(&[1], DType::U32)?.broadcast_as(1usize << 50)?;
        assert_refused(small.embedding(&vast), &["`ids`", "fit in memory"]);
        let twice = QuantizedLinear::fuse([small.clone(), small.clone()])?;
        assert_refused(twice.embedding(&zeros(&[1], DType::U32)?), &["fused"]);

        assert_refused(QuantizedLinear::fuse([]), &["QuantizedLinear::fuse", "`layers` is empty"]);
        let unequal = QuantizedLinear::fuse([small.clone(), new(&[1, 64], None)?]);
        assert_refused(unequal, &["`layers[1]` has 64 inputs", "32"]);
        if !device.is_cpu() {
            let x = Tensor::zeros(32, DType::F32, &Device::Cpu)?;
            assert_refused(small.forward(&x), &["`x` is on Cpu"]);
        } else if on_the_host(device) {
            let vast = zeros(&[1, 32], DType::F32)?.broadcast_as((1usize << 50, 32))?;
            assert_refused(small.forward(&vast), &["quantized_linear", "cannot allocate"]);
            let x = Var::zeros(32, DType::F32, device)?;
            assert_refused(small.forward(&x)?.backward(), &["quantized_linear"]);
        }
        Ok(())
    });
}
