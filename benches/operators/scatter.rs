use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, scatter};

use crate::table::{Table, assert_close, bytes};

const BATCH: usize = 16;

pub fn rows(table: &mut Table) -> Result<()> {
    let past: Vec<u32> = (0..BATCH as u32).map(|sequence| 40 * sequence + 7).collect();
    let past_lengths = Tensor::new(&past[..], &Device::Cpu)?;
    for (heads, tokens) in [(8, 1), (8, 256)].into_iter().chain(table.on_gpu((64, 256))) {
        let cache = || Tensor::zeros((BATCH, heads, 1024, 128), DType::BF16, &table.device);
        let (ours_caches, stock_caches) = ([cache()?, cache()?], [cache()?, cache()?]);
        let k = table.normal((BATCH, heads, tokens, 128), DType::BF16)?;
        let v = k.neg()?;
        let ours = || scatter(&ours_caches[0], &ours_caches[1], &k, &v, &past_lengths);
        let stock = || {
            for (cache, new) in stock_caches.iter().zip([&k, &v]) {
                for (sequence, &past) in past.iter().enumerate() {
                    cache.narrow(0, sequence, 1)?.slice_set(
                        &new.narrow(0, sequence, 1)?,
                        2,
                        past as usize,
                    )?;
                }
            }
            Ok(())
        };
        ours().and_then(|()| stock())?;
        ours_caches.iter().zip(&stock_caches).try_for_each(|(a, b)| assert_close(a, b, 0.0))?;
        table.row(
            &format!("`scatter` of {tokens} into [16, {heads}, 1024, 128] bf16"),
            2 * bytes(&k),
            ours,
            stock,
        );
    }
    [10, 10_000].into_iter().try_for_each(|position| step(table, position))
}

/// A whole step of one layer, against the concatenation that candle-transformers' models do.
fn step(table: &mut Table, position: usize) -> Result<()> {
    let config =
        CacheConfig::new([LayerShape::new(8, 128)], DType::BF16, Capacity::dense(1, 10_001));
    let mut cache = KvCache::new(&config, &table.device)?;
    let sequence = cache.add_sequence()?;
    let mut append = |new: &Tensor, past: usize| {
        cache.truncate(sequence, past)?;
        let mut step = cache.begin_step(&[(sequence, new.dim(0)?)])?;
        step.append(0, new, new)?;
        step.commit()
    };
    let (earlier, new) =
        (table.normal((position, 8, 128), DType::BF16)?, table.normal((1, 8, 128), DType::BF16)?);
    append(&earlier, 0)?;
    let by_head = [earlier.transpose(0, 1)?.contiguous()?, new.transpose(0, 1)?.contiguous()?];
    let stock = || Ok([Tensor::cat(&by_head, 1)?, Tensor::cat(&by_head, 1)?]);
    let case = format!("`KvCache` step at position {position}, 8 heads of 128 bf16");
    table.row(&case, 2 * bytes(&new), || append(&new, position), stock);
    append(&new, position)?;
    assert_close(&cache.read(0, sequence)?.0, &stock()?[0], 0.0)
}
