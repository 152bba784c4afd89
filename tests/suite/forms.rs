//! A GPU has several kernels for some calls. Which one runs never changes a bit.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{Capacity, Step};
use candle_decode::nn::Attention;
use candle_decode::{Rope, add_rms_norm, causal_softmax, gelu_mul, rms_norm, silu_mul};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::attention::spoiled_cache;
use crate::support::data::{noise, normal, normal_values, storage_bytes, tensor, values};
use crate::support::driver::{launched, launching};
use crate::support::rows::bits;
use crate::support::views::View;
use crate::support::{FLOATS, for_all, on_every_device};

/// The same rows twice: aligned to 16 bytes, and one element off. Some values are special.
fn aligned_and_shifted(
    dims: [usize; 2],
    dtype: DType,
    seed: u64,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let count = dims[0] * dims[1];
    let mut data = normal_values(count, 2.0, seed);
    (data[1], data[count - 2]) = (f32::NEG_INFINITY, f32::NAN);
    let shifted = tensor(&[&[0.0], &data[..]].concat(), count + 1, dtype, device)?;
    Ok([tensor(&data, &dims, dtype, device)?, shifted.narrow(0, 1, count)?.reshape(&dims)?])
}

#[test]
fn dense_and_strided_rows_have_the_same_bits() {
    on_every_device(|device| {
        for (index, columns) in
            [8, 128, 520, 1032, 2048, 4096, 8192, 8200, 16_384].into_iter().enumerate()
        {
            for (at, dtype) in FLOATS.into_iter().enumerate() {
                let x = aligned_and_shifted([7, columns], dtype, 1, device)?;
                let other = aligned_and_shifted([7, columns], dtype, 2, device)?;
                let weight = normal(columns, FLOATS[(index + at) % 3], 3, device)?;
                let results = |form: usize, prefix: &str| {
                    let (x, other) = (&x[form], &other[form]);
                    let name = |operator| format!("{prefix}{operator}_{dtype:?}");
                    let (sum, normed) = launching(device, &name("rms_norm_add"), || {
                        add_rms_norm(x, other, &weight, 1e-5)
                    })?;
                    let results = [
                        sum,
                        normed,
                        launching(device, &name("rms_norm"), || rms_norm(x, &weight, 1e-5))?,
                        launching(device, &name("causal_softmax"), || causal_softmax(x))?,
                        launching(device, &name("gated"), || silu_mul(x, other))?,
                        launching(device, &name("gated"), || gelu_mul(x, other))?,
                    ];
                    results.iter().map(bits).collect::<Result<Vec<_>>>()
                };
                assert!(results(0, "dense_")? == results(1, "")?, "{columns} in {dtype:?}");
            }
        }
        Ok(())
    });
}

/// The bytes of the layer's whole storage.
fn cached(step: &Step<'_>) -> Result<Vec<u8>> {
    storage_bytes(&step.pages(0)?.0)
}

#[test]
fn rotating_and_appending_at_once_has_the_bits_of_the_separate_calls() {
    let one_dtype = select(&FLOATS[..]).prop_map(|dtype| [dtype; 4]);
    let dtypes = prop_oneof![2 => one_dtype, 1 => prop::array::uniform4(select(&FLOATS[..]))];
    let sizes = select(vec![(64, 32), (64, 32), (80, 16), (32, 8), (24, 12), (21, 3), (9, 4)]);
    let view = prop_oneof![Just(View::contiguous(3)), View::any(3)];
    let case = (dtypes, sizes, any::<bool>(), view, 1..3usize, 1..4usize, select(vec![3, 16]));
    on_every_device(|device| {
        let forms = std::cell::RefCell::new(std::collections::BTreeSet::new());
        for_all(
            64,
            &case,
            |(dtypes, (head_dim, pairs), interleaved, view, kv_heads, group, page_size)| {
                let [cache_dtype, q_dtype, k_dtype, v_dtype] = dtypes;
                let (cos, sin) = (
                    normal((9, pairs), DType::F32, 1, device)?,
                    normal((9, pairs), DType::F32, 2, device)?,
                );
                let rope = if interleaved {
                    Rope::interleaved(&cos, &sin)
                } else {
                    Rope::halves(&cos, &sin)
                }?;
                let dims = [7, kv_heads, head_dim];
                let q = view.make(&[7, kv_heads * group, head_dim], |room| {
                    normal(room, q_dtype, 3, device)
                })?;
                let k = view.make(&dims, |room| normal(room, k_dtype, 4, device))?;
                let v = view.make(&dims, |room| noise(&[room], v_dtype, 5, device))?;

                let capacity = Capacity::tokens(48).page_size(page_size);
                let mut cache = spoiled_cache([kv_heads, head_dim], cache_dtype, capacity, device)?;
                let (first, second) = (cache.add_sequence()?, cache.add_sequence()?);
                let mut step = cache.begin_step(&[(first, 7)])?;
                step.append(0, &k, &k)?;
                step.commit()?;
                let mut step = cache.begin_step(&[(first, 2), (second, 5)])?;
                let plain = Attention::new(0).scale(0.01);
                let (layer, finite) = (plain.clone().rope(rope.clone()), &k);

                // Values of arbitrary bits show whether NaNs keep theirs, and finite ones test the queries.
                for v in [&v, finite] {
                    let (fused, kernels) = launched(|| layer.forward(&q, &k, v, &mut step))?;
                    forms.borrow_mut().extend(kernels.into_iter().flatten().take(1));
                    let written = cached(&step)?;
                    step.append(0, &k.zeros_like()?, &k.zeros_like()?)?;
                    step.append(0, &step.rotate(&rope, &k)?, v)?;
                    assert!(cached(&step)? == written);
                    assert!(
                        bits(&fused)? == bits(&plain.attend(&step.rotate(&rope, &q)?, &step)?)?
                    );
                }
                Ok(())
            },
        )?;
        // On the stand-in, both forms ran for each dtype.
        let forms = forms.into_inner();
        assert!(forms.iter().all(|kernel| kernel.starts_with("rotate_and_append")), "{forms:?}");
        let is_logged = device.is_cuda() && crate::support::driver::is_stand_in();
        assert_eq!(forms.len(), if is_logged { 6 } else { 0 }, "{forms:?}");
        Ok(())
    });
}

#[test]
fn inputs_that_are_views_of_the_cache_are_read_before_it_changes() {
    on_every_device(|device| {
        let table = normal((4, 4), DType::F32, 1, device)?;
        let layer = Attention::new(0).rope(Rope::halves(&table, &table)?).scale(0.01);
        let mut cache = spoiled_cache([1, 8], DType::F32, Capacity::dense(1, 4), device)?;
        let (id, x) = (cache.add_sequence()?, normal((4, 1, 8), DType::F32, 2, device)?);
        let mut step = cache.begin_step(&[(id, 4)])?;
        let expected = values(&layer.forward(&x, &x, &x, &mut step)?)?;
        step.append(0, &x, &x)?;
        // The keys' place now holds the values to append, and the other way round.
        let (keys, held_values) = step.read(0, id)?;
        let (v, k) = (keys.transpose(0, 1)?, held_values.transpose(0, 1)?);
        assert_eq!(values(&layer.forward(&v, &k, &v, &mut step)?)?, expected);
        Ok(())
    });
}
