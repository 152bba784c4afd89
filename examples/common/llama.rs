//! Llama over packed tokens, on candle-decode's layers.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId, Step};
use candle_decode::nn::{Attention, Linear, RmsNorm, rms_norm};
use candle_decode::{Rope, add_rms_norm, silu_mul};
use candle_nn::VarBuilder;

use super::config::Config;

pub struct Llama {
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    cache_layer: LayerShape,
}

impl Llama {
    pub fn load(config: &Config, vb: &VarBuilder) -> anyhow::Result<Self> {
        let (vocabulary, hidden) = (config.vocab_size, config.hidden_size);
        let embedding = vb.get((vocabulary, hidden), "model.embed_tokens.weight")?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.clone(), None),
            false => fused_linear(vb, hidden, &[("lm_head", vocabulary)])?,
        };
        let rope = rope(&config.rope_frequencies()?, config.max_position_embeddings, vb.device())?;
        let layers = (0..config.num_hidden_layers).map(|index| {
            let attention = Attention::new(index).rope(rope.clone());
            Layer::load(config, attention, &vb.pp("model.layers").pp(index))
        });
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(hidden, config.rms_norm_eps, vb.pp("model.norm"))?,
            head,
            cache_layer: LayerShape::new(config.kv_heads(), config.head_dim()),
        })
    }

    pub fn new_cache(&self, capacity: Capacity) -> Result<KvCache> {
        let layers = vec![self.cache_layer; self.layers.len()];
        KvCache::new(
            &CacheConfig::new(layers, self.embedding.dtype(), capacity),
            self.embedding.device(),
        )
    }

    /// The most tokens for one step. A long prompt goes through in pieces, which bounds the memory of its
    /// activations. A GPU needs large ones to be kept busy.
    pub fn step_tokens(&self) -> usize {
        if self.embedding.device().is_cpu() { 256 } else { 2048 }
    }

    /// Appends `tokens` to one sequence, and returns the `[1, vocabulary]` logits that follow them.
    #[allow(dead_code, reason = "`batch` makes its own steps")]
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
        let device = self.embedding.device();
        self.logits(&Tensor::new(tokens, device)?, Some(&Tensor::new(wanted, device)?), step)
    }

    /// The pass that gives the logits after each sequence's last token. On CUDA, it replays decode steps.
    pub fn runner(&self) -> GraphRunner<'_> {
        let pass = |ids: &Tensor, step: &mut Step<'_>| {
            let wants_all = step.sequences().iter().all(|sequence| sequence.tokens.len() == 1);
            let wanted = if wants_all { None } else { Some(step.last_tokens()?) };
            self.logits(ids, wanted.as_ref(), step)
        };
        // SAFETY: the pass borrows the weights, keeps nothing, and takes all that changes from its arguments.
        // The programs use their device from one thread.
        unsafe { GraphRunner::new(self.embedding.dims()[0], pass) }
    }

    /// Without `wanted`, there is a row for every token.
    fn logits(&self, ids: &Tensor, wanted: Option<&Tensor>, step: &mut Step<'_>) -> Result<Tensor> {
        let mut x = self.embedding.index_select(ids, 0)?;
        if x.device().is_cpu() {
            // There, f32 activations cost nothing beside half weights.
            x = x.to_dtype(DType::F32)?;
        }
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
    qkv: Linear,
    attention: Attention,
    output: Linear,
    mlp_norm: RmsNorm,
    gate_and_up: Linear,
    down: Linear,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Layer {
    fn load(config: &Config, attention: Attention, vb: &VarBuilder) -> Result<Self> {
        let (hidden, inner, eps) =
            (config.hidden_size, config.intermediate_size, config.rms_norm_eps);
        let (heads, kv_heads, head_dim) =
            (config.num_attention_heads, config.kv_heads(), config.head_dim());
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        let (self_attn, mlp) = (vb.pp("self_attn"), vb.pp("mlp"));
        Ok(Self {
            attention_norm: rms_norm(hidden, eps, vb.pp("input_layernorm"))?,
            qkv: fused_linear(
                &self_attn,
                hidden,
                &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)],
            )?,
            attention,
            output: fused_linear(&self_attn, q, &[("o_proj", hidden)])?,
            mlp_norm: rms_norm(hidden, eps, vb.pp("post_attention_layernorm"))?,
            gate_and_up: fused_linear(&mlp, hidden, &[("gate_proj", inner), ("up_proj", inner)])?,
            down: fused_linear(&mlp, inner, &[("down_proj", hidden)])?,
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

fn rope(frequencies: &[f32], positions: usize, device: &Device) -> Result<Rope> {
    let table = |function: fn(f32) -> f32| {
        let row = |position| {
            frequencies.iter().map(move |frequency| function(position as f32 * frequency))
        };
        Tensor::from_iter((0..positions).flat_map(row), device)?
            .reshape((positions, frequencies.len()))
    };
    Rope::halves(&table(f32::cos)?, &table(f32::sin)?)
}

/// One layer that computes the named projections side by side.
fn fused_linear(vb: &VarBuilder, inputs: usize, parts: &[(&str, usize)]) -> Result<Linear> {
    let weights = parts.iter().map(|&(name, outputs)| vb.pp(name).get((outputs, inputs), "weight"));
    Ok(Linear::new(Tensor::cat(&weights.collect::<Result<Vec<_>>>()?, 0)?, None))
}
