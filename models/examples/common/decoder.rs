//! One decoder for every family, over packed tokens, on candle-decode's layers.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId, Step};
use candle_decode::nn::{Attention, RmsNorm};
use candle_decode::{Rope, add_rms_norm};

use super::config::Config;
use super::config::rope::RopeConfig;
use super::layer::{Layer, load_norm};
use super::weights::{Part, Projection, Weights};

pub struct Decoder {
    embedding: Projection,
    embedding_scale: Option<f64>,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Projection,
    logit_cap: Option<f64>,
    cache_layers: Vec<LayerShape>,
    /// The dtype of the caches from [`Decoder::new_cache`]. At first it is that of the weights.
    pub cache_dtype: DType,
    vocabulary: usize,
    dtype: DType,
    device: Device,
}

impl Decoder {
    pub fn load(config: &Config, weights: &impl Weights) -> anyhow::Result<Self> {
        let hidden = config.hidden_size;
        // The largest matrices come first, since loading one holds it twice for a moment.
        let by_token = |name: &str| {
            weights.projection(
                hidden,
                &[Part { name: name.into(), outputs: config.vocab_size }],
                None,
            )
        };
        let embedding = by_token("model.embed_tokens")?;
        let head =
            if config.tie_word_embeddings { embedding.clone() } else { by_token("lm_head")? };
        let layers = attention_layers(config, weights)?.into_iter().enumerate();
        let layers =
            layers.map(|(index, attention)| Layer::load(config, weights, index, attention));
        Ok(Self {
            embedding,
            embedding_scale: config.family.scales_embeddings.then(|| (hidden as f64).sqrt()),
            layers: layers.collect::<anyhow::Result<_>>()?,
            norm: load_norm(config, weights, "model.norm", hidden)?,
            head,
            logit_cap: config.logit_cap.map(f64::from),
            cache_layers: config.cache_layers(),
            cache_dtype: weights.dtype(),
            vocabulary: config.vocab_size,
            dtype: weights.dtype(),
            device: weights.device().clone(),
        })
    }

    /// Lets bf16 weights round their inputs, unless they are fused with weights of another format.
    pub fn round_activations(&mut self) {
        let in_layers = self.layers.iter_mut().flat_map(Layer::projections);
        in_layers.chain([&mut self.head]).for_each(Projection::round_activations);
    }

    #[allow(dead_code, reason = "the programs make their cache before they load the model")]
    pub fn new_cache(&self, capacity: Capacity) -> Result<KvCache> {
        let layers = self.cache_layers.clone();
        KvCache::new(&CacheConfig::new(layers, self.cache_dtype, capacity), &self.device)
    }

    /// The most tokens for one step. A long prompt goes through in pieces, which bounds the memory of its
    /// activations. A GPU needs large ones to be kept busy.
    pub fn step_tokens(&self) -> usize {
        if self.device.is_cpu() { 256 } else { 2048 }
    }

    /// Appends `tokens` to one sequence, and returns the `[1, vocabulary]` logits that follow them.
    #[allow(dead_code, reason = "tests and benchmarks make their own steps")]
    pub fn feed(
        &self,
        cache: &mut KvCache,
        sequence: SequenceId,
        tokens: &[u32],
    ) -> Result<Tensor> {
        let mut logits = None;
        for chunk in tokens.chunks(self.step_tokens()) {
            let mut step = cache.begin_step(&[(sequence, chunk.len())])?;
            logits = Some(self.forward(chunk, &[chunk.len() as u32 - 1], &mut step)?);
            step.commit()?;
        }
        logits.ok_or_else(|| candle_core::Error::msg("no tokens to feed"))
    }

    /// The logits that follow those of the step's `tokens` whose indices are `wanted`: one or more.
    pub fn forward(&self, tokens: &[u32], wanted: &[u32], step: &mut Step<'_>) -> Result<Tensor> {
        let device = &self.device;
        self.logits(&Tensor::new(tokens, device)?, Some(&Tensor::new(wanted, device)?), step)
    }

    /// The pass that gives the logits which a sampler needs. On CUDA, it replays decode steps.
    pub fn runner(&self) -> GraphRunner<'_> {
        let pass = |ids: &Tensor, step: &mut Step<'_>| {
            let mut sequences = step.sequences().iter();
            let wants_all = sequences.all(|sequence| sequence.tokens.len() == 1 + sequence.drafts);
            let wanted = if wants_all { None } else { Some(step.logit_tokens()?) };
            self.logits(ids, wanted.as_ref(), step)
        };
        // SAFETY: the pass borrows the weights, keeps nothing, and takes all that changes from its arguments.
        // The programs use their device from one thread.
        unsafe { GraphRunner::new(self.vocabulary, pass) }
    }

    /// Without `wanted`, there is a row for every token.
    fn logits(&self, ids: &Tensor, wanted: Option<&Tensor>, step: &mut Step<'_>) -> Result<Tensor> {
        // On the CPU, f32 activations cost nothing beside smaller weights.
        let dtype = if self.device.is_cpu() { DType::F32 } else { self.dtype };
        let mut x = self.embedding.embedding(ids)?.to_dtype(dtype)?;
        if let Some(scale) = self.embedding_scale {
            x = (x * scale)?;
        }
        // Each sum into the residual is fused with the norm that follows it, even into the next layer.
        let mut norms = self.layers.iter().map(|layer| &layer.attention_norm);
        let mut normed = x.apply(norms.next().unwrap_or(&self.norm))?;
        for layer in &self.layers {
            let mut attended = layer.attend(&normed, step)?;
            let next_norm = norms.next();
            if let (None, Some(wanted)) = (next_norm, wanted) {
                // After the last attention, the cache has all that it needs of the other tokens.
                x = x.index_select(wanted, 0)?;
                attended = attended.index_select(wanted, 0)?;
            }
            (x, normed) = add_and_norm(&layer.attention_output(&attended)?, &x, &layer.mlp_norm)?;
            (x, normed) = add_and_norm(&layer.mlp(&normed)?, &x, next_norm.unwrap_or(&self.norm))?;
        }
        let logits = normed.apply(&self.head)?;
        match self.logit_cap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }
}

fn add_and_norm(update: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
    add_rms_norm(update, residual, norm.weight(), norm.eps() as f32)
}

/// The attention of each layer. Layers with the same RoPE share its tables.
fn attention_layers(config: &Config, weights: &impl Weights) -> Result<Vec<Attention>> {
    let make_tables = match weights.are_converted() && config.family.gguf_interleaves_rope {
        true => Rope::interleaved_from_frequencies,
        false => Rope::halves_from_frequencies,
    };
    let tables_of =
        |rope: &RopeConfig| make_tables(&rope.frequencies, config.context, weights.device());
    let global_tables = tables_of(&config.rope)?;
    let local_tables = config.local_rope.as_ref().map(tables_of).transpose()?;
    let layers = config.windows.iter().enumerate().map(|(index, &window)| {
        let local = config.local_rope.as_ref().zip(local_tables.as_ref());
        let (rope, tables) = window.and(local).unwrap_or((&config.rope, &global_tables));
        let attention = Attention::new(index)
            .rope(tables.clone())
            .sliding_window(window)
            .soft_cap(config.score_cap);
        if config.score_scale.is_none() && rope.attention_factor == 1.0 {
            return attention;
        }
        // Multiplying both queries and keys by YaRN's factor multiplies the scores by its square.
        let scale = config.score_scale.unwrap_or((config.head_dim as f32).sqrt().recip());
        attention.scale(scale * rope.attention_factor.powi(2))
    });
    Ok(layers.collect())
}
