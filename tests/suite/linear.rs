use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_decode::nn::Linear;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::data::{assert_close_sum, normal, values};
use crate::support::rows::bits;
use crate::support::views::{View, row_lengths};
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_instruction_set};

fn assert_matches_f64(layer: &Linear, x: &Tensor) -> Result<()> {
    let ((outputs, inputs), weights, rows) =
        (layer.weight().dims2()?, values(layer.weight())?, values(x)?);
    let bias = layer.bias().map_or(Ok(vec![0.0; outputs]), values)?;
    let expected = rows.chunks(inputs).flat_map(|row| {
        let products = weights
            .chunks(inputs)
            .map(|weights| row.iter().zip(weights).map(|(x, w)| x * w).sum::<f64>());
        products.zip(&bias).map(|(product, bias)| product + bias)
    });
    let found = layer.forward(x)?;
    assert_eq!(
        (found.dims(), found.dtype()),
        (&[&x.dims()[..x.rank() - 1], &[outputs]].concat()[..], x.dtype())
    );
    assert_close_sum(&found, &expected.collect::<Vec<_>>(), (inputs as f64).sqrt())
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn any_views_and_dtypes_match_f64() {
    let sizes = (1..3usize, 1..9usize, row_lengths(), 1..40usize);
    let case = (
        sizes,
        prop::array::uniform3(select(&FLOATS[..])),
        View::any(3),
        View::any(2),
        prop::option::of(View::any(1)),
    );
    on_every_instruction_set(|device| {
        for_all(96, &case, |((batch, rows, inputs, outputs), dtypes, x, weight, bias)| {
            let make = |view: View, dims: &[usize], at: usize| {
                view.make(dims, |room| normal(room, dtypes[at], at as u64, device))
            };
            let bias = bias.map(|bias| make(bias, &[outputs], 2)).transpose()?;
            let layer = Linear::new(make(weight, &[outputs, inputs], 1)?, bias);
            assert_matches_f64(&layer, &make(x, &[batch, rows, inputs], 0)?)
        })
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn a_row_has_the_same_bits_in_any_batch_and_from_any_view() {
    on_every_instruction_set(|device| {
        // Several panels, several passes over the inputs, several claims for each thread, copied blocks,
        // and a stream without rows.
        for ([rows, inputs, outputs], dtype) in
            [[520, 40, 37], [35, 2100, 22], [13, 72, 1201], [50, 1030, 70], [12, 1, 5]]
                .into_iter()
                .zip(FLOATS.into_iter().cycle())
        {
            let (x, weight) = (
                normal((rows, inputs), DType::F32, 1, device)?,
                normal((outputs, inputs), dtype, 2, device)?,
            );
            let (layer, strided) = (
                Linear::new(weight.clone(), None),
                Linear::new(weight.t()?.contiguous()?.t()?, None),
            );
            assert_matches_f64(&layer, &x)?;
            let all = layer.forward(&x)?;
            for (first, count) in [(0, 1), (1, 2), (3, 3), (1, 4), (2, 5), (0, 12), (rows - 1, 1)] {
                let (x, expected) =
                    (x.narrow(0, first, count)?, bits(&all.narrow(0, first, count)?)?);
                assert!(
                    bits(&layer.forward(&x)?)? == expected
                        && bits(&strided.forward(&x)?)? == expected
                );
            }
        }
        Ok(())
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn a_weight_that_is_stored_by_columns_gives_the_bits_of_one_stored_by_rows() {
    let inputs = prop_oneof![row_lengths(), 1020..1100usize];
    // The smallest scale makes products underflow to zeros of either sign.
    let case = (1..60usize, inputs, 1..300usize, select(&FLOATS[..]), select(vec![1.0, 1e-30]));
    on_every_instruction_set(|device| {
        for_all(24, &case, |(rows, inputs, outputs, dtype, scale)| {
            let x = (normal((rows, inputs), DType::F32, 1, device)? * scale)?;
            let wider = (normal((inputs, outputs + 3), dtype, 2, device)? * scale)?;
            let weight = wider.narrow(1, 2, outputs)?.t()?;
            let by_rows = Linear::new(weight.force_contiguous()?, None).forward(&x)?;
            assert!(bits(&Linear::new(weight, None).forward(&x)?)? == bits(&by_rows)?);
            Ok(())
        })
    });
}

#[test]
fn every_device_gives_candle_nns_result() {
    on_every_device(|device| {
        let make = |dims: &[usize], seed| normal(dims, DType::F32, seed, &Device::Cpu);
        let (x, weight, bias) = (make(&[2, 3, 20], 1)?, make(&[9, 20], 2)?, make(&[9], 3)?);
        let expected =
            values(&candle_nn::Linear::new(weight.clone(), Some(bias.clone())).forward(&x)?)?;
        let layer = Linear::new(weight.to_device(device)?, Some(bias.to_device(device)?));
        assert_close_sum(&layer.forward(&x.to_device(device)?)?, &expected, 4.0)?;
        assert_close_sum(
            &layer.forward(&x.to_device(device)?.get(0)?.get(0)?)?,
            &expected[..9],
            4.0,
        )?;

        // Small whole numbers are exact in every dtype.
        let half = Linear::new(
            Tensor::new(&[[1f32, 2.]], &Device::Cpu)?.to_dtype(DType::F16)?.to_device(device)?,
            None,
        );
        assert_eq!(half.forward(&Tensor::new(&[[3f32, 4.]], device)?)?.to_vec2::<f32>()?, [[11.]]);
        Ok(())
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn empty_shapes_gradients_and_refusals() {
    on_every_instruction_set(|device| {
        let make = |dims: &[usize]| normal(dims, DType::F32, 1, device);
        let (layer, bias) = (Linear::new(make(&[3, 4])?, None), make(&[3])?);
        assert_eq!(layer.forward(&make(&[0, 4])?)?.dims(), [0, 3]);
        assert_eq!(
            values(&Linear::new(make(&[3, 0])?, Some(bias.clone())).forward(&make(&[1, 0])?)?)?,
            values(&bias)?
        );
        assert_refused(
            layer.forward(Var::from_tensor(&make(&[4])?)?.as_tensor())?.backward(),
            &["linear"],
        );
        assert_refused(
            layer.forward(&make(&[2, 5])?),
            &["Linear::forward", "`x`", "[2, 5]", "[.., 4]"],
        );
        assert_refused(layer.forward(&make(&[])?), &["`x`", "[.., 4]"]);
        assert_refused(layer.forward(&Tensor::zeros(4, DType::U8, device)?), &["`x`", "U8"]);
        assert_refused(Linear::new(bias.clone(), None).forward(&bias), &["`weight`", "[3]"]);
        assert_refused(
            Linear::new(make(&[2, 3])?, Some(bias.clone())).forward(&bias),
            &["`bias`", "[3]", "[2]"],
        );
        let vast = bias.broadcast_left(1 << 40)?;
        assert_refused(Linear::new(vast.clone(), None).forward(&vast), &["`x`", "results"]);
        Ok(())
    });
}

#[test]
fn every_device_takes_empty_shapes_and_strided_weights_and_refuses_integers() {
    on_every_device(|device| {
        let make = |dims: &[usize]| normal(dims, DType::F32, 1, device);
        let (x, weight, bias) = (make(&[2, 4])?, make(&[3, 4])?, make(&[3])?);
        let layer = Linear::new(weight.clone(), Some(bias.clone()));
        assert_eq!(layer.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 3]);
        assert_eq!(Linear::new(weight.narrow(0, 0, 0)?, None).forward(&x)?.dims(), [2, 0]);
        let without_inputs = Linear::new(weight.narrow(1, 0, 0)?, Some(bias.clone()));
        assert_eq!(values(&without_inputs.forward(&x.get(0)?.narrow(0, 0, 0)?)?)?, values(&bias)?);
        let strided = make(&[3, 4, 2])?.narrow(2, 1, 1)?.squeeze(2)?;
        for weight in [strided, make(&[4, 3])?.t()?, make(&[3, 6])?.narrow(1, 1, 4)?] {
            assert_matches_f64(&Linear::new(weight, Some(bias.clone())), &x)?;
        }

        let bytes = |dims: &[usize]| Tensor::zeros(dims, DType::U8, device);
        assert_refused(layer.forward(&bytes(&[4])?), &["Linear::forward", "`x`", "U8"]);
        assert_refused(Linear::new(bytes(&[3, 4])?, None).forward(&x), &["`weight`", "U8"]);
        assert_refused(Linear::new(weight, Some(bytes(&[3])?)).forward(&x), &["`bias`", "U8"]);
        Ok(())
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn rounded_activations_give_the_results_of_bf16_inputs() {
    on_every_instruction_set(|device| {
        let x = normal((5, 70), DType::F32, 1, device)?;
        let rounded = x.to_dtype(DType::BF16)?;
        for dtype in FLOATS {
            let plain = Linear::new(normal((9, 70), dtype, 2, device)?, None);
            let rounding = plain.clone().round_activations(true);
            let found = rounding.forward(&x)?;
            if dtype == DType::BF16 {
                let widened = rounded.to_dtype(DType::F32)?;
                assert_matches_f64(&rounding, &widened)?;
                assert_eq!(bits(&found)?, bits(&rounding.forward(&widened)?)?);
                assert_eq!(bits(&found.to_dtype(dtype)?)?, bits(&plain.forward(&rounded)?)?);
                assert_ne!(bits(&found)?, bits(&plain.forward(&x)?)?);
            } else {
                assert_eq!(bits(&found)?, bits(&plain.forward(&x)?)?);
            }
            assert_matches_f64(&rounding.round_activations(false), &x)?;
        }
        Ok(())
    });
}

/// With AVX-512 BF16, these take the processor's dot product.
#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn bf16_inputs_and_weights_match_f64_and_have_the_same_bits_in_any_batch() {
    on_every_instruction_set(|device| {
        // Every length of a last vector of pairs, then several passes, panels and blocks.
        let tails = (1..=66).map(|inputs| [7, inputs, 5]);
        for [rows, inputs, outputs] in tails.chain([[9, 4131, 21], [520, 41, 70]]) {
            let x = normal((rows, inputs), DType::BF16, 1, device)?;
            // NaN surrounds the weight's rows, which start at odd and even elements.
            let border = Tensor::full(f32::NAN, (outputs, 1), device)?.to_dtype(DType::BF16)?;
            let weight = normal((outputs, inputs), DType::BF16, 2, device)?;
            let weight = Tensor::cat(&[&border, &weight, &border], 1)?.narrow(1, 1, inputs)?;
            let layer = Linear::new(weight, None).round_activations(true);
            assert_matches_f64(&layer, &x)?;
            let x = x.to_dtype(DType::F32)?;
            assert_matches_f64(&layer, &x)?;
            let all = layer.forward(&x)?;
            for (first, count) in [(0, 1), (1, 2), (3, 3), (1, 4), (2, 5), (rows - 1, 1)] {
                let alone = layer.forward(&x.narrow(0, first, count)?)?;
                assert!(bits(&alone)? == bits(&all.narrow(0, first, count)?)?);
            }
        }
        Ok(())
    });
}
