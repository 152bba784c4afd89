//! What an FP8 cache stores and gives back, and how an F16 cache saturates.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::Rope;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
use candle_decode::nn::Attention;

use crate::attention::tree;
use crate::support::attention::{AttentionCase, Share};
use crate::support::data::{normal, normal_values, offsets, storage_bytes, tensor, values};
use crate::support::{FLOATS, assert_refused, on_every_device, on_every_target};

const FP8: DType = DType::F8E4M3;
const NAN_BYTE: u8 = 0x7f;

/// The value of a byte, from the format's definition.
fn decoded(byte: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f64::from(byte & 7) / 8.0);
    let size = match exponent {
        _ if byte & NAN_BYTE == NAN_BYTE => f64::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f64.powi(exponent - 7),
    };
    if byte < 0x80 { size } else { -size }
}

/// The nearest finite byte, by a search. Of two, that is the even one.
fn encoded(value: f32) -> u8 {
    let size = f64::from(value.abs().min(1000.0));
    let distance = |byte: u8| ((decoded(byte) - size).abs().to_bits(), byte & 1);
    let nearest = (0..NAN_BYTE).min_by_key(|&byte| distance(byte)).unwrap();
    if value.is_nan() { NAN_BYTE } else { nearest | u8::from(value.is_sign_negative()) << 7 }
}

/// Every value of FP8 and every tie between two, each with its neighbours in f32, and the extremes.
fn hard_values() -> Vec<f32> {
    let pairs = (0..NAN_BYTE - 1).map(|byte| [decoded(byte), decoded(byte + 1)]);
    let points = pairs.flat_map(|[low, high]| [low as f32, ((low + high) / 2.0) as f32]);
    let points = points.flat_map(|point| [point.next_down(), point, point.next_up()]);
    let extremes = [448.0, 464.0, 465.0, 480.0, 1000.0, f32::MAX, f32::INFINITY, f32::NAN, 1e-30];
    points.chain(extremes).flat_map(|value| [value, -value]).collect()
}

/// Writes `[tokens, 1, head_dim]` as keys and values, through the fused kernel if there is a `rope`. Returns
/// both as they are stored and as they are read.
fn written(
    x: &Tensor,
    dtype: DType,
    [key_scale, value_scale]: [f32; 2],
    rope: Option<Rope>,
) -> Result<[(Tensor, Tensor); 2]> {
    let (tokens, _, head_dim) = x.dims3()?;
    let shape = LayerShape::new(1, head_dim).scales(key_scale, value_scale);
    let config = CacheConfig::new([shape], dtype, Capacity::tokens(tokens).page_size(1));
    let mut cache = KvCache::new(&config, x.device())?;
    let id = cache.add_sequence()?;
    let mut step = cache.begin_step(&[(id, tokens)])?;
    match rope {
        Some(rope) => {
            drop(Attention::new(0).rope(rope).sliding_window(1).forward(x, x, x, &mut step)?)
        }
        None => step.append(0, x, x)?,
    }
    let (stored, read) = (step.pages(0)?, step.read(0, id)?);
    Ok([(stored.0, read.0), (stored.1, read.1)])
}

/// One that leaves every element as it is, if the first two of each row are zeros.
fn idle_rope(tokens: usize, device: &Device) -> Result<Rope> {
    let table = |value| tensor(&vec![value; tokens], (tokens, 1), DType::F32, device);
    Rope::halves(&table(1.0)?, &table(0.0)?)
}

/// Rows of `head_dim` that start with two zeros, and hold all of `values` between them.
fn rows_of(values: &[f32], head_dim: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let rows = values.chunks(head_dim - 2).flat_map(|row| {
        [0.0; 2].into_iter().chain(row.iter().copied()).chain(std::iter::repeat(0.0)).take(head_dim)
    });
    let rows = Vec::from_iter(rows);
    tensor(&rows, (rows.len() / head_dim, 1, head_dim), dtype, device)
}

fn same(found: &[f64], expected: &[f64]) -> bool {
    let same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    found.len() == expected.len() && found.iter().zip(expected).all(same)
}

#[test]
fn fp8_rounds_to_nearest_even_and_saturates_to_the_same_bytes_everywhere() {
    let inputs = [hard_values(), normal_values(200, 30.0, 1)].concat();
    on_every_target(|device| {
        for (dtype, head_dim, scales) in [
            (DType::F32, 64, [1.0, 0.25]),
            (DType::F32, 37, [0.3, 7.0]),
            (DType::BF16, 48, [0.5, 1.0]),
            (DType::F16, 19, [1.0, 1e-3]),
        ] {
            let x = rows_of(&inputs, head_dim, dtype, device)?;
            let given = values(&x)?;
            let bytes = scales
                .map(|scale| Vec::from_iter(given.iter().map(|&x| encoded(x as f32 / scale))));
            for rope in [None, Some(idle_rope(x.dim(0)?, device)?)] {
                for (half, (stored, read)) in
                    written(&x, FP8, scales, rope)?.into_iter().enumerate()
                {
                    let all = storage_bytes(&stored)?;
                    assert_eq!(
                        Vec::from_iter(offsets(&stored).into_iter().map(|at| all[at])),
                        bytes[half]
                    );
                    let scaled = bytes[half]
                        .iter()
                        .map(|&byte| f64::from(decoded(byte) as f32 * scales[half]));
                    assert_eq!(read.dtype(), DType::F32);
                    assert!(same(&values(&read)?, &Vec::from_iter(scaled)));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn finite_values_saturate_in_f16() {
    let given = [-1e5, 7e4, 65520.0, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -0.0];
    let expected = [-65504.0, 65504.0, 65504.0, 65504.0, given[4], given[5], given[6], -0.0];
    on_every_target(|device| {
        for (dtype, head_dim) in [(DType::F32, 32), (DType::F32, 5), (DType::BF16, 32)] {
            // The largest f32 would round to infinity in bf16.
            let given = given.map(|value| if value == f32::MAX { 3e38 } else { value });
            let x = rows_of(&given, head_dim, dtype, device)?;
            let expected = values(&rows_of(&expected, head_dim, DType::F32, device)?)?;
            for rope in [None, Some(idle_rope(x.dim(0)?, device)?)] {
                for (_, read) in written(&x, DType::F16, [1.0; 2], rope)? {
                    assert!(same(&values(&read)?, &expected), "{:?}", values(&read)?);
                }
            }
        }
        Ok(())
    });
}

/// Attends over one token whose value holds every byte, and then over one whose key holds a NaN.
fn assert_attention_widens_every_byte(dtype: DType, device: &Device) -> Result<()> {
    let config = CacheConfig::new([LayerShape::new(1, 256)], FP8, Capacity::tokens(32));
    let mut cache = KvCache::new(&config, device)?;
    let id = cache.add_sequence()?;
    let all = Vec::from_iter((0..=255).map(|byte| decoded(byte) as f32));
    let (all, zeros) = (
        tensor(&all, (1, 1, 256), dtype, device)?,
        tensor(&[0.0; 256], (1, 1, 256), dtype, device)?,
    );
    let mut attend =
        |k, v| Attention::new(0).forward(&zeros, k, v, &mut cache.begin_step(&[(id, 1)])?);
    // A sum has no negative zero.
    let expected = Vec::from_iter((0..=255).map(|byte| decoded(byte) + 0.0));
    assert!(same(&values(&attend(&zeros, &all)?)?, &expected));
    assert!(values(&attend(&all, &zeros)?)?.iter().all(|result| result.is_nan()));
    Ok(())
}

#[test]
fn attention_widens_every_byte_and_keeps_nan() {
    on_every_target(|device| {
        FLOATS.into_iter().try_for_each(|dtype| assert_attention_widens_every_byte(dtype, device))
    });
}

#[test]
fn prefill_chunks_decode_and_trees_apply_the_scales() {
    let branching = Share { past: 60, undrafted: 1, tree: tree([0, 0, 1, 2, 0, 3]) };
    let scheduled = vec![Share::plain(0, 13), Share::plain(70, 9), Share::plain(600, 1), branching];
    on_every_target(|device| {
        for (shape, query_dtype, page_size, window, cap) in [
            ([1, 2, 64], DType::F32, Some(32), None, None),
            ([2, 1, 19], DType::BF16, Some(5), Some(33), Some(1.5)),
            ([1, 5, 72], DType::F16, None, Some(100), None),
            ([1, 1, 130], DType::F32, Some(16), Some(3), None),
            ([1, 1, 512], DType::F32, Some(16), Some(2), None),
        ] {
            let plain = AttentionCase::plain(shape, scheduled.clone());
            AttentionCase { cache_dtype: FP8, query_dtype, page_size, window, cap, ..plain }
                .check(device)?;
        }
        Ok(())
    });
}

#[test]
fn an_fp8_cache_takes_any_view_and_reads_any_length() {
    on_every_device(|device| {
        let config =
            CacheConfig::new([LayerShape::new(2, 8)], FP8, Capacity::tokens(8).page_size(4));
        assert_eq!(config.bytes()?, 8 * 2 * 2 * 8);
        let mut cache = KvCache::new(&config, device)?;
        let id = cache.add_sequence()?;
        let (keys, _) = cache.read(0, id)?;
        assert_eq!((keys.dims(), keys.dtype()), (&[2, 0, 8][..], DType::F32));

        let x = normal((8, 2, 3), DType::F16, 1, device)?.transpose(0, 2)?;
        let mut step = cache.begin_step(&[(id, 3)])?;
        step.append(0, &x, &x)?;
        let expected = Vec::from_iter(values(&x)?.into_iter().map(|x| decoded(encoded(x as f32))));
        assert_eq!(values(&step.read(0, id)?.1.transpose(0, 1)?)?, expected);
        Ok(())
    });
}

#[test]
fn scales_are_checked() {
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY, 1e-21] {
        let layers = [LayerShape::new(1, 8), LayerShape::new(1, 8).scales(1.0, scale)];
        let refused = CacheConfig::new(layers, FP8, Capacity::tokens(8)).bytes();
        assert_refused(refused, &["layers[1].scales", &format!("{scale:?}"), "1e-20 to 1e20"]);
    }
}
