//! Weights from raw blocks, and GGUF headers.

use candle_core::{DType, Device, Module, Result};
use candle_decode::nn::QuantizedLinear;
use candle_decode::weights::{Format, GgufError, Weight};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::support::allocator::{allocated_bytes, live_bytes, with_at_most, with_peak};
use crate::support::assert_refused;
use crate::support::blocks::{TemporaryFile, small_file};
use crate::support::data::values;

/// The bytes that `tests/gguf/make_formats.py` draws.
fn random_bytes(count: usize) -> Vec<u8> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407))
    };
    std::iter::successors(Some(0), next)
        .skip(1)
        .take(count)
        .map(|state| (state >> 56) as u8)
        .collect()
}

fn bits(weight: &Weight<'_>) -> Result<Vec<u32>> {
    let values = weight.dequantize(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>()?;
    Ok(values
        .into_iter()
        .map(|value| if value.is_nan() { f32::NAN } else { value }.to_bits())
        .collect())
}

#[test]
fn every_format_dequantizes_to_the_bits_of_the_gguf_package() -> Result<()> {
    // That package cannot dequantize these two, which `quantized_linear.rs` holds to candle's values.
    let formats = Format::all().filter(|format| !matches!(format, Format::Q8_1 | Format::Q8_K));
    let mut found = String::new();
    for format in formats {
        let (size, bytes) = (format.block_size(), format.block_bytes());
        let weight = Weight::new(format, &[4, 256 * size], random_bytes(1024 * bytes))?;
        let add = |sum: u64, bits: u32| sum.wrapping_mul(1099511628211).wrapping_add(bits.into());
        let checksum = bits(&weight)?.into_iter().fold(0, add);
        found += &format!("{format:?} {} {size} {bytes} {checksum}\n", format.gguf_number());
    }
    assert_eq!(found, include_str!("../gguf/formats.txt"));
    Ok(())
}

#[test]
fn a_stack_gives_its_matrices_and_their_rows() -> Result<()> {
    let stack = Weight::new(Format::IQ4_NL, &[3, 5, 64], random_bytes(30 * 18))?;
    let all = bits(&stack)?;
    assert_eq!(bits(&stack.get(2)?)?, all[640..]);
    let rows = stack.get(1)?.narrow(2, 2)?;
    assert_eq!((rows.dims(), bits(&rows)?), (&[2, 64][..], all[448..576].to_vec()));
    assert_eq!(bits(&rows.get(1)?.narrow(32, 32)?)?, all[544..576]);
    assert_eq!(
        Weight::new(Format::BF16, &[2], vec![0; 4])?.to_tensor(&Device::Cpu)?.dtype(),
        DType::BF16
    );

    assert_refused(stack.get(3), &["Weight::get", "`index` is 3", "less than 3"]);
    assert_refused(stack.narrow(2, 2), &["Weight::narrow", "(2, 2)", "3 entries"]);
    assert_refused(rows.get(0)?.narrow(1, 32), &["(1, 32)", "whole blocks of 32"]);
    assert_refused(rows.get(0)?.get(0), &["two dimensions"]);
    assert_refused(rows.copy_to(&mut [0; 71]), &["Weight::copy_to", "71", "72"]);
    assert_refused(
        QuantizedLinear::from_weight(&stack, None, &Device::Cpu),
        &["from_weight", "[3, 5, 64]"],
    );
    for dims in [&[][..], &[2, 32], &[1, 33], &[usize::MAX, 32], &[0, usize::MAX, 32]] {
        assert_refused(
            Weight::new(Format::MXFP4, dims, vec![0; 17]),
            &["Weight::new", "17 bytes of MXFP4"],
        );
    }
    Ok(())
}

#[test]
fn a_file_gives_its_keys_and_tensors_and_names_a_format_that_we_lack() -> Result<()> {
    let temporary = TemporaryFile::new("small");
    let file = temporary.open(&small_file(3))?;
    let metadata = file.metadata();
    assert_eq!((metadata.get::<usize>("layers")?, metadata.find::<f32>("absent")?), (7, None));
    assert_eq!(
        metadata.list::<std::borrow::Cow<'_, str>>("names", 9)?,
        Some(vec!["a".into(), "bé".into()])
    );
    assert_eq!(metadata.text("layers").unwrap_err().to_string(), "layers is I32(7), expected text");
    assert_eq!(Vec::from_iter(file.tensor_names()), ["matrix", "other"]);
    let row = [[1.0; 16], [13.0; 16]].concat();
    assert_eq!(values(&file.tensor("matrix")?.dequantize(&Device::Cpu)?)?, row.repeat(6));

    let error = candle_core::Error::from(file.tensor("other").unwrap_err());
    assert!(matches!(GgufError::of(&error), Some(GgufError::UnknownFormat { number: 19, .. })));
    assert!(error.to_string().contains("tensor other has format 19 (IQ1_S)"));
    Ok(())
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn a_layer_reads_its_file_a_few_rows_at_a_time() -> Result<()> {
    let temporary = TemporaryFile::new("large");
    let weight = temporary.open(&small_file(1024))?.tensor("matrix")?;
    // This weight is small enough to be packed on the calling thread, whose memory the allocator counts.
    let before = live_bytes();
    let (layer, peak) = with_peak(|| QuantizedLinear::from_weight(&weight, None, &Device::Cpu));
    assert!(((peak - before) as f64) < 1.05 * weight.size_in_bytes() as f64, "{}", peak - before);
    let x = candle_core::Tensor::full(127f32, 64, &Device::Cpu)?;
    assert_eq!(values(&layer?.forward(&x)?)?, [127.0 * 32.0 * 14.0; 1024]);

    std::fs::write(&temporary.0, b"")?;
    assert!(QuantizedLinear::from_weight(&weight, None, &Device::Cpu).is_err());
    Ok(())
}

#[test]
fn a_damaged_header_gives_an_error_or_readable_tensors_in_bounded_memory() {
    let temporary = TemporaryFile::new("damaged");
    let whole = small_file(3);
    for length in 0..whole.len() {
        assert!(temporary.open(&whole[..length]).is_err(), "{length}");
    }
    let mut rng = StdRng::seed_from_u64(1);
    let mut opened = 0;
    for _ in 0..2000 {
        let mut damaged = whole.clone();
        for _ in 0..rng.random_range(1..4) {
            damaged[rng.random_range(0..200)] =
                [0, 1, 8, 0x7f, 0xff, rng.random()][rng.random_range(0..6)];
        }
        let before = allocated_bytes();
        let Ok(file) = with_at_most(1 << 16, || temporary.open(&damaged)) else { continue };
        assert!(allocated_bytes() - before < 1 << 16);
        opened += 1;
        for weight in file.tensor_names().filter_map(|name| file.tensor(name).ok()) {
            weight.dequantize(&Device::Cpu).expect("a tensor inside the file");
        }
    }
    assert!(opened > 100, "{opened}");
}
