//! Any series of calls on a cache, beside plain lists that it must equal after each.

use std::iter::successors;

use candle_core::{DType, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, Draft, KvCache, LayerShape, SequenceId,
};
use candle_decode::nn::Attention;

use crate::choices::Choices;
use crate::support::data::{assert_close_sum, values};
use crate::support::serving::Serving;
use crate::tensors::Tensors;

const MOST_CALLS: usize = 24;

/// The keys and the values of one token, in each layer.
type Token = Vec<[Vec<f64>; 2]>;

#[derive(Clone)]
struct Plain {
    id: SequenceId,
    tokens: Vec<Token>,
    /// The first slot of a draft tree that does not follow the slot before it.
    branch: Option<usize>,
    /// While there is a branch, the tokens that lead up to each slot from the tree's first draft on. They are
    /// named by the slots that they had at the commit.
    paths: Vec<Vec<usize>>,
}

struct Model {
    cache: KvCache,
    dtype: DType,
    /// The heads of each layer, and their size.
    layers: Vec<(usize, usize)>,
    longest_chunk: usize,
    sequences: Vec<Plain>,
}

fn assert_holds(found: (Tensor, Tensor), layer: usize, tokens: &[Token]) -> Result<()> {
    for (half, found) in [found.0, found.1].into_iter().enumerate() {
        let expected = tokens.iter().flat_map(|token| &token[layer][half]);
        assert!(values(&found.transpose(0, 1)?)?.iter().eq(expected));
    }
    Ok(())
}

/// The slots that lead up to `slot` and include it, in a sequence that ends with `tree`.
fn path(slot: usize, length: usize, tree: &DraftTree) -> Vec<usize> {
    let first_draft = length - tree.len();
    let drafts = successors(slot.checked_sub(first_draft), |&draft| tree.parents()[draft]);
    let mut path: Vec<_> = (0..first_draft.min(slot + 1)).collect();
    path.extend(drafts.map(|draft| first_draft + draft));
    path.sort_unstable();
    path
}

/// Whether each draft among these tokens, and each token after one, follows its parent.
fn are_one_path(paths: &[Vec<usize>], first_draft: usize) -> bool {
    let mut previous = None;
    paths.iter().all(|path| {
        let (own, parent) = (path.last(), path.iter().nth_back(1));
        let before = std::mem::replace(&mut previous, own);
        before.max(own) < Some(&first_draft) || before == parent
    })
}

/// One head's result, from the keys and values that it sees.
fn attended(query: &[f64], seen: &[[&[f64]; 2]], scale: f64, cap: Option<f32>) -> Vec<f64> {
    let weights = seen.iter().map(|[key, _]| {
        let score = scale * query.iter().zip(*key).map(|(q, k)| q * k).sum::<f64>();
        cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
    });
    let weights: Vec<_> = weights.collect();
    let total: f64 = weights.iter().sum();
    let sum = |at: usize| seen.iter().zip(&weights).map(|([_, v], w)| v[at] * w).sum::<f64>();
    (0..query.len()).map(|at| sum(at) / total).collect()
}

impl Model {
    fn step(&mut self, c: &mut Choices) -> Result<()> {
        let (members, mut after) = (c.distinct(self.sequences.len()), self.sequences.clone());
        let trees = c.list(members.len()..=members.len(), |c| {
            if c.one_in(3) { c.tree(6) } else { DraftTree::default() }
        });
        let scheduled: Vec<_> = (members.iter().zip(&trees))
            .map(|(&at, tree)| (after[at].id, tree.len() + c.length(self.longest_chunk) - 1, tree))
            .collect();
        let fits =
            self.cache.fits(&scheduled.iter().map(|entry| (entry.0, entry.1)).collect::<Vec<_>>());
        assert_eq!(fits.is_err(), members.iter().any(|&at| after[at].branch.is_some()));
        let mut step = match (self.cache.begin_draft_step(&scheduled), fits) {
            (Ok(step), Ok(true)) => step,
            (Err(CacheError::Full { .. }), Ok(false)) | (Err(CacheError::Other(_)), Err(_)) => {
                return Ok(());
            }
            other => panic!("{other:?}"),
        };

        // The sequence and the path of each new token.
        let mut new = Vec::new();
        for (&at, &(_, count, tree)) in members.iter().zip(&scheduled) {
            let Plain { tokens, branch, paths, .. } = &mut after[at];
            let length = tokens.len() + count;
            new.extend((tokens.len()..length).map(|slot| (at, path(slot, length, tree))));
            tokens.resize(length, Token::new());
            let first =
                (0..tree.len()).find(|&draft| tree.parents()[draft] != draft.checked_sub(1));
            *paths = (length - tree.len()..length).map(|slot| path(slot, length, tree)).collect();
            *branch = first.map(|draft| length - tree.len() + draft);
        }
        let positions: Vec<_> = new.iter().map(|(_, path)| path.len() as u32 - 1).collect();
        assert_eq!(step.positions()?.to_vec1::<u32>()?, positions);

        for (layer, &(heads, head_dim)) in self.layers.iter().enumerate() {
            if c.one_in(16) {
                assert!(new.is_empty() || step.commit().is_err());
                return Ok(());
            }
            let (mut tensors, group) = (Tensors::default(), c.pick(&[1, 2, 3, 4, 5, 9]));
            let mut view = |heads| tensors.floats(c, &[new.len(), heads, head_dim]);
            let (q, k, v) = (view(heads * group)?, view(heads)?, view(heads)?);
            let rounded = |new: &Tensor| values(&new.to_dtype(DType::F32)?.to_dtype(self.dtype)?);
            let (halves, width) = ([rounded(&k)?, rounded(&v)?], heads * head_dim);
            for (index, (at, path)) in new.iter().enumerate() {
                let rows = halves.each_ref().map(|half| half[index * width..][..width].to_vec());
                after[*at].tokens[path[path.len() - 1]].push(rows);
            }

            // Scores stay small even where a query is its own key, so that f32 resolves them.
            let scale = c.pick(&[1.0, 0.25, 0.0]) / head_dim as f32;
            let (window, cap) =
                (c.one_in(3).then(|| c.length(200)), c.pick(&[None, None, Some(2.0)]));
            let attention = Attention::new(layer).scale(scale).sliding_window(window).soft_cap(cap);
            let found = attention.forward(&q, &k, &v, &mut step)?;
            let mut expected = Vec::new();
            for (row, query) in values(&q)?.chunks(head_dim).enumerate() {
                let ((at, path), head) = (&new[row / (heads * group)], row / group % heads);
                let seen = path.iter().rev().take(window.unwrap_or(usize::MAX)).map(|&slot| {
                    after[*at].tokens[slot][layer].each_ref().map(|half| &half[head * head_dim..])
                });
                expected.extend(attended(query, &seen.collect::<Vec<_>>(), scale.into(), cap));
            }
            // The values have a standard deviation of 2.
            assert_close_sum(&found, &expected, 2.0)?;
            if let Some(plain) = after.first() {
                assert_holds(step.read(layer, plain.id)?, layer, &plain.tokens)?;
            }
        }
        if !c.one_in(8) {
            step.commit()?;
            self.sequences = after;
        }
        Ok(())
    }

    fn compact(&mut self, c: &mut Choices) {
        let (mut after, mut choices) = (self.sequences.clone(), Vec::new());
        let mut breaks_a_path = false;
        for at in c.distinct(after.len()) {
            let Plain { id, tokens, branch, paths } = &mut after[at];
            let length = tokens.len();
            let drafts = tokens.split_off(length - c.within(0..=length.min(12)));
            let accepted = c.distinct(drafts.len());
            if branch.is_some() {
                let first_draft = length - paths.len();
                let path_of = |slot: usize| match slot.checked_sub(first_draft) {
                    Some(draft) => paths[draft].clone(),
                    None => (0..=slot).collect(),
                };
                let slots = (0..tokens.len()).chain(accepted.iter().map(|at| tokens.len() + at));
                let kept: Vec<_> = slots.map(path_of).collect();
                if branch.take_if(|slot| *slot >= tokens.len()).is_some() {
                    breaks_a_path |= !are_one_path(&kept, first_draft);
                }
                *paths = kept.into_iter().skip(first_draft).collect();
            }
            tokens.extend(accepted.iter().map(|&index| drafts[index].clone()));
            choices.push((*id, length, drafts.len(), accepted));
        }
        let drafts: Vec<_> = (choices.iter())
            .map(|&(id, length, drafted, ref accepted)| (id, Draft { length, drafted, accepted }))
            .collect();
        match self.cache.keep_accepted(&drafts) {
            Err(CacheError::Other(_)) if breaks_a_path => {}
            Ok(()) if !breaks_a_path => self.sequences = after,
            Err(CacheError::Full { needed_pages, free_pages, .. }) if needed_pages > free_pages => {
            }
            other => panic!("{other:?}"),
        }
    }

    fn call(&mut self, c: &mut Choices) -> Result<()> {
        let at = c.within(0..=self.sequences.len().saturating_sub(1));
        let has_room = self.sequences.len() < 4;
        match (c.within(0..=9), self.sequences.get_mut(at)) {
            (_, None) | (4, _) if has_room => {
                let added = self.cache.add_sequence();
                self.sequences.extend(added.map(|id| Plain {
                    id,
                    tokens: Vec::new(),
                    branch: None,
                    paths: Vec::new(),
                }));
            }
            (5, Some(plain)) if has_room => {
                let fork = self.cache.fork(plain.id).map(|id| Plain { id, ..plain.clone() });
                self.sequences.extend(fork);
            }
            (6, Some(plain)) => {
                self.cache.remove(plain.id)?;
                assert!(self.cache.fork(self.sequences.remove(at).id).is_err());
            }
            (7, Some(plain)) => {
                let length = c.within(0..=plain.tokens.len() + 1);
                assert_eq!(
                    self.cache.truncate(plain.id, length).is_ok(),
                    length <= plain.tokens.len()
                );
                let dropped = plain.tokens.len().saturating_sub(length);
                plain.paths.truncate(plain.paths.len().saturating_sub(dropped));
                plain.tokens.truncate(length);
                plain.branch.take_if(|slot| *slot >= length);
            }
            (8.., _) => self.compact(c),
            _ => self.step(c)?,
        }
        let layer = c.within(0..=self.layers.len() - 1);
        self.sequences.iter().try_for_each(|plain| {
            assert_holds(self.cache.read(layer, plain.id)?, layer, &plain.tokens)
        })
    }
}

pub fn calls(c: &mut Choices) -> Result<()> {
    // Long sequences get narrow heads, to keep the plain loops short.
    let (tokens, widest, longest_chunk) =
        c.pick(&[(24, 512, 4), (48, 70, 9), (48, 16, 9), (160, 33, 40), (1200, 3, 130)]);
    let layers = c.list(1..=2, |c| (c.within(1..=2), c.length(widest)));
    let capacity = if c.one_in(4) {
        Capacity::dense(c.within(1..=3), c.within(1..=tokens))
    } else {
        Capacity::tokens(tokens).page_size(c.length(70))
    };
    let shapes = layers.iter().map(|&(heads, head_dim)| LayerShape::new(heads, head_dim));
    let dtype = c.float();
    let cache =
        KvCache::new(&CacheConfig::new(shapes, dtype, capacity), &candle_core::Device::Cpu)?;
    let mut model = Model { cache, dtype, layers, longest_chunk, sequences: Vec::new() };
    for _ in 0..MOST_CALLS {
        if c.are_left() {
            model.call(c)?;
        }
    }
    model.sequences.iter().try_for_each(|plain| model.cache.remove(plain.id))?;
    assert_eq!(model.cache.used_tokens(), 0);
    Ok(())
}

/// Windows, FP8 and prefixes together.
pub fn serving(c: &mut Choices) -> Result<()> {
    let c = std::cell::RefCell::new(c);
    let mut choose = |range| c.borrow_mut().within(range);
    let mut serving = Serving::new(&mut choose, &candle_core::Device::Cpu)?;
    for _ in 0..3 * MOST_CALLS {
        if c.borrow().are_left() {
            serving.call()?;
        }
    }
    serving.finish().map(drop)
}
