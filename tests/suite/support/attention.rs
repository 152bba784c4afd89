//! A one-layer cache whose pages are shuffled and full of NaN, beside attention in plain f64 loops.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
use candle_decode::nn::Attention;
use rand::seq::SliceRandom;
use rand::{SeedableRng, rngs::SmallRng};

use super::data::{assert_close_sum, normal, normal_values, tensor, values};
use super::views::View;

/// The scales of an FP8 cache's keys and values.
const FP8_SCALES: [f32; 2] = [0.25, 0.5];

/// An empty cache that hands its pages out in a random order, with NaN in every slot.
pub fn spoiled_cache(
    shape: [usize; 2],
    dtype: DType,
    capacity: Capacity,
    device: &Device,
) -> Result<KvCache> {
    let [heads, head_dim] = shape;
    let mut cache = KvCache::new(
        &CacheConfig::new(
            [LayerShape::new(heads, head_dim).scales(FP8_SCALES[0], FP8_SCALES[1])],
            dtype,
            capacity,
        ),
        device,
    )?;
    let (tokens, page_size) = (cache.free_tokens(), cache.page_size());
    let fillers = (0..tokens / page_size).map(|_| Ok((cache.add_sequence()?, page_size)));
    let mut fillers = fillers.collect::<Result<Vec<_>>>()?;
    let dtype = if dtype == DType::F8E4M3 { DType::F32 } else { dtype };
    let nan = tensor(&vec![f32::NAN; head_dim], head_dim, dtype, device)?
        .broadcast_left((tokens, heads))?;
    let mut step = cache.begin_step(&fillers)?;
    step.append(0, &nan, &nan)?;
    step.commit()?;
    fillers.shuffle(&mut SmallRng::seed_from_u64(1));
    fillers.into_iter().try_for_each(|(id, _)| cache.remove(id))?;
    Ok(cache)
}

#[derive(Clone, Debug)]
pub struct Share {
    pub past: usize,
    pub undrafted: usize,
    pub tree: DraftTree,
}

impl Share {
    pub fn plain(past: usize, new: usize) -> Self {
        Self { past, undrafted: new, tree: DraftTree::default() }
    }

    pub fn new_tokens(&self) -> usize {
        self.undrafted + self.tree.len()
    }

    /// The slots that lead up to new token `index` and include it, so one for each position.
    fn path(&self, index: usize) -> Vec<usize> {
        let first_draft = self.past + self.undrafted;
        let drafts =
            std::iter::successors(index.checked_sub(self.undrafted), |&at| self.tree.parents()[at]);
        let mut path: Vec<_> = (0..first_draft.min(self.past + index + 1)).collect();
        path.extend(drafts.map(|draft| first_draft + draft));
        path.sort_unstable();
        path
    }
}

#[derive(Clone, Debug)]
pub struct AttentionCase {
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
    /// `None` is a dense cache.
    pub page_size: Option<usize>,
    pub cache_dtype: DType,
    pub query_dtype: DType,
    pub view: View,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub cap: Option<f32>,
    /// On the device that the case runs on.
    pub sinks: Option<Tensor>,
    /// Off by default, since the plain kernel is held to tighter tolerances.
    pub tensor_cores: bool,
    pub shares: Vec<Share>,
}

impl AttentionCase {
    pub fn plain([kv_heads, group, head_dim]: [usize; 3], shares: Vec<Share>) -> Self {
        Self {
            kv_heads,
            group,
            head_dim,
            page_size: Some(32),
            cache_dtype: DType::F32,
            query_dtype: DType::F32,
            view: View::contiguous(3),
            scale: None,
            window: None,
            cap: None,
            sinks: None,
            tensor_cores: false,
            shares,
        }
    }

    pub fn layer(&self) -> Attention {
        let layer = Attention::new(0).sliding_window(self.window).soft_cap(self.cap);
        let layer = layer.sinks(self.sinks.clone()).tensor_cores(self.tensor_cores);
        self.scale.into_iter().fold(layer, Attention::scale)
    }

    pub fn cache(&self, device: &Device) -> Result<KvCache> {
        let lengths = self.shares.iter().map(|share| share.past + share.new_tokens());
        let capacity = match self.page_size {
            None => Capacity::dense(self.shares.len(), lengths.fold(0, usize::max) + 3),
            Some(size) => {
                Capacity::tokens(lengths.map(|length| length + size).sum()).page_size(size)
            }
        };
        spoiled_cache([self.kv_heads, self.head_dim], self.cache_dtype, capacity, device)
    }

    /// All of a sequence's keys and values, in the cache's dtype so that appending rounds nothing.
    pub fn keys_and_values(&self, sequence: usize, device: &Device) -> Result<[Tensor; 2]> {
        let share = &self.shares[sequence];
        let dims = (share.past + share.new_tokens() + 1, self.kv_heads, self.head_dim);
        let half = |half: u64, spread| {
            let values =
                normal_values(dims.0 * dims.1 * dims.2, spread, 2 * sequence as u64 + half);
            if self.cache_dtype != DType::F8E4M3 {
                return tensor(&values, dims, self.cache_dtype, device);
            }
            let scale = f64::from(FP8_SCALES[half as usize % 2]);
            let stored = (tensor(&values, dims, DType::F32, &Device::Cpu)? / scale)?;
            (stored.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)? * scale)?.to_device(device)
        };
        Ok([half(10, 1.0)?, half(11, 2.0)?])
    }

    /// Appends each sequence's past, and gives the step's queries and their result.
    pub fn run(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        let (mut cache, mut shares, mut new) =
            (self.cache(device)?, Vec::new(), [Vec::new(), Vec::new()]);
        for (index, share) in self.shares.iter().enumerate() {
            let (id, [k, v]) = (cache.add_sequence()?, self.keys_and_values(index, device)?);
            let mut step = cache.begin_step(&[(id, share.past)])?;
            step.append(0, &k.narrow(0, 0, share.past)?, &v.narrow(0, 0, share.past)?)?;
            step.commit()?;
            shares.push((id, share.new_tokens(), &share.tree));
            for (new, all) in new.iter_mut().zip([k, v]) {
                new.push(all.to_device(&Device::Cpu)?.narrow(0, share.past, share.new_tokens())?);
            }
        }
        let [k, v] = new.map(|parts| Tensor::cat(&parts, 0)?.to_device(device));
        let (k, v) = (k?, v?);
        let dims = [k.dim(0)?, self.kv_heads * self.group, self.head_dim];
        let q = self.view.make(&dims, |room| normal(room, self.query_dtype, 1, device))?;
        let mut step = cache.begin_draft_step(&shares)?;
        let paths =
            self.shares.iter().flat_map(|share| (0..share.new_tokens()).map(|at| share.path(at)));
        let positions: Vec<_> = paths.map(|path| path.len() as u32 - 1).collect();
        assert_eq!(step.positions()?.to_vec1::<u32>()?, positions);
        let result = self.layer().forward(&q, &k, &v, &mut step)?;
        assert_eq!((result.dims(), result.dtype()), (&dims[..], self.query_dtype));
        Ok((q, result))
    }

    pub fn expected(&self, q: &Tensor) -> Result<Vec<f64>> {
        let (queries, mut expected) = (values(q)?, Vec::new());
        let mut queries = queries.chunks(self.head_dim);
        let scale = self.scale.map_or((self.head_dim as f64).powf(-0.5), f64::from);
        let sinks = self.sinks.as_ref().map(values).transpose()?;
        for (index, share) in self.shares.iter().enumerate() {
            let [k, v] = self.keys_and_values(index, &Device::Cpu)?;
            let (k, v) = (values(&k)?, values(&v)?);
            for token in 0..share.new_tokens() {
                let path = share.path(token);
                let seen = &path[path.len().saturating_sub(self.window.unwrap_or(usize::MAX))..];
                for (head, query) in (0..self.kv_heads * self.group).zip(&mut queries) {
                    let start =
                        |slot: usize| (slot * self.kv_heads + head / self.group) * self.head_dim;
                    let scores = seen.iter().map(|&slot| {
                        let score = scale
                            * query.iter().zip(&k[start(slot)..]).map(|(q, k)| q * k).sum::<f64>();
                        self.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh())
                    });
                    let weights: Vec<_> = scores.map(f64::exp).collect();
                    let sink = sinks.as_ref().map_or(0.0, |sinks| sinks[head].exp());
                    let total = weights.iter().sum::<f64>() + sink;
                    expected.extend((0..self.head_dim).map(|at| {
                        seen.iter()
                            .zip(&weights)
                            .map(|(&slot, weight)| weight * v[start(slot) + at])
                            .sum::<f64>()
                            / total
                    }));
                }
            }
        }
        Ok(expected)
    }

    pub fn check(&self, device: &Device) -> Result<()> {
        let (q, found) = self.run(device)?;
        // The values have a standard deviation of 2.
        assert_close_sum(&found, &self.expected(&q)?, 2.0)
    }
}
