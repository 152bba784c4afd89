use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape, SequenceId,
};
use proptest::prelude::*;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::{normal, values};
use crate::support::views::View;
use crate::support::{FLOATS, assert_refused, for_all, on_every_device, on_every_target};

const LAYERS: [(usize, usize); 2] = [(2, 8), (1, 33)];
const SEQUENCES: usize = 3;
const TOKENS: usize = 12;

fn new_cache(dtype: DType, device: &Device) -> Result<KvCache> {
    let layers = LAYERS.map(|(heads, head_dim)| LayerShape::new(heads, head_dim));
    KvCache::new(&CacheConfig::new(layers, dtype, Capacity::dense(SEQUENCES, TOKENS)), device)
}

/// One token's keys and values, by layer and half.
type Token = [[Vec<f64>; 2]; 2];

/// A cache beside the plain lists that it should equal.
struct Model {
    cache: KvCache,
    dtype: DType,
    sequences: Vec<(SequenceId, Vec<Token>)>,
    removed: Vec<SequenceId>,
    rng: SmallRng,
}

fn assert_holds(read: (Tensor, Tensor), layer: usize, tokens: &[Token]) -> Result<()> {
    let (heads, head_dim) = LAYERS[layer];
    for (half, found) in [read.0, read.1].into_iter().enumerate() {
        assert_eq!(found.dims(), [heads, tokens.len(), head_dim]);
        let expected: Vec<f64> =
            tokens.iter().flat_map(|token| token[layer][half].clone()).collect();
        assert_eq!(values(&found.transpose(0, 1)?)?, expected);
    }
    Ok(())
}

impl Model {
    fn add(&mut self) {
        match self.cache.add_sequence() {
            Ok(id) => self.sequences.push((id, Vec::new())),
            Err(CacheError::Full { needed_pages: 1, free_pages: 0, sequence: None, .. }) => {
                assert_eq!(self.sequences.len(), SEQUENCES);
            }
            Err(other) => panic!("{other}"),
        }
        assert!(self.sequences.len() <= SEQUENCES);
    }

    /// A step of some of the sequences, which is committed, or dropped after any number of layers.
    fn step(&mut self, view: &View, device: &Device) -> Result<()> {
        let Self { cache, sequences, rng, .. } = self;
        sequences.shuffle(rng);
        let taking_part = rng.random_range(0..=sequences.len());
        let counts: Vec<_> =
            sequences[..taking_part].iter().map(|(id, _)| (*id, rng.random_range(0..5))).collect();
        let too_long =
            counts.iter().zip(&*sequences).find(|(new, held)| held.1.len() + new.1 > TOKENS);
        let mut step = match (cache.begin_step(&counts), too_long) {
            (Ok(step), None) => step,
            (Err(CacheError::Full { sequence, .. }), Some((&(id, _), _)))
                if sequence == Some(id) =>
            {
                return Ok(());
            }
            (other, _) => panic!("{other:?} for {counts:?}"),
        };
        let mut positions = Vec::new();
        for ((share, &(id, new)), (_, held)) in
            step.sequences().iter().zip(&counts).zip(&*sequences)
        {
            assert_eq!(
                (share.id, share.past, &share.tokens),
                (id, held.len(), &(positions.len()..positions.len() + new))
            );
            positions.extend((held.len()..held.len() + new).map(|position| position as u32));
        }
        assert_eq!(step.positions().to_vec1::<u32>()?, positions);

        let mut new_tokens = vec![Token::default(); positions.len()];
        let layers = *[0, 1, 2, 2, 2, 2].choose(rng).unwrap();
        for (layer, &(heads, head_dim)) in LAYERS[..layers].iter().enumerate() {
            let mut halves = Vec::new();
            for half in 0..2 {
                let (dtype, seed) = (*FLOATS.choose(rng).unwrap(), rng.random());
                let new = view.make(&[positions.len(), heads, head_dim], |room| {
                    normal(room, dtype, seed, device)
                })?;
                let exact = Tensor::from_iter(
                    values(&new)?.into_iter().map(|value| value as f32),
                    &Device::Cpu,
                )?;
                let stored = values(&exact.to_dtype(self.dtype)?)?;
                for (token, row) in new_tokens.iter_mut().zip(stored.chunks(heads * head_dim)) {
                    token[layer][half] = row.to_vec();
                }
                halves.push(new);
            }
            step.append(layer, &halves[0], &halves[1])?;
            for (share, (id, held)) in step.sequences().iter().zip(&*sequences) {
                assert_holds(
                    step.read(layer, *id)?,
                    layer,
                    &[held, &new_tokens[share.tokens.clone()]].concat(),
                )?;
            }
        }
        if rng.random_ratio(1, 6) {
            return Ok(());
        }
        let shares = step.sequences().to_vec();
        if layers < 2 && !positions.is_empty() {
            assert_refused(step.commit(), &["Step::commit", &format!("`layer` {layers}")]);
            return Ok(());
        }
        for (share, (_, held)) in shares.into_iter().zip(sequences) {
            held.extend_from_slice(&new_tokens[share.tokens]);
        }
        step.commit()
    }

    fn compact(&mut self) -> Result<()> {
        let mut owned = Vec::new();
        for (id, held) in &mut self.sequences {
            let (length, drafted) = (held.len(), self.rng.random_range(0..=held.len()));
            let mut accepted: Vec<usize> = (0..drafted).collect();
            accepted.shuffle(&mut self.rng);
            accepted.truncate(self.rng.random_range(0..=drafted));
            let drafts = held.split_off(length - drafted);
            held.extend(accepted.iter().map(|&index| drafts[index].clone()));
            owned.push((*id, length, drafted, accepted));
        }
        let drafts = owned.iter().map(|(id, length, drafted, accepted)| {
            (*id, Draft { length: *length, drafted: *drafted, accepted })
        });
        self.cache.keep_accepted(&drafts.collect::<Vec<_>>())
    }

    fn random_call(&mut self, view: &View, device: &Device) -> Result<()> {
        match (self.rng.random_range(0..14), self.sequences.last_mut()) {
            (0..3, _) | (_, None) => self.add(),
            (3, Some((id, _))) => {
                self.cache.remove(*id)?;
                self.removed.push(*id);
                self.sequences.pop();
            }
            (4, Some((id, held))) => {
                let length = self.rng.random_range(0..held.len() + 2);
                assert_eq!(self.cache.truncate(*id, length).is_ok(), length <= held.len());
                held.truncate(length);
            }
            (5, Some((id, held))) => {
                self.cache.reset(*id)?;
                held.clear();
            }
            (6..8, _) => self.compact()?,
            _ => self.step(view, device)?,
        }
        for (id, held) in &self.sequences {
            assert_eq!(self.cache.length(*id)?, held.len());
            (0..2).try_for_each(|layer| assert_holds(self.cache.read(layer, *id)?, layer, held))?;
        }
        assert!(self.removed.iter().all(|&id| self.cache.length(id).is_err()));
        Ok(())
    }
}

#[test]
fn random_calls_match_plain_lists() {
    on_every_target(|device| {
        for_all(
            24,
            (prop::sample::select(&FLOATS[..]), View::any(3), any::<u64>()),
            |(dtype, view, seed)| {
                let (cache, rng) = (new_cache(dtype, device)?, SmallRng::seed_from_u64(seed));
                let mut model =
                    Model { cache, dtype, sequences: Vec::new(), removed: Vec::new(), rng };
                (0..60).try_for_each(|_| model.random_call(&view, device))
            },
        )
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
            assert_refused(cache.reset(stale), &["KvCache::reset", "`sequence`"]);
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
