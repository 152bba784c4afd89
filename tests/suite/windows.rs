//! Layers with windows give their pages back.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape, SequenceId,
};
use candle_decode::nn::Attention;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{normal, values};
use crate::support::rows::bits;
use crate::support::serving::Serving;
use crate::support::{assert_refused, on_every_device, on_the_host};

const SHAPE: LayerShape = LayerShape::new(1, 64);

/// A cache of bf16 with one sequence, beside a twin that frees nothing.
struct Twins {
    caches: [KvCache; 2],
    ids: [SequenceId; 2],
    /// The heads and the window of each layer.
    layers: Vec<(usize, Option<usize>)>,
    device: Device,
}

impl Twins {
    fn new(layers: &[(usize, Option<usize>)], tokens: usize, device: &Device) -> Result<Self> {
        let cache = |tokens, has_windows: bool| {
            let shapes = layers.iter().map(|&(heads, window)| {
                let shape = LayerShape::new(heads, 64);
                window.filter(|_| has_windows).map_or(shape, |window| shape.window(window))
            });
            let capacity = Capacity::tokens(tokens).page_size(16);
            KvCache::new(&CacheConfig::new(shapes, DType::BF16, capacity), device)
        };
        let mut caches = [cache(tokens, true)?, cache(1024, false)?];
        let ids = [caches[0].add_sequence()?, caches[1].add_sequence()?];
        Ok(Self { caches, ids, layers: layers.to_vec(), device: device.clone() })
    }

    /// Takes a step in both, after the first's free pages were filled with NaN. The bits must be the same.
    fn step(&mut self, new: usize, tree: &DraftTree) -> Result<()> {
        let cache = &mut self.caches[0];
        let (filler, free) = (cache.add_sequence()?, cache.free_tokens());
        let mut step = cache.begin_step(&[(filler, free)])?;
        for (layer, &(heads, _)) in self.layers.iter().enumerate() {
            let nan = Tensor::new(f32::NAN, &self.device)?.broadcast_as((free, heads, 64))?;
            step.append(layer, &nan, &nan)?;
        }
        drop(step);
        cache.remove(filler)?;

        let angles = normal((1024, 32), DType::F32, 1, &self.device)?;
        let rope = candle_decode::Rope::halves(&angles, &angles)?;
        let mut results = [Vec::new(), Vec::new()];
        for ((cache, id), results) in self.caches.iter_mut().zip(self.ids).zip(&mut results) {
            let seed = 8 * cache.length(id)? as u64;
            let mut step = cache.begin_draft_step(&[(id, new, tree)])?;
            for (layer, &(heads, window)) in self.layers.iter().enumerate() {
                let x = normal((new, heads, 64), DType::BF16, seed + layer as u64, &self.device)?;
                let attention =
                    Attention::new(layer).rope(rope.clone()).scale(1e-3).sliding_window(window);
                results.extend(bits(&attention.forward(&x, &x, &x, &mut step)?)?);
            }
            step.commit()?;
        }
        assert!(!results[0].contains(&u64::MAX), "a NaN");
        assert!(results[0] == results[1], "the results differ");
        Ok(())
    }

    fn feed(&mut self, new: usize) -> Result<()> {
        self.step(new, &DraftTree::default())
    }

    fn keep(&mut self, drafted: usize, accepted: &[usize]) -> Result<()> {
        for (cache, id) in self.caches.iter_mut().zip(self.ids) {
            cache.keep_accepted(&[(id, Draft { length: cache.length(id)?, drafted, accepted })])?;
        }
        Ok(())
    }
}

#[test]
fn rejected_drafts_do_not_cost_a_window_its_oldest_keys() {
    on_every_device(|device| {
        let siblings = DraftTree::new([None, None, Some(1), Some(2)])?;
        for tree in [DraftTree::chain(4), siblings] {
            let mut twins = Twins::new(&[(1, Some(128))], 192, device)?;
            twins.feed(157)?;
            twins.step(5, &tree)?;
            twins.keep(4, &[])?;
            twins.feed(1)?;
        }

        // A draft model feeds its drafts one by one, and learns of their fate later.
        let mut twins = Twins::new(&[(1, Some(20))], 64, device)?;
        twins.feed(34)?;
        (0..3).try_for_each(|_| twins.step(1, &DraftTree::chain(1)))?;
        assert_eq!(twins.caches[0].used_tokens(), 48);
        twins.keep(3, &[0])?;
        assert_eq!(twins.caches[0].used_tokens(), 32);
        twins.feed(1)
    });
}

#[test]
fn a_window_moves_on_when_the_committed_token_is_the_root_of_each_tree() {
    on_every_device(|device| {
        let mut twins = Twins::new(&[(1, Some(5))], 48, device)?;
        for _ in 0..6 {
            twins.step(12, &DraftTree::chain(12))?;
            twins.keep(11, &[0, 1, 2, 3, 4, 5, 6, 7, 8])?;
        }
        assert_eq!(
            (twins.caches[0].length(twins.ids[0])?, twins.caches[0].used_tokens()),
            (60, 16)
        );
        Ok(())
    });
}

#[test]
fn a_sequence_runs_on_past_the_size_of_the_cache() {
    on_every_device(|device| {
        let mut twins = Twins::new(&[(1, Some(40)), (1, Some(7))], 80, device)?;
        for new in [30, 1, 17, 33, 1, 1, 9].repeat(3) {
            twins.feed(new)?;
        }
        let (cache, id) = (&mut twins.caches[0], twins.ids[0]);
        // Of 276 tokens, one layer holds those from 224 on, and the other those from 256 on.
        assert_eq!((cache.length(id)?, cache.used_tokens(), cache.free_tokens()), (276, 48, 32));
        assert!(cache.fits(&[(id, 44)])?);
        let error = cache.begin_step(&[(id, 45)]).unwrap_err();
        assert!(matches!(
            error,
            CacheError::Full { needed_pages: 3, free_pages: 2, sequence: Some(_), .. }
        ));
        cache.remove(id)?;
        assert_eq!(cache.free_tokens(), 80);
        Ok(())
    });
}

#[test]
fn narrow_layers_share_a_page_and_keep_their_bits() {
    on_every_device(|device| {
        let mut twins = Twins::new(&[(1, None), (3, Some(20)), (2, None)], 96, device)?;
        [70, 1, 20].into_iter().try_for_each(|new| twins.feed(new))?;
        twins.step(4, &DraftTree::new([None, None, Some(1)])?)?;
        twins.keep(3, &[1, 2])?;
        twins.feed(1)?;
        let [found, expected] = [0, 1].map(|twin| twins.caches[twin].read(0, twins.ids[twin]));
        assert_eq!(values(&found?.1)?, values(&expected?.1)?);
        Ok(())
    });
}

#[test]
fn what_needs_freed_pages_is_refused_with_its_limit() {
    on_every_device(|device| {
        let mut twins = Twins::new(&[(1, None), (1, Some(20))], 96, device)?;
        twins.feed(60)?;
        let (cache, id) = (&mut twins.caches[0], twins.ids[0]);
        assert_refused(cache.truncate(id, 50), &["KvCache::truncate", "is 50", "at least 51"]);
        assert_refused(cache.read(1, id), &["KvCache::read", "`layer` 1", "token 32"]);
        assert_refused(cache.read_from(1, id, 61), &["`start` is 61", "60"]);
        let draft = Draft { length: 60, drafted: 10, accepted: &[] };
        assert_refused(cache.keep_accepted(&[(id, draft)]), &["drafted", "is 10", "at most 9"]);
        assert_eq!(cache.read(0, id)?.0.dims(), [1, 60, 64]);

        let (mut step, x) =
            (cache.begin_step(&[(id, 1)])?, normal((1, 1, 64), DType::BF16, 1, device)?);
        let refused = Attention::new(1).sliding_window(21).forward(&x, &x, &x, &mut step);
        assert_refused(refused, &["`sliding_window`", "Some(21)", "at most the 20"]);
        assert_refused(step.read(1, id), &["appended"]);
        Attention::new(1).sliding_window(19).forward(&x, &x, &x, &mut step)?;
        assert_refused(step.read(1, id), &["Step::read", "token 32"]);
        assert_eq!(values(&step.read_from(1, id, 60)?.0)?, values(&x)?);
        drop(step);

        (0..2).try_for_each(|twin| twins.caches[twin].truncate(twins.ids[twin], 51))?;
        twins.feed(1)?;
        (0..2).try_for_each(|twin| twins.caches[twin].truncate(twins.ids[twin], 0))?;
        twins.feed(3)?;
        let config = CacheConfig::new([SHAPE.window(0)], DType::F32, Capacity::tokens(32));
        assert_refused(config.bytes(), &["layers[0]", "Some(0)"]);
        Ok(())
    });
}

#[test]
fn attention_takes_the_layers_window_unless_it_has_its_own() {
    on_every_device(|device| {
        for capacity in [Capacity::tokens(8).page_size(2), Capacity::dense(1, 8)] {
            let config = CacheConfig::new([LayerShape::new(1, 1).window(2)], DType::F32, capacity);
            let mut cache = KvCache::new(&config, device)?;
            let id = cache.add_sequence()?;
            let mut step = cache.begin_step(&[(id, 4)])?;
            // With equal keys, each token's result is the mean of the values that it sees.
            let k = Tensor::new(&[[[0f32]]; 4], device)?;
            let v = Tensor::new(&[[[2f32]], [[4.]], [[8.]], [[16.]]], device)?;
            for (attention, expected) in [
                (Attention::new(0), [2., 3., 6., 12.]),
                (Attention::new(0).sliding_window(None), [2., 3., 6., 12.]),
                (Attention::new(0).sliding_window(1), [2., 4., 8., 16.]),
            ] {
                assert_eq!(values(&attention.forward(&k, &k, &v, &mut step)?)?, expected);
                assert_eq!(values(&attention.attend(&k, &step)?)?, expected);
            }
        }
        Ok(())
    });
}

#[test]
fn each_layers_table_leads_to_its_keys() {
    on_every_device(|device| {
        let mut twins = Twins::new(&[(1, None), (1, Some(20))], 96, device)?;
        twins.feed(60)?;
        let expected = [0, 1].map(|layer| twins.caches[1].read(layer, twins.ids[1]));
        let step = twins.caches[0].begin_step(&[(twins.ids[0], 1)])?;
        assert_refused(step.page_table(), &["Step::page_table", "layer_page_table"]);
        for (layer, expected) in expected.into_iter().enumerate() {
            let table = step.layer_page_table(layer)?.to_vec2::<u32>()?.remove(0);
            assert_eq!((table.len(), table[..2] == [0, 0]), (4, layer == 1));
            let found = step.pages(layer)?.0.get(table[2] as usize)?.get(5)?;
            assert_eq!(values(&found)?, values(&expected?.0.narrow(1, 37, 1)?)?);
        }
        Ok(())
    });
}

#[test]
fn a_dense_cache_frees_nothing() -> Result<()> {
    let config = CacheConfig::new([SHAPE, SHAPE.window(1)], DType::F32, Capacity::dense(1, 8));
    let mut cache = KvCache::new(&config, &Device::Cpu)?;
    let (id, x) = (cache.add_sequence()?, normal((8, 1, 64), DType::F32, 1, &Device::Cpu)?);
    let mut step = cache.begin_step(&[(id, 8)])?;
    (0..2).try_for_each(|layer| step.append(layer, &x, &x))?;
    assert_eq!(step.page_table()?.dims(), [1, 1]);
    step.commit()?;
    assert_eq!(values(&cache.read(1, id)?.0)?, values(&x)?);
    Ok(())
}

#[test]
fn random_calls_with_windows_fp8_and_prefixes() {
    on_every_device(|device| {
        let (mut hits, mut evictions) = (0, 0);
        for seed in 0..if on_the_host(device) { 120 } else { 5 } {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut choose = |range| rng.random_range(range);
            let mut serving = Serving::new(&mut choose, device)?;
            (0..120).try_for_each(|_| serving.call())?;
            let stats = serving.finish()?;
            hits += stats.hits;
            evictions += stats.evictions;
        }
        assert!(hits >= 10 && evictions >= 10, "{hits} hits and {evictions} evictions");
        Ok(())
    });
}
