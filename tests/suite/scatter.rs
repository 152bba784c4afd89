use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_decode::kv_cache::scatter;
use proptest::prelude::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{Expected, noise, offsets, storage_bytes};
use crate::support::views::View;
use crate::support::{FLOATS, assert_refused, byte_dtypes, for_all, on_every_device};

/// Scatters, and compares every byte of the caches' storage with a plain loop.
fn check(
    caches: [&Tensor; 2],
    new: [&Tensor; 2],
    one_storage: bool,
    past: &[usize],
    lengths: DType,
) -> Result<()> {
    let mut expected = vec![Expected::unchanged(caches[0])?];
    if !one_storage {
        expected.push(Expected::unchanged(caches[1])?);
    }
    for (half, (cache, new)) in caches.into_iter().zip(new).enumerate() {
        let (source, expected) =
            (storage_bytes(new)?, &mut expected[if one_storage { 0 } else { half }]);
        for (sequence, &past) in past.iter().enumerate() {
            let to = offsets(&cache.i(sequence)?.narrow(1, past, new.dim(2)?)?);
            to.into_iter()
                .zip(offsets(&new.i(sequence)?))
                .for_each(|(to, from)| expected.copy(to, &source, from));
        }
    }
    let past =
        Tensor::from_iter(past.iter().map(|&past| past as i64), &Device::Cpu)?.to_dtype(lengths)?;
    // Both places that lengths may be in.
    let past = if lengths == DType::U32 { past } else { past.to_device(caches[0].device())? };
    scatter(caches[0], caches[1], new[0], new[1], &past)?;
    expected.iter().try_for_each(Expected::assert)
}

#[test]
fn reference_cases_match_a_loop_and_candle() {
    let cases = [
        ([1, 1, 8, 1], None),
        ([1, 8, 32, 32], None),
        ([8, 8, 64, 32], None),
        ([1, 32, 8, 64], Some([32768, 1024, 64, 1])),
        ([4, 8, 32, 16], Some([65536, 8192, 256, 16])),
        ([8, 16, 64, 128], Some([8388608, 524288, 8192, 1])),
        ([1, 2, 2304, 128], Some([589824, 294912, 128, 1])),
    ];
    on_every_device(|device| {
        let mut rng = SmallRng::seed_from_u64(1);
        for ((dims @ [batch, heads, slots, head_dim], strides), dtype) in
            cases.into_iter().flat_map(|c| FLOATS.map(|t| (c, t)))
        {
            let view =
                strides.map_or(View::contiguous(4), |strides| View::with_strides(&dims, &strides));
            let cache = |seed| view.make(&dims, |room| noise(&[room], dtype, seed, device));
            let tokens = rng.random_range(1..slots);
            let new = |seed| noise(&[batch, heads, tokens, head_dim], dtype, seed, device);
            let past: Vec<usize> =
                (0..batch).map(|_| rng.random_range(0..=slots - tokens)).collect();
            let (k_cache, k) = (cache(1)?, new(3)?);
            let on_host = |tensor: &Tensor| tensor.to_device(&Device::Cpu)?.force_contiguous();
            let (with_candle, new_keys) = (on_host(&k_cache)?, on_host(&k)?);
            for (sequence, &past) in past.iter().enumerate() {
                with_candle.i(sequence)?.slice_set(&new_keys.i(sequence)?, 1, past)?;
            }
            check([&k_cache, &cache(2)?], [&k, &new(4)?], false, &past, DType::I64)?;
            assert!(storage_bytes(&on_host(&k_cache)?)? == storage_bytes(&with_candle)?);
        }
        Ok(())
    });
}

#[test]
fn any_views_dtypes_and_sharing() {
    on_every_device(|device| {
        let sizes =
            (1..4usize, 1..4usize, 1..7usize, prop::sample::select(vec![1, 3, 8, 16, 31, 32, 33]));
        let lengths = prop::sample::select(vec![DType::I64, DType::I32, DType::U32]);
        let views = (View::any(5), [View::any(4), View::any(4), View::any(4), View::any(4)]);
        let cases = (
            sizes,
            prop::sample::select(byte_dtypes(device)),
            lengths,
            views,
            any::<([bool; 3], u64)>(),
        );
        for_all(
            400,
            cases,
            |((batch, heads, slots, k_dim), dtype, lengths, (layer, views), (flags, seed))| {
                let [halves, k_in_cache, v_repeats] = flags;
                let mut rng = SmallRng::seed_from_u64(seed);
                let tokens = rng.random_range(1..=slots);
                let past: Vec<usize> =
                    (0..batch).map(|_| rng.random_range(0..=slots - tokens)).collect();
                let v_dim = if halves || seed % 2 == 0 { k_dim } else { k_dim + 8 };
                let own = |index: usize, dims: [usize; 4]| {
                    views[index].make(&dims, |room| noise(&[room], dtype, index as u64, device))
                };

                let (k_cache, v_cache) = if halves {
                    let layer = layer.make(&[batch, 2, heads, slots, k_dim], |room| {
                        noise(&[room], dtype, 9, device)
                    })?;
                    (layer.narrow(1, 0, 1)?.squeeze(1)?, layer.narrow(1, 1, 1)?.squeeze(1)?)
                } else {
                    (own(0, [batch, heads, slots, k_dim])?, own(1, [batch, heads, slots, v_dim])?)
                };
                // The sources cross over, so that writing K first would spoil the new values.
                let from = rng.random_range(0..=slots - tokens);
                let (k, v) = if k_in_cache && v_dim == k_dim {
                    (v_cache.narrow(2, from, tokens)?, k_cache.narrow(2, from, tokens)?)
                } else {
                    (own(2, [batch, heads, tokens, k_dim])?, own(3, [batch, heads, tokens, v_dim])?)
                };
                let v = if v_repeats {
                    v.narrow(seed as usize % 4, 0, 1)?.broadcast_as(v.dims())?
                } else {
                    v
                };
                check([&k_cache, &v_cache], [&k, &v], halves, &past, lengths)
            },
        )
    });
}

#[test]
fn a_cache_onto_itself_and_from_another_range() {
    on_every_device(|device| {
        let both = noise(&[4, 2, 3, 8], DType::F16, 1, device)?;
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| both.narrow(0, index, 1).unwrap());
        check([&a, &b], [&a, &b], true, &[0], DType::U32)?;
        check([&a, &b], [&c.narrow(2, 0, 2)?, &d.narrow(2, 1, 2)?], true, &[1], DType::U32)
    });
}

#[test]
#[ignore = "reserves 6 GiB"]
fn an_overlapping_source_with_offsets_beyond_32_bits() {
    on_every_device(|device| {
        let all = Tensor::zeros((3, 1, (1 << 31) + 8, 1), DType::U8, device)?;
        let view = |start| all.narrow(2, start, 2);
        let (new, past) =
            (noise(&[3, 1, 2, 1], DType::U8, 1, device)?, Tensor::new(&[0u32; 3], &Device::Cpu)?);
        let spare = new.zeros_like()?;
        scatter(&view(0)?, &spare, &new, &new, &past)?;
        scatter(&view(1)?, &spare, &view(0)?, &new, &past)?;
        scatter(&spare, &new.zeros_like()?, &view(1)?, &new, &past)?;
        assert_eq!(storage_bytes(&spare)?, storage_bytes(&new)?);
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument_and_write_nothing() {
    on_every_device(|device| {
        let make = |dims: [usize; 4], seed| noise(&dims, DType::F32, seed, device);
        let (k_cache, v_cache, new) =
            (make([2, 2, 8, 4], 1)?, make([2, 2, 8, 4], 2)?, make([2, 2, 3, 4], 3)?);
        let before = [Expected::unchanged(&k_cache)?, Expected::unchanged(&v_cache)?];
        let past = Tensor::new(&[0i64, 5], device)?;
        for length in [6, -1, i64::MAX, i64::MIN, 1 << 32] {
            let refused =
                scatter(&k_cache, &v_cache, &new, &new, &Tensor::new(&[0, length], device)?);
            assert_refused(
                refused,
                &["scatter", "past_lengths[1]", &length.to_string(), "8 slots"],
            );
        }
        let with_past = |past: &Tensor| scatter(&k_cache, &v_cache, &new, &new, past);
        assert_refused(with_past(&Tensor::new(&[0f32, 0.], device)?), &["`past_lengths`", "F32"]);
        assert_refused(with_past(&past.narrow(0, 0, 1)?), &["`past_lengths`", "[1]", "[2]"]);

        let with_v = |v_cache: &Tensor, v: &Tensor| scatter(&k_cache, v_cache, &new, v, &past);
        assert_refused(
            with_v(&v_cache, &make([2, 2, 2, 4], 4)?),
            &["`v`", "[2, 2, 2, 4]", "[2, 2, 3, 4]"],
        );
        assert_refused(
            with_v(&v_cache, &noise(new.dims(), DType::F16, 4, device)?),
            &["`v`", "F16", "F32"],
        );
        assert_refused(with_v(&v_cache.narrow(2, 0, 7)?, &new), &["`v_cache`", "[2, 2, 7, 4]"]);
        assert_refused(with_v(&k_cache, &new), &["`v_cache`", "overlaps `k_cache`"]);
        assert_refused(with_v(&k_cache.transpose(0, 1)?, &new), &["`v_cache`", "overlaps"]);
        assert_refused(
            with_v(&v_cache.narrow(1, 0, 1)?.broadcast_as((2, 2, 8, 4))?, &new),
            &["`v_cache`", "repeats"],
        );
        assert_refused(
            scatter(&k_cache.i(0)?, &v_cache, &new, &new, &past),
            &["`k_cache`", "[2, 8, 4]"],
        );
        assert_refused(scatter(&k_cache, &v_cache, &new.i(0)?, &new, &past), &["`k`", "[2, 3, 4]"]);
        before.iter().try_for_each(Expected::assert)
    });
}
