//! Random tensors and caches, made quickly on the device.

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Shape, Tensor};
use candle_decode::kv_cache::{KvCache, SequenceId};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

/// A prime, so that no two rows of a tensor are alike.
const PERIOD: usize = 65_521;

/// Normally distributed bf16 values. The host draws one period, and the device repeats it.
pub fn normal(
    shape: impl Into<Shape>,
    deviation: f32,
    device: &Device,
) -> candle_core::Result<Tensor> {
    let shape = shape.into();
    let count = shape.elem_count();
    let mut rng = StdRng::seed_from_u64(count as u64);
    let period = (0..PERIOD.min(count))
        .map(|_| deviation * rng.sample::<f32, _>(rand_distr::StandardNormal));
    let period = Tensor::from_iter(period.map(half::bf16::from_f32), device)?;
    let repeated = period.broadcast_left(count.div_ceil(PERIOD))?.flatten_all()?;
    repeated.narrow(0, 0, count)?.reshape(shape)
}

/// Every row is right to bf16's rounding, relative to its norm. NaN fails.
pub fn check_rows(found: &Tensor, expected: &Tensor) -> Result<()> {
    let (found, expected) = (found.to_dtype(DType::F32)?, expected.to_dtype(DType::F32)?);
    let errors =
        (found - &expected)?.sqr()?.sum(D::Minus1)?.div(&expected.sqr()?.sum(D::Minus1)?)?;
    let wrong = errors
        .sqrt()?
        .flatten_all()?
        .to_vec1::<f32>()?
        .into_iter()
        .find(|error| !(0.0..1e-2).contains(error));
    ensure!(wrong.is_none(), "a row is off by {wrong:?}");
    Ok(())
}

/// Adds sequences to an empty cache, in shuffled pages. Each has `past` in every layer, as keys and as values.
pub fn fill(
    cache: &mut KvCache,
    layers: usize,
    sequences: usize,
    past: &Tensor,
) -> Result<Vec<SequenceId>> {
    let append = |cache: &mut KvCache, shares: &[(SequenceId, usize)], rows: &Tensor| {
        let mut step = cache.begin_step(shares)?;
        (0..layers).try_for_each(|layer| step.append(layer, rows, rows))?;
        step.commit()
    };
    // Pages are handed out again in the order in which they came back.
    let pages = cache.free_tokens() / cache.page_size();
    let fillers = (0..pages).map(|_| Ok((cache.add_sequence()?, 1)));
    let mut fillers = fillers.collect::<Result<Vec<_>>>()?;
    append(
        cache,
        &fillers,
        &Tensor::zeros((pages, past.dim(1)?, past.dim(2)?), past.dtype(), past.device())?,
    )?;
    fillers.shuffle(&mut StdRng::seed_from_u64(0));
    fillers.into_iter().try_for_each(|(filler, _)| cache.remove(filler))?;

    let add = |_| {
        let sequence = cache.add_sequence()?;
        append(cache, &[(sequence, past.dim(0)?)], past)?;
        Ok(sequence)
    };
    (0..sequences).map(add).collect()
}
