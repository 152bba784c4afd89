//! Llama over packed tokens. Norms, the cache and softmax are candle-decode's; the rest is candle's.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId, Step};
use candle_decode::nn::{RmsNorm, rms_norm};
use candle_nn::{Embedding, Linear, VarBuilder};

use super::config::Config;

/// A long prompt goes through in pieces, which bounds the memory of its attention scores.
const PREFILL_CHUNK: usize = 256;

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rope_frequencies: Tensor,
}

impl Llama {
    pub fn load(config: &Config, vb: &VarBuilder) -> anyhow::Result<Self> {
        let (vocabulary, hidden) = (config.vocab_size, config.hidden_size);
        let embedding = candle_nn::embedding(vocabulary, hidden, vb.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => Linear::new(embedding.embeddings().clone(), None),
            false => fused_linear(vb, hidden, &[("lm_head", vocabulary)])?,
        };
        let layers = (0..config.num_hidden_layers)
            .map(|i| Layer::load(config, &vb.pp("model.layers").pp(i)));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(hidden, config.rms_norm_eps, vb.pp("model.norm"))?,
            head,
            rope_frequencies: Tensor::new(config.rope_frequencies()?, vb.device())?,
        })
    }

    pub fn new_cache(&self, capacity: Capacity) -> Result<KvCache> {
        let layers =
            self.layers.iter().map(|layer| LayerShape::new(layer.kv_heads, layer.head_dim));
        let weight = self.head.weight();
        KvCache::new(&CacheConfig::new(layers, weight.dtype(), capacity), weight.device())
    }

    /// Appends `tokens` to one sequence, and returns the `[1, vocabulary]` logits that follow them.
    pub fn feed(
        &self,
        cache: &mut KvCache,
        sequence: SequenceId,
        tokens: &[u32],
    ) -> Result<Tensor> {
        let mut logits = None;
        for chunk in tokens.chunks(PREFILL_CHUNK) {
            let mut step = cache.begin_step(&[(sequence, chunk.len())])?;
            logits = Some(self.forward(chunk, &mut step)?);
            step.commit()?;
        }
        logits.ok_or_else(|| candle_core::Error::msg("no tokens to feed"))
    }

    /// The logits after the last token of each of the step's sequences, none of which is empty.
    pub fn forward(&self, tokens: &[u32], step: &mut Step<'_>) -> Result<Tensor> {
        let mut x = self.embedding.forward(&Tensor::new(tokens, self.head.weight().device())?)?;
        let positions = step.positions().to_dtype(DType::F32)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&self.rope_frequencies)?;
        let rotation = (angles.cos()?.to_dtype(x.dtype())?, angles.sin()?.to_dtype(x.dtype())?);
        for (index, layer) in self.layers.iter().enumerate() {
            x = (layer.attention(&x, &rotation, index, step)? + x)?;
            x = (layer.mlp(&x)? + x)?;
        }
        let last = step.sequences().iter().map(|sequence| x.narrow(0, sequence.tokens.end - 1, 1));
        Tensor::cat(&last.collect::<Result<Vec<_>>>()?, 0)?.apply(&self.norm)?.apply(&self.head)
    }
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Layer {
    fn load(config: &Config, vb: &VarBuilder) -> Result<Self> {
        let (hidden, inner, eps) =
            (config.hidden_size, config.intermediate_size, config.rms_norm_eps);
        let (heads, kv_heads, head_dim) =
            (config.num_attention_heads, config.kv_heads(), config.head_dim());
        let (q, kv) = (heads * head_dim, kv_heads * head_dim);
        let (attention, mlp) = (vb.pp("self_attn"), vb.pp("mlp"));
        Ok(Self {
            attention_norm: rms_norm(hidden, eps, vb.pp("input_layernorm"))?,
            qkv: fused_linear(
                &attention,
                hidden,
                &[("q_proj", q), ("k_proj", kv), ("v_proj", kv)],
            )?,
            output: fused_linear(&attention, q, &[("o_proj", hidden)])?,
            mlp_norm: rms_norm(hidden, eps, vb.pp("post_attention_layernorm"))?,
            gate: fused_linear(&mlp, hidden, &[("gate_proj", inner)])?,
            up: fused_linear(&mlp, hidden, &[("up_proj", inner)])?,
            down: fused_linear(&mlp, inner, &[("down_proj", hidden)])?,
            heads,
            kv_heads,
            head_dim,
        })
    }

    fn attention(
        &self,
        x: &Tensor,
        (cos, sin): &(Tensor, Tensor),
        layer: usize,
        step: &mut Step<'_>,
    ) -> Result<Tensor> {
        let (heads, kv_heads) = (self.heads, self.kv_heads);
        let qkv = x.apply(&self.attention_norm)?.apply(&self.qkv)?;
        let qkv = qkv.reshape(((), heads + 2 * kv_heads, self.head_dim))?;
        let qk = qkv.narrow(1, 0, heads + kv_heads)?.unsqueeze(0)?.contiguous()?;
        let qk = candle_nn::rotary_emb::rope_thd(&qk, cos, sin)?.squeeze(0)?;
        step.append(
            layer,
            &qk.narrow(1, heads, kv_heads)?,
            &qkv.narrow(1, heads + kv_heads, kv_heads)?,
        )?;

        let q = qk.narrow(1, 0, heads)?;
        let attended = step.sequences().iter().map(|sequence| {
            let (keys, values) = step.read(layer, sequence.id)?;
            attend(&q.narrow(0, sequence.tokens.start, sequence.tokens.len())?, &keys, &values)
        });
        Tensor::cat(&attended.collect::<Result<Vec<_>>>()?, 0)?
            .to_dtype(x.dtype())?
            .apply(&self.output)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.apply(&self.mlp_norm)?;
        (x.apply(&self.gate)?.silu()? * x.apply(&self.up)?)?.apply(&self.down)
    }
}

/// Attention of `[tokens, heads, head_dim]` over `[kv_heads, length, head_dim]`, in f32.
fn attend(q: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let ((tokens, heads, head_dim), (kv_heads, length, _)) = (q.dims3()?, keys.dims3()?);
    // The query heads that share a key head become rows of one product, so no key is repeated.
    let q = (q.transpose(0, 1)?.to_dtype(DType::F32)? / (head_dim as f64).sqrt())?;
    let scores = q.reshape((kv_heads, (), head_dim))?.matmul(&keys.to_dtype(DType::F32)?.t()?)?;
    let by_head = scores.reshape((heads, tokens, length))?;
    candle_decode::causal_softmax_into(&by_head, &by_head)?;
    let attended = scores.matmul(&values.to_dtype(DType::F32)?)?;
    attended.reshape((heads, tokens, head_dim))?.transpose(0, 1)?.flatten_from(D::Minus2)
}

/// One layer that computes the named projections side by side.
fn fused_linear(vb: &VarBuilder, inputs: usize, parts: &[(&str, usize)]) -> Result<Linear> {
    let weights = parts.iter().map(|&(name, outputs)| vb.pp(name).get((outputs, inputs), "weight"));
    Ok(Linear::new(Tensor::cat(&weights.collect::<Result<Vec<_>>>()?, 0)?, None))
}
