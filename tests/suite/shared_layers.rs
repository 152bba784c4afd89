//! Layers that attend to another layer's keys and values.

use candle_core::{DType, Device, Result};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{CacheConfig, Capacity, Draft, KvCache, LayerShape};
use candle_decode::nn::Attention;

use crate::support::data::{normal, values};
use crate::support::rows::bits;
use crate::support::{assert_refused, on_every_device};

const SHAPE: LayerShape = LayerShape::new(1, 8).scales(0.25, 0.5);

fn config(layers: &[LayerShape], dtype: DType) -> CacheConfig {
    CacheConfig::new(layers.iter().copied(), dtype, Capacity::tokens(64).page_size(4))
}

#[test]
fn a_shared_layer_takes_no_memory_and_has_the_bits_of_a_layer_with_the_same_keys() {
    on_every_device(|device| {
        let shared = LayerShape::shared_with;
        let windowed = SHAPE.window(6);
        let sharing = [SHAPE, shared(0), windowed, shared(2), shared(2).window(3)];
        let copying = [SHAPE, SHAPE, windowed, windowed, SHAPE.window(3)];
        let sources = [0, 0, 2, 2, 2];
        let tree = DraftTree::new([None, None, Some(1)])?;
        for dtype in [DType::F32, DType::F8E4M3] {
            assert_eq!(
                config(&sharing, dtype).bytes()?,
                config(&[SHAPE, windowed], dtype).bytes()?
            );
            let serve = |layers: &[LayerShape]| -> Result<Vec<u64>> {
                let mut cache = KvCache::new(&config(layers, dtype), device)?;
                let mut id = cache.add_sequence()?;
                let mut results = Vec::new();
                for round in 0..4 {
                    // The fork makes the step copy a page, and the compaction then moves two tokens.
                    id = cache.fork(id)?;
                    let mut step = cache.begin_draft_step(&[(id, 7, &tree)])?;
                    let rows = |seed| normal((7, 1, 8), DType::F32, 16 * round + seed, device);
                    for (layer, source) in sources.into_iter().enumerate() {
                        let has_own_keys = layer == source as usize || layers == copying;
                        if has_own_keys {
                            step.append(layer, &rows(source)?, &rows(source + 1)?)?;
                        }
                        let q = rows(8 + layer as u64)?;
                        results.extend(bits(&Attention::new(layer).attend(&q, &step)?)?);
                    }
                    step.commit()?;
                    let draft = Draft { length: cache.length(id)?, drafted: 3, accepted: &[1, 2] };
                    cache.keep_accepted(&[(id, draft)])?;
                }
                assert_eq!(values(&cache.read(1, id)?.1)?, values(&cache.read(0, id)?.1)?);
                Ok(results)
            };
            assert_eq!(serve(&sharing)?, serve(&copying)?);
        }
        Ok(())
    });
}

#[test]
fn a_shared_layer_is_written_only_through_its_source() {
    on_every_device(|device| {
        let layers = [SHAPE, LayerShape::shared_with(0), SHAPE];
        let mut cache = KvCache::new(&config(&layers, DType::F32), device)?;
        let id = cache.add_sequence()?;
        let x = normal((1, 1, 8), DType::F32, 1, device)?;
        let mut step = cache.begin_step(&[(id, 1)])?;
        let attention = Attention::new(1);
        let words = ["`layer` 1 shares", "layer 0", "Attention::attend"];
        assert_refused(step.append(1, &x, &x), &words);
        assert_refused(attention.forward(&x, &x, &x, &mut step), &words);
        assert_refused(attention.attend(&x, &step), &["layer 0", "an append to that layer first"]);
        step.append(0, &x, &x)?;
        assert_eq!(values(&attention.attend(&x, &step)?)?, values(&x)?);
        assert_refused(step.commit(), &["`layer` 2 has no new keys"]);
        Ok(())
    });
}

#[test]
fn a_shared_layer_must_fit_its_source() {
    let shared = LayerShape::shared_with;
    let refused = |layers: &[LayerShape], words: &[&str]| {
        assert_refused(KvCache::new(&config(layers, DType::F32), &Device::Cpu), words);
    };
    refused(&[shared(0)], &["`layers[0]`", "layer 0", "an earlier layer"]);
    refused(&[SHAPE, shared(2), SHAPE], &["`layers[1]`", "layer 2", "an earlier layer"]);
    refused(&[SHAPE, shared(0), shared(1)], &["`layers[2]`", "layer 1", "keys of its own"]);
    refused(&[SHAPE.window(4), shared(0).window(5)], &["`layers[1].window` is 5", "at most the 4"]);
    refused(&[SHAPE, shared(0).window(0)], &["`layers[1]`", "Some(0)"]);
    refused(&[SHAPE, shared(0).scales(2.0, 1.0)], &["`layers[1].scales`", "those of layer 0"]);
}
