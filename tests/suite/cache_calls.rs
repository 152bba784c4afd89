//! Random calls on a cache, beside plain lists that it must equal after each.

use std::rc::Rc;

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape, SequenceId,
};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::data::values;
use crate::support::{assert_refused, on_every_device, on_the_widest_set};

/// Heads and their size.
const LAYERS: [(usize, usize); 2] = [(2, 1), (1, 3)];
const MOST_SEQUENCES: usize = 5;

/// Every token ever appended has its own number, from which its keys and values follow.
fn rows(tokens: &[u32], layer: usize, half: u32) -> impl Iterator<Item = f32> {
    let width = (LAYERS[layer].0 * LAYERS[layer].1) as u32;
    tokens.iter().flat_map(move |token| {
        (0..width).map(move |at| (16 * token + 8 * layer as u32 + 4 * half + at) as f32)
    })
}

fn assert_holds((keys, held_values): (Tensor, Tensor), layer: usize, tokens: &[u32]) -> Result<()> {
    for (half, found) in [keys, held_values].into_iter().enumerate() {
        assert_eq!(found.dims(), [LAYERS[layer].0, tokens.len(), LAYERS[layer].1]);
        assert_eq!(
            values(&found.transpose(0, 1)?)?,
            rows(tokens, layer, half as u32).map(f64::from).collect::<Vec<_>>()
        );
    }
    Ok(())
}

#[derive(Clone)]
struct Plain {
    id: SequenceId,
    tokens: Vec<u32>,
    /// Only their identity matters: forks share one until it is written.
    pages: Vec<Rc<()>>,
}

fn pages_in_use(sequences: &[Plain]) -> usize {
    let mut pages: Vec<_> =
        sequences.iter().flat_map(|plain| plain.pages.iter().map(Rc::as_ptr)).collect();
    pages.sort_unstable();
    pages.dedup();
    pages.len()
}

struct Model {
    cache: KvCache,
    pages: usize,
    dense: bool,
    sequences: Vec<Plain>,
    removed: Option<SequenceId>,
    appended: u32,
    rng: SmallRng,
}

impl Model {
    fn add(&mut self, forks: bool) {
        let parent = self.sequences.first().filter(|_| forks).cloned();
        let added = match &parent {
            Some(parent) => self.cache.fork(parent.id),
            None => self.cache.add_sequence(),
        };
        let is_full = self.dense && self.sequences.len() == self.pages;
        match (added, parent) {
            (Ok(id), Some(parent)) if !is_full => self.sequences.push(Plain { id, ..parent }),
            (Ok(id), None) if !is_full => {
                self.sequences.push(Plain { id, tokens: Vec::new(), pages: Vec::new() })
            }
            (Err(CacheError::Full { needed_pages: 1, free_pages: 0, .. }), _) if is_full => {}
            (other, _) => panic!("{other:?}"),
        }
    }

    /// The sequences with a page of their own behind each written slot, and how many more pages that takes.
    fn after_writing(&self, slots: impl Iterator<Item = (usize, usize)>) -> (Vec<Plain>, usize) {
        let mut after = self.sequences.clone();
        for (sequence, slot) in slots {
            let (pages, index) = (&mut after[sequence].pages, slot / self.cache.page_size());
            pages.resize_with(pages.len().max(index + 1), Rc::default);
            pages[index] = Rc::default();
        }
        let needed = pages_in_use(&after) - pages_in_use(&self.sequences);
        (after, needed)
    }

    /// A step of some of the sequences, which is committed, or dropped after any number of layers.
    fn step(&mut self, device: &Device) -> Result<()> {
        let taking_part = &self.sequences[..self.rng.random_range(0..=self.sequences.len())];
        let counts: Vec<_> =
            taking_part.iter().map(|plain| (plain.id, self.rng.random_range(0..7))).collect();
        let slots = |index: usize| {
            taking_part[index].tokens.len()..taking_part[index].tokens.len() + counts[index].1
        };
        let (mut after, needed) = self
            .after_writing((0..counts.len()).flat_map(|at| slots(at).map(move |slot| (at, slot))));
        let free = self.pages - pages_in_use(&self.sequences);
        let too_long =
            after.iter().find(|plain| plain.pages.len() > if self.dense { 1 } else { self.pages });
        let fits = too_long.is_none() && needed <= free;
        assert_eq!(self.cache.fits(&counts)?, fits);
        let mut step = match self.cache.begin_step(&counts) {
            Ok(step) if fits => step,
            Err(CacheError::Full { needed_pages, free_pages, sequence, .. }) if !fits => {
                assert_eq!(sequence, too_long.map(|plain| plain.id));
                assert!(sequence.is_some() || (needed_pages, free_pages) == (needed, free));
                return Ok(());
            }
            other => panic!("{other:?} for {counts:?}"),
        };

        let new: Vec<_> =
            (self.appended..).take(counts.iter().map(|count| count.1).sum()).collect();
        self.appended += new.len() as u32;
        for (share, plain) in step.sequences().iter().zip(&mut after) {
            assert_eq!((share.id, share.past), (plain.id, plain.tokens.len()));
            plain.tokens.extend(&new[share.tokens.clone()]);
        }
        let layers = self.rng.random_range(0..12).min(2);
        for (layer, &(heads, head_dim)) in LAYERS[..layers].iter().enumerate() {
            // Metal has no empty buffers, so there is a token to spare.
            let padded = [&new[..], &[0]].concat();
            let [k, v] = [0, 1].map(|half| {
                Tensor::from_iter(rows(&padded, layer, half), device)?
                    .reshape(((), heads, head_dim))?
                    .narrow(0, 0, new.len())
            });
            step.append(layer, &k?, &v?)?;
            assert_holds(step.read(layer, after[0].id)?, layer, &after[0].tokens)?;
        }
        if self.rng.random_ratio(1, 6) {
            return Ok(());
        }
        if layers < 2 && !new.is_empty() {
            assert_refused(step.commit(), &["Step::commit", &format!("`layer` {layers}")]);
            return Ok(());
        }
        self.sequences = after;
        step.commit()
    }

    fn compact(&mut self) {
        let taking_part = &self.sequences[..self.rng.random_range(0..=self.sequences.len())];
        let choices: Vec<_> = (taking_part.iter())
            .map(|plain| {
                let drafted = self.rng.random_range(0..=plain.tokens.len().min(9));
                let mut accepted: Vec<usize> = (0..drafted).collect();
                accepted.shuffle(&mut self.rng);
                accepted.truncate(self.rng.random_range(0..=drafted));
                (plain.tokens.len() - drafted, drafted, accepted)
            })
            .collect();
        let moved = choices.iter().enumerate().flat_map(|(sequence, (base, _, accepted))| {
            (0..accepted.len())
                .filter(|&at| accepted[at] != at)
                .map(move |at| (sequence, base + at))
        });
        let (mut after, needed) = self.after_writing(moved);
        let mut drafts = Vec::new();
        for (plain, &(base, drafted, ref accepted)) in after.iter_mut().zip(&choices) {
            drafts.push((plain.id, Draft { length: base + drafted, drafted, accepted }));
            let before = plain.tokens.split_off(base);
            plain.tokens.extend(accepted.iter().map(|&index| before[index]));
        }
        if let Some((_, last)) = drafts.last_mut().filter(|_| self.rng.random_ratio(1, 8)) {
            last.accepted = &[9];
            return assert_refused(self.cache.keep_accepted(&drafts), &["accepted", "holds 9"]);
        }
        let fits = needed <= self.pages - pages_in_use(&self.sequences);
        match self.cache.keep_accepted(&drafts) {
            Ok(()) if fits => self.sequences = after,
            Err(CacheError::Full { needed_pages, .. }) if !fits => assert_eq!(needed_pages, needed),
            other => panic!("{other:?}"),
        }
    }

    fn random_call(&mut self, device: &Device) -> Result<()> {
        self.sequences.shuffle(&mut self.rng);
        let has_room = self.sequences.len() < MOST_SEQUENCES;
        match (self.rng.random_range(0..16), self.sequences.last_mut()) {
            (_, None) => self.add(false),
            (choice @ 0..3, _) if has_room => self.add(choice > 0),
            (0..5, Some(plain)) => {
                self.cache.remove(plain.id)?;
                self.removed = self.sequences.pop().map(|plain| plain.id);
            }
            (5..7, Some(plain)) => {
                let length = self.rng.random_range(0..plain.tokens.len() + 2);
                assert_eq!(
                    self.cache.truncate(plain.id, length).is_ok(),
                    length <= plain.tokens.len()
                );
                plain.tokens.truncate(length);
            }
            (7..9, _) => self.compact(),
            _ => self.step(device)?,
        }

        let (page_size, layer) = (self.cache.page_size(), self.rng.random_range(0..2));
        for plain in &mut self.sequences {
            plain.pages.truncate(plain.tokens.len().div_ceil(page_size));
            assert_eq!(self.cache.length(plain.id)?, plain.tokens.len());
            assert_holds(self.cache.read(layer, plain.id)?, layer, &plain.tokens)?;
        }
        let used = pages_in_use(&self.sequences) * page_size;
        assert_eq!(
            (self.cache.used_tokens(), self.cache.free_tokens()),
            (used, self.pages * page_size - used)
        );
        assert!(self.removed.is_none_or(|id| self.cache.fork(id).is_err()));
        Ok(())
    }
}

fn make_random_calls(calls: usize, device: &Device) -> Result<()> {
    for (seed, (pages, page_size, dense)) in
        (0..).zip([(8, 4, false), (9, 3, false), (20, 1, false), (3, 40, true)])
    {
        let capacity =
            if dense { Capacity::dense(pages, 1) } else { Capacity::tokens(pages * page_size) };
        let layers = LAYERS.map(|(heads, head_dim)| LayerShape::new(heads, head_dim));
        let cache = KvCache::new(
            &CacheConfig::new(layers, DType::F32, capacity.page_size(page_size)),
            device,
        )?;
        let rng = SmallRng::seed_from_u64(seed);
        let mut model =
            Model { cache, pages, dense, sequences: Vec::new(), removed: None, appended: 0, rng };
        (0..calls / 4).try_for_each(|_| model.random_call(device))?;
    }
    Ok(())
}

#[test]
fn random_calls_match_plain_lists() {
    on_every_device(|device| make_random_calls(1600, device));
}

#[test]
#[cfg_attr(gpu, ignore = "pages are counted on the host, whatever the device")]
fn a_hundred_thousand_calls_on_the_cpu() {
    on_the_widest_set(|device| make_random_calls(100_000, device));
}
