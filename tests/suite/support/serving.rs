//! Random calls on a small cache with windows and a prefix cache, in any dtype.
//!
//! After each call, its contents must equal plain lists, and its free pages are filled with NaN. Its attention
//! must have the bits of a twin that is large, frees nothing and reuses nothing. The fuzzer runs this too.

use std::iter::successors;
use std::ops::RangeInclusive;

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape, PrefixCache, PrefixStats,
    SequenceId, Step,
};
use candle_decode::nn::Attention;

use super::data::{tensor, values};

const MAX_SEQUENCES: usize = 4;
const MAX_LENGTH: usize = 70;

/// Draws a number from a range.
pub type Choose<'a> = &'a mut dyn FnMut(RangeInclusive<usize>) -> usize;

#[derive(Clone, Copy)]
struct Layer {
    heads: usize,
    head_dim: usize,
    window: Option<usize>,
}

/// A token's keys and values follow from its state, which is a hash of all that came before it.
#[derive(Clone, Copy)]
struct Token {
    id: u32,
    state: u64,
}

fn mix(state: u64, value: u64) -> u64 {
    let product = (state ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

/// Quarters of up to four bits, which every dtype holds exactly.
fn elements(tokens: &[Token], index: usize, layer: Layer, half: usize) -> Vec<f32> {
    let salts = || (0..layer.heads * layer.head_dim).map(|at| (at << 8 | index << 2 | half) as u64);
    let hashes = tokens.iter().flat_map(|token| salts().map(|salt| mix(token.state, salt)));
    hashes.map(|hash| (hash % 31) as f32 / 4.0 - 3.75).collect()
}

#[derive(Clone)]
struct Plain {
    /// The sequence in the tested cache and in its twin.
    ids: [SequenceId; 2],
    key: u8,
    /// The tokens that are still to be fed, the next one last.
    unfed: Vec<u32>,
    tokens: Vec<Token>,
    /// The drafts at the end of the tokens, which have yet to be accepted or rejected.
    tree: DraftTree,
    /// The most tokens that have been sure to stay since the sequence was empty.
    most_sure: usize,
}

impl Plain {
    /// Adds a token after the one at `parent`. In a branching tree its keys differ, as their last bits would.
    fn push(&mut self, id: u32, parent: Option<usize>, is_exact: bool) {
        let before = parent.map_or(self.key.into(), |parent| self.tokens[parent].state);
        self.tokens
            .push(Token { id, state: mix(before, u64::from(id) << 1 | u64::from(is_exact)) });
    }

    fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

pub struct Serving<'a> {
    choose: Choose<'a>,
    device: &'a Device,
    layers: Vec<Layer>,
    caches: [KvCache; 2],
    prefixes: PrefixCache,
    /// Without learning, no free page is wanted again, and all are spoiled after every call.
    learns: bool,
    sequences: Vec<Plain>,
    /// The tokens of some sequences that have ended, from which prompts are made.
    history: Vec<Vec<u32>>,
}

impl<'a> Serving<'a> {
    pub fn new(choose: Choose<'a>, device: &'a Device) -> Result<Self> {
        let dtype =
            [DType::F8E4M3, DType::F32, DType::F8E4M3, DType::F16, DType::BF16][choose(0..=4)];
        let layers = Vec::from_iter((0..choose(1..=4)).map(|_| Layer {
            heads: choose(1..=2),
            head_dim: [2, 4, 5, 16][choose(0..=3)],
            window: [Some(6), None, Some(6), Some(1), Some(13)][choose(0..=4)],
        }));
        let page_size = choose(1..=5);
        let cache = |tokens, has_windows: bool| {
            let shapes = layers.iter().map(|layer| {
                let shape = LayerShape::new(layer.heads, layer.head_dim).scales(0.25, 0.5);
                layer.window.filter(|_| has_windows).map_or(shape, |window| shape.window(window))
            });
            let capacity = Capacity::tokens(tokens).page_size(page_size);
            KvCache::new(&CacheConfig::new(shapes, dtype, capacity), device)
        };
        let caches = [cache(choose(24..=90), true)?, cache(MAX_SEQUENCES * 2 * MAX_LENGTH, false)?];
        let learns = choose(0..=3) < 3;
        let (prefixes, sequences, history) = Default::default();
        Ok(Self { choose, device, layers, caches, prefixes, learns, sequences, history })
    }

    fn below(&mut self, end: usize) -> usize {
        (self.choose)(0..=end - 1)
    }

    /// The first token of a layer whose page the sequence still has to hold.
    fn first_held(&self, plain: &Plain, layer: Layer) -> usize {
        let page_size = self.caches[0].page_size();
        let first_seen = (plain.most_sure + 1).saturating_sub(layer.window.unwrap_or(usize::MAX));
        first_seen / page_size * page_size
    }

    /// Appends `tokens` to every layer, and returns the exact results of attention.
    fn forward(
        layers: &[Layer],
        tokens: &[Token],
        step: &mut Step<'_>,
        device: &Device,
    ) -> Result<Vec<u64>> {
        let mut results = Vec::new();
        for (index, &layer) in layers.iter().enumerate() {
            let dims = (tokens.len(), layer.heads, layer.head_dim);
            let [k, v, q] = [0, 1, 2].map(|half| {
                tensor(&elements(tokens, index, layer, half), dims, DType::F32, device)
            });
            let attention = Attention::new(index).scale(0.1).sliding_window(layer.window);
            results.extend(values(&attention.forward(&q?, &k?, &v?, step)?)?);
        }
        assert!(results.iter().all(|result| result.is_finite()));
        Ok(results.into_iter().map(f64::to_bits).collect())
    }

    fn add(&mut self) -> Result<()> {
        let earlier = self.below(self.history.len() + 1);
        let mut prompt = self.history.get(earlier).cloned().unwrap_or_default();
        prompt.truncate(
            prompt.len().saturating_sub(self.below(3) * self.below(12)).min(MAX_LENGTH / 2),
        );
        (0..self.below(6)).for_each(|_| prompt.push(self.below(3) as u32));
        let key = u8::from(self.below(5) == 4);
        let [cache, twin] = &mut self.caches;
        let ids = [self.prefixes.add_sequence(cache, [key], &prompt)?, twin.add_sequence()?];
        let cached = cache.length(ids[0])?;
        assert!(cached == 0 || cached < prompt.len() && cached % cache.page_size() == 0);

        let unfed = prompt.drain(cached..).rev().collect();
        let tree = DraftTree::default();
        let mut plain = Plain { ids, key, unfed, tokens: Vec::new(), tree, most_sure: cached };
        (0..cached).for_each(|at| plain.push(prompt[at], at.checked_sub(1), true));
        if cached > 0 {
            let mut step = twin.begin_step(&[(ids[1], cached)])?;
            Self::forward(&self.layers, &plain.tokens, &mut step, self.device)?;
            step.commit()?;
        }
        self.sequences.push(plain);
        Ok(())
    }

    fn remove(&mut self, at: usize) -> Result<()> {
        let plain = self.sequences.swap_remove(at);
        self.history.insert(0, plain.ids());
        self.history.truncate(3);
        match self.below(4) {
            3 => self.caches[0].remove(plain.ids[0])?,
            _ => self.prefixes.remove(&mut self.caches[0], plain.ids[0])?,
        }
        self.caches[1].remove(plain.ids[1])
    }

    fn truncate(&mut self, at: usize) -> Result<()> {
        let held = self.sequences[at].tokens.len() - self.sequences[at].tree.len();
        let length = held.saturating_sub(self.below(3) * self.below(8));
        let plain = &self.sequences[at];
        let sees_only_held = |&layer: &Layer| {
            (length + 1).saturating_sub(layer.window.unwrap_or(usize::MAX))
                >= self.first_held(plain, layer)
        };
        let is_possible = length == 0 || self.layers.iter().all(sees_only_held);
        assert_eq!(self.caches[0].truncate(plain.ids[0], length).is_ok(), is_possible);
        if is_possible {
            let plain = &mut self.sequences[at];
            self.caches[1].truncate(plain.ids[1], length)?;
            plain.tokens.truncate(length);
            plain.tree = DraftTree::default();
            plain.most_sure *= usize::from(length > 0);
        }
        Ok(())
    }

    /// Keeps a path of the sequence's drafts.
    fn settle(&mut self, at: usize) -> Result<()> {
        let last = self.below(self.sequences[at].tree.len() + 1).checked_sub(1);
        let plain = &mut self.sequences[at];
        let mut accepted = Vec::from_iter(successors(last, |&draft| plain.tree.parents()[draft]));
        accepted.reverse();
        let draft =
            Draft { length: plain.tokens.len(), drafted: plain.tree.len(), accepted: &accepted };
        match self.caches[0].keep_accepted(&[(plain.ids[0], draft)]) {
            Err(CacheError::Full { needed_pages, free_pages, .. }) if needed_pages > free_pages => {
                return Ok(());
            }
            outcome => outcome?,
        }
        self.caches[1].keep_accepted(&[(plain.ids[1], draft)])?;
        let drafts = plain.tokens.split_off(draft.length - draft.drafted);
        plain.tokens.extend(accepted.iter().map(|&index| drafts[index]));
        plain.tree = DraftTree::default();
        plain.most_sure =
            plain.most_sure.max(plain.tokens.len()) * usize::from(!plain.tokens.is_empty());
        Ok(())
    }

    /// Gives a sequence some tokens, and sometimes a tree or a chain of drafts.
    fn grow(&mut self, plain: &mut Plain) -> Result<()> {
        for _ in 0..=self.below(3) * self.below(5) {
            let id = plain.unfed.pop().unwrap_or_else(|| self.below(3) as u32);
            plain.push(id, plain.tokens.len().checked_sub(1), true);
        }
        let first_draft = plain.tokens.len();
        plain.most_sure = plain.most_sure.max(first_draft);
        let (drafts, is_chain) = (self.below(7) * (self.below(3) / 2), self.below(2) == 0);
        let parents = (0..drafts).map(|draft| if is_chain { draft } else { self.below(draft + 1) });
        plain.tree = DraftTree::new(parents.map(|parent| parent.checked_sub(1)))?;
        let is_exact = plain.tree == DraftTree::chain(drafts);
        for parent in plain.tree.parents().to_vec() {
            let parent = parent.map_or(first_draft - 1, |draft| first_draft + draft);
            plain.push(self.below(3) as u32, Some(parent), is_exact);
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (mut after, mut shares, mut new) = (self.sequences.clone(), Vec::new(), Vec::new());
        for (at, plain) in after.iter_mut().enumerate() {
            let past = plain.tokens.len();
            if plain.tree.is_empty() && past < MAX_LENGTH && self.below(4) < 3 {
                self.grow(plain)?;
                shares.push((at, plain.tokens.len() - past));
                new.extend(&plain.tokens[past..]);
            }
        }
        let counts = Vec::from_iter(shares.iter().map(|&(at, new)| (after[at].ids[0], new)));
        let page_size = self.caches[0].page_size();
        let most_needed: usize = counts.iter().map(|(_, new)| new + 2 * page_size).sum();
        let fits = self.caches[0].fits(&counts)?;
        assert!(fits || self.caches[0].free_tokens() < most_needed);
        if new.is_empty() {
            return Ok(());
        }

        // A step that is dropped may have reached only some layers.
        let is_dropped = self.below(6) == 5;
        let layers = if is_dropped { self.below(self.layers.len() + 1) } else { self.layers.len() };
        let mut results = Vec::new();
        for (twin, cache) in self.caches.iter_mut().enumerate() {
            let shares =
                shares.iter().map(|&(at, new)| (after[at].ids[twin], new, &after[at].tree));
            let mut step = match cache.begin_draft_step(&Vec::from_iter(shares)) {
                Ok(step) if fits => step,
                Err(CacheError::Full { needed_pages, free_pages, .. }) if !fits => {
                    assert!(needed_pages > free_pages);
                    return Ok(());
                }
                other => panic!("{other:?}"),
            };
            results.push(Self::forward(&self.layers[..layers], &new, &mut step, self.device)?);
            if !is_dropped {
                step.commit()?;
            }
        }
        assert_eq!(results[0], results[1]);
        if !is_dropped {
            self.sequences = after;
        }
        Ok(())
    }

    /// Fills free pages with NaN, the latest to be freed first.
    fn spoil(&mut self) -> Result<()> {
        let free = self.caches[0].free_tokens();
        let tokens =
            if self.learns && self.below(16) < 15 { free.min(self.below(9)) } else { free };
        let cache = &mut self.caches[0];
        let filler = cache.add_sequence()?;
        let mut step = cache.begin_step(&[(filler, tokens)])?;
        for (index, layer) in self.layers.iter().enumerate() {
            let nan = Tensor::new(f32::NAN, self.device)?;
            let nan = nan.broadcast_as((tokens, layer.heads, layer.head_dim))?;
            step.append(index, &nan, &nan)?;
        }
        drop(step);
        cache.remove(filler)
    }

    fn check_contents(&self, index: usize) -> Result<()> {
        let (cache, layer) = (&self.caches[0], self.layers[index]);
        for plain in &self.sequences {
            let first = self.first_held(plain, layer);
            assert!(first == 0 || cache.read_from(index, plain.ids[0], first - 1).is_err());
            let (keys, held_values) = cache.read_from(index, plain.ids[0], first)?;
            for (half, found) in [keys, held_values].into_iter().enumerate() {
                let expected = elements(&plain.tokens[first..], index, layer, half);
                let expected = Vec::from_iter(expected.into_iter().map(f64::from));
                assert_eq!(values(&found.transpose(0, 1)?)?, expected);
            }
        }
        Ok(())
    }

    pub fn call(&mut self) -> Result<()> {
        let count = self.sequences.len();
        let at = self.below(count.max(1));
        match self.below(16) {
            _ if count == 0 => self.add()?,
            0..7 if self.sequences[at].tree.is_empty() => self.step()?,
            0..7 => self.settle(at)?,
            7..10 if count < MAX_SEQUENCES => self.add()?,
            10 if count < MAX_SEQUENCES => {
                let ([id, in_twin], [cache, twin]) = (self.sequences[at].ids, &mut self.caches);
                let ids = [self.prefixes.fork(cache, id)?, twin.fork(in_twin)?];
                self.sequences.push(Plain { ids, ..self.sequences[at].clone() });
            }
            7..13 => self.remove(at)?,
            13 => self.truncate(at)?,
            _ => self.step()?,
        }
        if self.learns && self.below(8) < 7 {
            for plain in &self.sequences {
                self.prefixes.learn(&mut self.caches[0], plain.ids[0], &plain.ids())?;
            }
        }
        self.spoil()?;
        let layer = self.below(self.layers.len());
        self.check_contents(layer)
    }

    /// Removes every sequence, after which no page may be in use.
    pub fn finish(mut self) -> Result<PrefixStats> {
        (0..self.sequences.len()).try_for_each(|_| self.remove(0))?;
        assert_eq!(self.caches[0].used_tokens(), 0);
        Ok(self.prefixes.stats(&self.caches[0]))
    }
}
