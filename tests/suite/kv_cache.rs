use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape};
use proptest::prelude::*;

use crate::support::allocator::with_at_most;
use crate::support::attention::spoiled_cache;
use crate::support::data::{normal, values};
use crate::support::views::View;
use crate::support::{
    FLOATS, assert_refused, for_all, on_every_device, on_every_target, on_the_host,
};

const LAYERS: [(usize, usize); 2] = [(2, 8), (1, 33)];
const SEQUENCES: usize = 3;
const TOKENS: usize = 12;

fn new_cache(dtype: DType, device: &Device) -> Result<KvCache> {
    let layers = LAYERS.map(|(heads, head_dim)| LayerShape::new(heads, head_dim));
    KvCache::new(&CacheConfig::new(layers, dtype, Capacity::dense(SEQUENCES, TOKENS)), device)
}

#[test]
fn appending_converts_any_views() {
    let case = (prop::array::uniform3(prop::sample::select(&FLOATS[..])), View::any(3), 1..=TOKENS);
    on_every_target(|device| {
        for_all(32, &case, |([dtype, k_dtype, v_dtype], view, tokens)| {
            let mut cache = new_cache(dtype, device)?;
            let id = cache.add_sequence()?;
            let mut step = cache.begin_step(&[(id, tokens)])?;
            for (layer, (heads, head_dim)) in LAYERS.into_iter().enumerate() {
                let new = |dtype, seed| {
                    view.make(&[tokens, heads, head_dim], |room| normal(room, dtype, seed, device))
                };
                let (k, v) = (new(k_dtype, 1)?, new(v_dtype, 2)?);
                step.append(layer, &k, &v)?;
                let (keys, held_values) = step.read(layer, id)?;
                for (held, new) in [(keys, k), (held_values, v)] {
                    let rounded =
                        new.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_dtype(dtype)?;
                    assert_eq!(values(&held.transpose(0, 1)?)?, values(&rounded)?);
                }
            }
            Ok(())
        })
    });
}

#[test]
fn a_steps_tables_lead_to_its_keys() {
    on_every_device(|device| {
        let mut cache =
            spoiled_cache([2, 8], DType::F16, Capacity::tokens(24).page_size(4), device)?;
        let [a, idle, b] = [cache.add_sequence()?, cache.add_sequence()?, cache.add_sequence()?];
        let new = normal((9, 2, 8), DType::F16, 1, device)?;
        let mut step = cache.begin_step(&[(b, 9)])?;
        step.append(0, &new, &new)?;
        step.commit()?;

        let mut step = cache.begin_step(&[(a, 5), (idle, 0), (b, 1)])?;
        step.append(0, &new.narrow(0, 0, 6)?, &new.narrow(0, 3, 6)?)?;
        assert_eq!(step.logit_tokens()?.to_vec1::<u32>()?, [4, 5]);
        assert_eq!(step.cumulative_new_tokens()?.to_vec1::<u32>()?, [0, 5, 5, 6]);
        assert_eq!(step.cumulative_lengths()?.to_vec1::<u32>()?, [0, 5, 5, 15]);
        let (table, (keys, held_values)) = (step.page_table()?.to_vec2::<u32>()?, step.pages(0)?);
        assert_eq!((keys.dims(), &table[1][..]), (&[6, 4, 2, 8][..], &[0; 3][..]));
        for (row, position, key, value) in [(0, 0, 0, 3), (0, 4, 4, 7), (2, 6, 6, 6), (2, 9, 5, 8)]
        {
            let slot = |half: &Tensor| {
                values(&half.get(table[row][position / 4] as usize)?.get(position % 4)?)
            };
            assert_eq!(
                (slot(&keys)?, slot(&held_values)?),
                (values(&new.get(key)?)?, values(&new.get(value)?)?)
            );
        }
        Ok(())
    });
}

#[test]
fn a_tree_must_be_settled_before_the_next_step() {
    on_every_device(|device| {
        assert_refused(
            DraftTree::new([None, Some(2), Some(1)]),
            &["DraftTree::new", "parents[1]", "Some(2)"],
        );
        assert_refused(DraftTree::new([Some(0)]), &["parents[0]", "earlier"]);
        let mut cache = spoiled_cache([1, 1], DType::F32, Capacity::tokens(64), device)?;
        let (id, tree) = (cache.add_sequence()?, DraftTree::new([None, None, Some(1)])?);
        assert_refused(
            cache.begin_draft_step(&[(id, 2, &tree)]),
            &["new_tokens[0]", "is 2", "3 drafts"],
        );
        let (mut step, new) =
            (cache.begin_draft_step(&[(id, 4, &tree)])?, normal((4, 1, 1), DType::F32, 1, device)?);
        step.append(0, &new, &new)?;
        step.commit()?;

        let fork = cache.fork(id)?;
        cache.truncate(fork, 3)?;
        cache.keep_accepted(&[(id, Draft { length: 4, drafted: 1, accepted: &[0] })])?;
        for unsettled in [id, fork] {
            assert_refused(
                cache.begin_step(&[(unsettled, 1)]),
                &["`sequence`", "branches", "keep_accepted"],
            );
        }
        cache.truncate(fork, 2)?;
        cache.keep_accepted(&[(id, Draft { length: 4, drafted: 3, accepted: &[1, 2] })])?;
        assert_eq!(cache.begin_step(&[(id, 1), (fork, 1)])?.positions()?.to_vec1::<u32>()?, [3, 2]);
        Ok(())
    });
}

#[test]
fn a_full_cache_says_what_it_lacks() {
    on_every_device(|device| {
        let mut cache = new_cache(DType::F16, device)?;
        let id = cache.add_sequence()?;
        for (tokens, pages) in [(TOKENS + 1, 1), (3 * TOKENS, 2), (usize::MAX, usize::MAX / TOKENS)]
        {
            let error = cache.begin_step(&[(id, tokens)]).unwrap_err();
            assert!(
                matches!(error, CacheError::Full { needed_pages, free_pages: 0, page_size: TOKENS, .. } if needed_pages == pages)
            );
            assert_refused(
                Err::<(), _>(candle_core::Error::from(error)),
                &["cache full", &format!("needed {pages}")],
            );
        }
        Ok(())
    });
}

#[test]
fn sizes_are_known_first_and_impossible_ones_are_errors() {
    on_every_device(|device| {
        let config = |layers: usize, head_dim, dtype, sequences, tokens| {
            CacheConfig::new(
                vec![LayerShape::new(8, head_dim); layers],
                dtype,
                Capacity::dense(sequences, tokens),
            )
        };
        assert_eq!(config(3, 64, DType::F16, 5, 7).bytes()?, 3 * 5 * 2 * 8 * 7 * 64 * 2);
        let refused = |config, words: &[&str]| assert_refused(KvCache::new(&config, device), words);
        refused(config(1, usize::MAX / 2, DType::F32, 1, 1), &["overflows"]);
        refused(config(4, 1 << 56, DType::F32, 1, 1), &["overflows"]);
        refused(
            config(1, 1 << 20, DType::F32, 1 << 10, 1 << 20),
            &["KvCache::new", "72057594037927936 bytes"],
        );
        refused(config(0, 64, DType::F32, 1, 1), &["`layers`"]);
        refused(config(1, 0, DType::F32, 1, 1), &["layers[0]"]);
        refused(config(1, 64, DType::F32, 0, 1), &["`sequences`", "is 0"]);
        refused(config(1, 64, DType::F32, 1, 0), &["`tokens`", "is 0"]);
        refused(config(1, 64, DType::U8, 1, 1), &["`dtype`", "U8"]);

        // A token takes 16 bytes, and a page 512.
        let paged = |capacity| CacheConfig::new([LayerShape::new(1, 4)], DType::F16, capacity);
        for (capacity, tokens) in [
            (Capacity::tokens(33), 64),
            (Capacity::bytes(1535), 64),
            (Capacity::tokens(33).page_size(5), 35),
        ] {
            assert_eq!(paged(capacity).bytes()?, 16 * tokens);
            assert_eq!(KvCache::new(&paged(capacity), device)?.free_tokens(), tokens);
        }
        refused(paged(Capacity::bytes(511)), &["`bytes`", "is 511", "512"]);
        refused(paged(Capacity::bytes(usize::MAX)), &["`tokens`", "4294967295"]);
        refused(paged(Capacity::tokens(0)), &["`tokens`", "is 0"]);
        refused(paged(Capacity::tokens(1).page_size(0)), &["`page_size`", "is 0"]);
        Ok(())
    });
}

#[test]
fn refusals_name_the_argument_and_change_nothing() {
    on_every_device(|device| {
        let mut cache = new_cache(DType::F32, device)?;
        let (removed, foreign) =
            (cache.add_sequence()?, new_cache(DType::F32, device)?.add_sequence()?);
        cache.remove(removed)?;
        let (id, other) = (cache.add_sequence()?, cache.add_sequence()?);
        let new =
            [normal((3, 2, 8), DType::F32, 1, device)?, normal((3, 1, 33), DType::F32, 2, device)?];

        let mut step = cache.begin_step(&[(id, 3)])?;
        assert_refused(step.read(0, id), &["Step::read", "`layer` is 0"]);
        step.append(0, &new[0], &new[0])?;
        assert_refused(step.append(2, &new[0], &new[0]), &["Step::append", "`layer` is 2"]);
        assert_refused(
            step.append(0, &new[0].zeros_like()?, &new[1]),
            &["`v`", "[3, 1, 33]", "[3, 2, 8]"],
        );
        assert_refused(
            step.append(0, &Tensor::zeros((3, 2, 8), DType::U8, device)?, &new[0]),
            &["`k`", "U8"],
        );
        step.append(1, &new[1], &new[1])?;
        step.commit()?;

        let draft = Draft { length: 3, drafted: 2, accepted: &[1] };
        for stale in [removed, foreign] {
            assert_refused(
                cache.begin_step(&[(stale, 1)]),
                &["begin_step", "`sequence`", &format!("{stale:?}")],
            );
            assert_refused(cache.read(0, stale), &["KvCache::read", "`sequence`"]);
            assert_refused(cache.remove(stale), &["KvCache::remove", "`sequence`"]);
            assert_refused(cache.keep_accepted(&[(id, draft), (stale, draft)]), &["`sequence`"]);
        }
        assert_refused(
            cache.begin_step(&[(id, 1), (other, 1), (id, 1)]),
            &["`new_tokens`", "twice"],
        );
        assert_refused(cache.keep_accepted(&[(id, draft), (id, draft)]), &["`drafts`", "twice"]);
        assert_refused(
            cache.keep_accepted(&[(id, draft), (other, draft)]),
            &["drafts[1].length", "is 3", "0"],
        );
        assert_refused(
            cache.keep_accepted(&[(id, Draft { accepted: &[2], ..draft })]),
            &["drafts[0].accepted"],
        );
        assert_refused(cache.truncate(id, 4), &["KvCache::truncate", "`length` is 4", "3 tokens"]);
        assert_refused(cache.read(2, id), &["`layer` is 2"]);
        assert_eq!(values(&cache.read(0, id)?.0.transpose(0, 1)?)?, values(&new[0])?);
        Ok(())
    });
}

#[test]
fn a_tree_is_settled_only_on_one_of_its_paths() {
    on_every_device(|device| {
        let mut cache = spoiled_cache([1, 1], DType::F32, Capacity::tokens(64), device)?;
        let id = cache.add_sequence()?;
        let mut keep = |parents: &[Option<usize>], calls: &[(usize, &[usize])]| {
            let (tree, length) = (DraftTree::new(parents.iter().copied())?, parents.len() + 1);
            let slots = Tensor::from_iter((0..length).map(|slot| slot as f32), device)?
                .reshape(((), 1, 1))?;
            cache.truncate(id, 0)?;
            let mut step = cache.begin_draft_step(&[(id, length, &tree)])?;
            step.append(0, &slots, &slots)?;
            step.commit()?;
            for &(drafted, accepted) in calls {
                cache.keep_accepted(&[(
                    id,
                    Draft { length: cache.length(id)?, drafted, accepted },
                )])?;
            }
            cache.fits(&[(id, 1)])?;
            values(&cache.read(0, id)?.0)
        };
        let words = ["drafts[0].accepted", "one path"];
        for call in [(1, &[0][..]), (2, &[0, 1]), (3, &[0, 1, 2]), (2, &[1, 0]), (3, &[2])] {
            assert_refused(keep(&[None, None], &[call]), &words);
        }
        assert_eq!(keep(&[None, None], &[(1, &[])])?, [0.0, 1.0]);
        assert_eq!(keep(&[None, None], &[(3, &[0, 2])])?, [0.0, 2.0]);

        // A call that leaves the branch alone may move the drafts after it, which keep their parents.
        let two_paths = [None, None, Some(0), Some(1)];
        assert_refused(keep(&two_paths, &[(4, &[2])]), &words);
        assert_refused(keep(&two_paths, &[(4, &[2, 0])]), &words);
        assert_refused(keep(&two_paths, &[(2, &[1, 0]), (4, &[0, 2])]), &words);
        assert_eq!(keep(&two_paths, &[(2, &[1, 0]), (4, &[1, 2])])?, [0.0, 2.0, 4.0]);
        Ok(())
    });
}

#[test]
fn short_memory_is_an_error() {
    on_every_device(|device| {
        let config =
            CacheConfig::new([LayerShape::new(1, 1)], DType::F16, Capacity::tokens(1 << 20));
        let mut cache = KvCache::new(&config, device)?;
        let (id, tokens) = (cache.add_sequence()?, 1 << 19);
        let refused = with_at_most(1 << 20, || cache.begin_step(&[(id, tokens)]).map(drop));
        assert_refused(refused, &["KvCache::begin_step", "524288", "memory"]);
        let mut step = cache.begin_step(&[(id, tokens)])?;
        assert_refused(with_at_most(1 << 20, || step.positions()), &["524288", "memory"]);
        if on_the_host(device) {
            let zeros = Tensor::new(0f32, device)?.broadcast_as((tokens, 1, 1))?;
            step.append(0, &zeros, &zeros)?;
            step.commit()?;
            assert_refused(
                with_at_most(1 << 19, || cache.read(0, id)),
                &["KvCache::read", "allocate"],
            );
        }
        Ok(())
    });
}
