//! The GPU kernels for quantized weights, against the product with the dequantized weight in f64.
//!
//! No size is a whole number of a kernel's tiles, steps or groups. The input and the bias lie
//! between NaNs, and the stand-ins refuse any access past a weight's own buffer.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_decode::nn::QuantizedLinear;
use candle_decode::weights::{Format, Weight};

use crate::support::blocks::random_weight;
use crate::support::data::{normal_values, tensor, values};
use crate::support::driver::{launched, launching};
use crate::support::rows::bits;
use crate::support::{FLOATS, assert_refused, on_every_gpu, on_the_cpu};

fn quantized_formats() -> impl Iterator<Item = Format> {
    Format::all().filter(|format| format.block_size() > 1)
}

fn dequantized(weight: &Weight<'_>) -> Result<Vec<f32>> {
    on_the_cpu(|cpu| weight.dequantize(cpu)?.flatten_all()?.to_vec1())
}

/// A contiguous view of `values`, with `margin` NaNs before and after it.
fn between_nans(
    values: &[f32],
    dims: &[usize],
    margin: usize,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let nans = vec![f32::NAN; margin];
    let all = [&nans, values, &nans].concat();
    tensor(&all, all.len(), dtype, device)?.narrow(0, margin, values.len())?.reshape(dims)
}

fn input([rows, inputs]: [usize; 2], dtype: DType, device: &Device) -> Result<Tensor> {
    between_nans(&normal_values(rows * inputs, 1.0, 3), &[rows, inputs], inputs, dtype, device)
}

/// A layer, and its weights and bias as numbers.
struct Case {
    layer: QuantizedLinear,
    weights: Vec<f32>,
    bias: Vec<f32>,
    name: String,
}

impl Case {
    /// Fuses a layer for each part. One with an odd number of outputs has a bias.
    fn new(parts: &[(Format, usize)], inputs: usize, device: &Device) -> Result<Self> {
        let (mut layers, mut weights, mut bias) = (Vec::new(), Vec::new(), Vec::new());
        for &(format, outputs) in parts {
            let weight = random_weight(format, [outputs, inputs], outputs as u64)?;
            let has_bias = outputs % 2 == 1;
            let own = normal_values(outputs, if has_bias { 8.0 } else { 0.0 }, outputs as u64);
            let tensor = has_bias.then(|| between_nans(&own, &[outputs], 3, DType::F32, device));
            layers.push(QuantizedLinear::from_weight(&weight, tensor.transpose()?, device)?);
            weights.extend(dequantized(&weight)?);
            bias.extend(own);
        }
        let name = format!("{parts:?} of {inputs} inputs");
        Ok(Self { layer: QuantizedLinear::fuse(layers)?, weights, bias, name })
    }

    /// Multiplies `rows` of `dtype`, checks every result, and returns the kernels that the CUDA
    /// stand-in ran.
    fn check(&self, rows: usize, dtype: DType, device: &Device) -> Result<Option<Vec<String>>> {
        let (outputs, inputs) = (self.bias.len(), self.weights.len() / self.bias.len());
        let x = input([rows, inputs], dtype, device)?;
        let (found, kernels) = launched(|| self.layer.forward(&x))?;
        assert_eq!((found.dims(), found.dtype()), (&[rows, outputs][..], dtype));
        let (rounding, summing) = match dtype {
            DType::F16 => (2f64.powi(-11), 2f64.powi(-16)),
            DType::BF16 => (2f64.powi(-8), 2f64.powi(-16)),
            _ => (2f64.powi(-23), 2f64.powi(-20)),
        };
        // Tensor cores and slabs round the weights to `dtype`, and slabs their product too.
        let is_matvec = rows == 1 || (rows <= 12 && !device.is_cuda());
        let rounds_weights = if is_matvec { 0.0 } else { rounding };
        for (x, found) in values(&x)?.chunks(inputs).zip(values(&found)?.chunks(outputs)) {
            for (output, (weights, &found)) in self.weights.chunks(inputs).zip(found).enumerate() {
                let (mut product, mut magnitudes, mut squares) = (0.0, 0.0, 0.0);
                for (x, &weight) in x.iter().zip(weights) {
                    let term = x * f64::from(weight);
                    product += term;
                    magnitudes += term.abs();
                    squares += term * term;
                }
                let expected = product + f64::from(self.bias[output]);
                // The weights' errors are independent, and this allows their sum 7 standard deviations.
                let tolerance = rounding * expected.abs()
                    + summing * magnitudes
                    + rounds_weights * (4.0 * squares.sqrt() + product.abs());
                assert!(
                    (found - expected).abs() <= tolerance,
                    "{}, {rows} rows of {dtype:?}, output {output}: {found} for {expected}",
                    self.name
                );
            }
        }
        Ok(kernels)
    }
}

/// On the CUDA stand-in, the kernels are these, in this order.
#[track_caller]
fn assert_ran(kernels: Option<Vec<String>>, expected: &[&str]) {
    if let Some(kernels) = kernels {
        let names = Vec::from_iter(kernels.iter().filter_map(|kernel| kernel.split(' ').next()));
        assert_eq!(names, expected);
    }
}

#[test]
fn every_format_multiplies_every_dtype_with_every_kernel() {
    on_every_gpu(|device| {
        for format in quantized_formats() {
            let inputs = if format.block_size() == 32 { 32 * 7 } else { 512 };
            let case = Case::new(&[(format, 37)], inputs, device)?;
            for dtype in FLOATS {
                let matvec = |rows| format!("quantized_matvec_{dtype:?}_{rows}");
                let mma = |rows| format!("quantized_mma_{dtype:?}_{rows}");
                let slabs = ["dequantize_slab", &format!("join_slab_{dtype:?}")];
                assert_ran(case.check(1, dtype, device)?, &[&matvec(1)]);
                if dtype == DType::F32 || !device.is_cuda() {
                    assert_ran(case.check(6, dtype, device)?, &[&matvec(4)]);
                    assert_ran(case.check(13, dtype, device)?, &slabs);
                } else {
                    assert_ran(case.check(11, dtype, device)?, &[&mma(16)]);
                    assert_ran(case.check(35, dtype, device)?, &[&mma(32)]);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn long_rows_take_several_warps_and_steps() {
    on_every_gpu(|device| {
        for (format, inputs) in [(Format::Q5_1, 32 * 547), (Format::Q6_K, 256 * 9)] {
            let case = Case::new(&[(format, 6)], inputs, device)?;
            for (rows, dtype) in [1, 2, 17].into_iter().flat_map(|rows| FLOATS.map(|of| (rows, of)))
            {
                case.check(rows, dtype, device)?;
            }
        }
        Ok(())
    });
}

#[test]
fn four_fused_layers_of_any_formats_take_one_launch() {
    use Format::{IQ2_XS, MXFP4, Q2_K, Q4_K, Q6_K, Q8_0};
    let parts = [(Q4_K, 33), (MXFP4, 2), (Q6_K, 70), (IQ2_XS, 1), (Q8_0, 5), (Q2_K, 8)];
    on_every_gpu(|device| {
        for count in 1..=parts.len() {
            let case = Case::new(&parts[..count], 256, device)?;
            for (rows, dtype) in
                [(1, DType::BF16), (5, DType::F32), (9, DType::F16), (33, DType::BF16)]
            {
                let kernels = case.check(rows, dtype, device)?;
                assert!(kernels.is_none_or(|kernels| kernels.len() == count.div_ceil(4)));
            }
        }
        Ok(())
    });
}

#[test]
fn long_prompts_take_a_slab_at_a_time() {
    on_every_gpu(|device| {
        let (slab, join) = ("dequantize_slab", "join_slab_F32");
        let tall = Case::new(&[(Format::Q4_1, 8192 + 11), (Format::IQ4_NL, 6)], 32, device)?;
        assert_ran(tall.check(13, DType::F32, device)?, &[slab, slab, slab, join, join, join]);
        let without_bias = Case::new(&[(Format::Q4_K, 10)], 256, device)?;
        let fused = Case::new(&[(Format::Q3_K, 19), (Format::Q8_K, 16)], 256, device)?;
        for dtype in FLOATS {
            let join = &format!("join_slab_{dtype:?}");
            assert_ran(without_bias.check(97, dtype, device)?, &[slab]);
            assert_ran(fused.check(97, dtype, device)?, &[slab, slab, join, join]);
        }
        Ok(())
    });
}

#[test]
fn a_weight_is_uploaded_in_several_pieces() {
    on_every_gpu(|device| {
        Case::new(&[(Format::Q8_0, 2051)], 2048, device)?.check(1, DType::F32, device).map(drop)
    });
}

#[test]
fn any_view_gives_the_bits_of_its_copy_and_a_nan_spoils_only_its_row() {
    on_every_gpu(|device| {
        let layer = Case::new(&[(Format::Q4_0, 5)], 96, device)?.layer;
        for (rows, dtype) in [(3, DType::F32), (3, DType::BF16), (20, DType::F16), (97, DType::F16)]
        {
            let mut numbers = normal_values(rows * 96, 1.0, 3);
            let view =
                |numbers: &[f32], margin| between_nans(numbers, &[rows, 96], margin, dtype, device);
            let expected = bits(&layer.forward(&view(&numbers, 0)?)?)?;
            let by_columns = view(&numbers, 0)?.t()?.contiguous()?.t()?;
            for x in [view(&numbers, 3)?, by_columns] {
                assert_eq!(bits(&layer.forward(&x)?)?, expected);
            }
            // The kernels read the last row, and its last block, in place of those past the end.
            numbers[rows * 96 - 1] = f32::NAN;
            let found = layer.forward(&view(&numbers, 0)?)?;
            assert!(values(&found.get(rows - 1)?)?.iter().all(|result| result.is_nan()));
            assert_eq!(bits(&found)?[..5 * (rows - 1)], expected[..5 * (rows - 1)]);
        }
        Ok(())
    });
}

#[test]
fn a_row_has_the_same_bits_in_any_batch_that_takes_its_kind_of_kernel() {
    on_every_gpu(|device| {
        let layer = Case::new(&[(Format::Q5_K, 7)], 2304, device)?.layer;
        let on_tensor_cores = device.is_cuda().then_some((DType::BF16, 2, 40));
        for (dtype, few, many) in [(DType::F32, 1, 12)].into_iter().chain(on_tensor_cores) {
            let x = input([many, 2304], dtype, device)?;
            let last = |rows: &Tensor| rows.narrow(0, many - few, few);
            assert_eq!(bits(&layer.forward(&last(&x)?)?)?, bits(&last(&layer.forward(&x)?)?)?);
        }
        Ok(())
    });
}

#[test]
fn an_embedding_has_the_dequantized_bits_and_nan_for_an_id_out_of_range() {
    const IDS: [u32; 8] = [6, 7, 0, u32::MAX, 5, 3, 8, 2];
    on_every_gpu(|device| {
        let ids = Tensor::new(&[&[1][..], &IDS].concat()[..], device)?.narrow(0, 1, IDS.len())?;
        for format in Format::all() {
            let inputs = if format.block_size() == 1 { 45 } else { 3 * format.block_size() };
            let weight = random_weight(format, [7, inputs], 1)?;
            let table = dequantized(&weight)?;
            let layer = QuantizedLinear::from_weight(&weight, None, device)?;
            let nans = vec![f32::NAN; inputs];
            let rows = IDS.map(|id| table.chunks(inputs).nth(id as usize).unwrap_or(&nans));
            for dtype in FLOATS {
                let found = launching(device, "", || layer.embedding_as(&ids, dtype))?;
                let expected = tensor(&rows.concat(), (IDS.len(), inputs), dtype, device)?;
                assert_eq!((found.dims(), found.dtype()), (expected.dims(), dtype));
                assert_eq!(bits(&found)?, bits(&expected)?, "{format:?} as {dtype:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn mxfp4_has_its_extreme_scales() {
    on_every_gpu(|device| {
        let blocks = [0, 1, 2, 254, 255].map(|exponent| [&[exponent][..], &[0x91; 16]].concat());
        let weight = Weight::new(Format::MXFP4, &[1, 5 * 32], blocks.concat())?;
        let layer = QuantizedLinear::from_weight(&weight, None, device)?;
        let found = layer.embedding(&Tensor::new(0u32, device)?)?.to_vec1::<f32>()?;
        // Apple's GPUs flush subnormal numbers, which the first two blocks hold.
        let first = if device.is_metal() { 64 } else { 0 };
        assert_eq!(found[first..], dequantized(&weight)?[first..]);
        Ok(())
    });
}

#[test]
fn gradients_and_vast_batches_are_refused() {
    on_every_gpu(|device| {
        let layer = Case::new(&[(Format::Q8_0, 2)], 32, device)?.layer;
        for rows in [1, 13] {
            let x = Var::zeros((rows, 32), DType::F32, device)?;
            assert_refused(layer.forward(&x)?.backward(), &["quantized_linear"]);
        }
        let vast = Tensor::zeros(32, DType::F32, device)?.broadcast_as((1usize << 40, 32))?;
        assert_refused(layer.forward(&vast), &["QuantizedLinear::forward", "`x`", "rows on a GPU"]);
        let ids = Tensor::new(&[0u32], device)?;
        let words = ["QuantizedLinear::embedding", "`dtype`", "U8"];
        assert_refused(layer.embedding_as(&ids, DType::U8), &words);
        Ok(())
    });
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs the stand-in driver"]
fn counted_a_card_before_sm_80_multiplies_batches_of_halves_without_tensor_cores() -> Result<()> {
    let device = Device::new_cuda(1)?;
    for format in quantized_formats() {
        let case = Case::new(&[(format, 5)], 256, &device)?;
        for dtype in [DType::F16, DType::BF16] {
            let matvec = format!("quantized_matvec_{dtype:?}_4");
            assert_ran(case.check(7, dtype, &device)?, &[&matvec]);
        }
        assert_ran(case.check(13, DType::F16, &device)?, &["dequantize_slab", "join_slab_F16"]);
        assert_ran(case.check(13, DType::BF16, &device)?, &["quantized_matvec_BF16_4"]);
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs the stand-in driver"]
fn counted_a_lookup_and_a_product_neither_copy_nor_wait() -> Result<()> {
    use crate::support::driver::counts;

    let device = Device::new_cuda(0)?;
    let layer = Case::new(&[(Format::Q4_K, 9)], 256, &device)?.layer;
    let ids = Tensor::new(&[3u32, 8], &device)?;
    let before = counts();
    layer.forward(&layer.embedding_as(&ids, DType::BF16)?)?;
    let counted = Vec::from_iter(counts().iter().zip(before).map(|(now, before)| now - before));
    // These are the launches, the three kinds of copies with their bytes, and the waits.
    assert_eq!(counted[..6], [2, 0, 0, 0, 0, 0]);
    Ok(())
}
