//! Llama over packed tokens, on candle-decode's layers.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId, Step};
use candle_decode::nn::{Attention, RmsNorm};
use candle_decode::{Rope, add_rms_norm, silu_mul};

use super::config::Config;
use super::weights::{Projection, Weights};

pub struct Llama {
    embedding: Projection,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Projection,
    cache_layer: LayerShape,
    /// That of the weights, unless it is changed.
    pub cache_dtype: DType,
    vocabulary: usize,
    dtype: DType,
    device: Device,
}

impl Llama {
    pub fn load(config: &Config, weights: &impl Weights) -> anyhow::Result<Self> {
        let hidden = config.hidden_size;
        // The largest matrices come first, since loading one holds it twice for a moment.
        let table = |name: &str| weights.projection(hidden, &[(name.into(), config.vocab_size)]);
        let embedding = table("model.embed_tokens")?;
        let head = if config.tie_word_embeddings { embedding.clone() } else { table("lm_head")? };
        let rope = rope(config, weights)?;
        let layers = (0..config.num_hidden_layers).map(|index| {
            Layer::load(config, weights, index, Attention::new(index).rope(rope.clone()))
        });
        Ok(Self {
            embedding,
            layers: layers.collect::<anyhow::Result<_>>()?,
            norm: RmsNorm::new(weights.vector("model.norm", hidden)?, config.rms_norm_eps),
            head,
            cache_layer: LayerShape::new(config.kv_heads(), config.head_dim()),
            cache_dtype: weights.dtype(),
            vocabulary: config.vocab_size,
            dtype: weights.dtype(),
            device: weights.device().clone(),
        })
    }

    /// Lets bf16 weights round their inputs, unless they are fused with weights of another format.
    pub fn round_activations(&mut self) {
        let in_layers = self.layers.iter_mut().flat_map(|layer| {
            [&mut layer.qkv, &mut layer.output, &mut layer.gate_and_up, &mut layer.down]
        });
        in_layers.chain([&mut self.head]).for_each(Projection::round_activations);
    }

    pub fn new_cache(&self, capacity: Capacity) -> Result<KvCache> {
        let layers = vec![self.cache_layer; self.layers.len()];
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
        let mut norms = self.layers.iter().map(|layer| &layer.attention_norm);
        let mut normed = x.apply(norms.next().unwrap_or(&self.norm))?;
        for layer in &self.layers {
            let (mut attended, next_norm) = (layer.attend(&normed, step)?, norms.next());
            if let (None, Some(wanted)) = (next_norm, wanted) {
                // The cache has all that it needs of the other tokens.
                (x, attended) = (x.index_select(wanted, 0)?, attended.index_select(wanted, 0)?);
            }
            (x, normed) = add_and_norm(&attended.apply(&layer.output)?, &x, &layer.mlp_norm)?;
            (x, normed) = add_and_norm(&layer.mlp(&normed)?, &x, next_norm.unwrap_or(&self.norm))?;
        }
        normed.apply(&self.head)
    }
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: Projection,
    attention: Attention,
    output: Projection,
    mlp_norm: RmsNorm,
    gate_and_up: Projection,
    down: Projection,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Layer {
    fn load(
        config: &Config,
        weights: &impl Weights,
        index: usize,
        attention: Attention,
    ) -> anyhow::Result<Self> {
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let heads = config.num_attention_heads;
        let kv_heads = config.kv_heads();
        let head_dim = config.head_dim();
        let q = heads * head_dim;
        let kv = kv_heads * head_dim;
        let named = |name: &str| format!("model.layers.{index}.{name}");
        let norm = |name| {
            anyhow::Ok(RmsNorm::new(weights.vector(&named(name), hidden)?, config.rms_norm_eps))
        };
        let fused = |inputs, parts: &[(&str, usize)]| {
            let parts = parts.iter().map(|&(name, outputs)| (named(name), outputs));
            weights.projection(inputs, &parts.collect::<Vec<_>>())
        };
        let qkv = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            qkv: fused(hidden, &qkv)?,
            attention,
            output: fused(q, &[("self_attn.o_proj", hidden)])?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate_and_up: fused(hidden, &[("mlp.gate_proj", inner), ("mlp.up_proj", inner)])?,
            down: fused(inner, &[("mlp.down_proj", hidden)])?,
            heads,
            kv_heads,
            head_dim,
        })
    }

    fn attend(&self, x: &Tensor, step: &mut Step<'_>) -> Result<Tensor> {
        let (heads, kv_heads) = (self.heads, self.kv_heads);
        let qkv = x.apply(&self.qkv)?.reshape(((), heads + 2 * kv_heads, self.head_dim))?;
        let (q, k) = (qkv.narrow(1, 0, heads)?, qkv.narrow(1, heads, kv_heads)?);
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        self.attention.forward(&q, &k, &v, step)?.flatten_from(1)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let both = x.apply(&self.gate_and_up)?;
        let inner = both.dim(1)? / 2;
        silu_mul(&both.narrow(1, 0, inner)?, &both.narrow(1, inner, inner)?)?.apply(&self.down)
    }
}

fn add_and_norm(update: &Tensor, residual: &Tensor, norm: &RmsNorm) -> Result<(Tensor, Tensor)> {
    add_rms_norm(update, residual, norm.weight(), norm.eps() as f32)
}

fn rope(config: &Config, weights: &impl Weights) -> anyhow::Result<Rope> {
    let from_frequencies = match weights.interleaves_rope() {
        true => Rope::interleaved_from_frequencies,
        false => Rope::halves_from_frequencies,
    };
    let positions = config.max_position_embeddings;
    Ok(from_frequencies(&config.rope_frequencies()?, positions, weights.device())?)
}
