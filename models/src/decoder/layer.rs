//! One layer of the decoder: its weights, its attention and its MLP.

use candle_core::{DType, Result, Tensor};
use candle_decode::kv_cache::Step;
use candle_decode::nn::{Attention, RmsNorm};
use candle_decode::{gelu_mul, silu_mul};

use super::weights::{Part, Projection, Weights};
use crate::config::Config;
use crate::config::family::Activation;

#[derive(Debug)]
pub struct Layer {
    pub attention_norm: RmsNorm,
    qkv: Projection,
    query_norm: Option<RmsNorm>,
    key_norm: Option<RmsNorm>,
    attention: Attention,
    output: Projection,
    attention_output_norm: Option<RmsNorm>,
    pub mlp_norm: RmsNorm,
    gate_and_up: Projection,
    activation: Activation,
    down: Projection,
    mlp_output_norm: Option<RmsNorm>,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

impl Layer {
    pub fn load(
        config: &Config,
        weights: &impl Weights,
        index: usize,
        attention: Attention,
    ) -> anyhow::Result<Self> {
        let &Config { family, biases, kv_heads, head_dim, .. } = config;
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let heads = config.num_attention_heads;
        let named = |name: &str| format!("model.layers.{index}.{name}");
        let part = |name, outputs| Part { name: named(name), outputs };
        let norm = |name, len| load_norm(config, weights, &named(name), len);
        let norm_if = |is_there: bool, name, len| is_there.then(|| norm(name, len)).transpose();

        let qkv = [
            part("self_attn.q_proj", heads * head_dim),
            part("self_attn.k_proj", kv_heads * head_dim),
            part("self_attn.v_proj", kv_heads * head_dim),
        ];
        let output = [part("self_attn.o_proj", hidden)];
        let down = [part("mlp.down_proj", hidden)];
        let gate_and_up = [part("mlp.gate_proj", inner), part("mlp.up_proj", inner)];
        // Gemma uses Llama's name of the MLP's norm for the norm of attention's output.
        let mlp_norm = match family.has_output_norms {
            true => "pre_feedforward_layernorm",
            false => "post_attention_layernorm",
        };
        Ok(Self {
            attention_norm: norm("input_layernorm", hidden)?,
            qkv: Projection::load(weights, hidden, &qkv, biases.qkv)?,
            query_norm: norm_if(family.has_qk_norm, "self_attn.q_norm", head_dim)?,
            key_norm: norm_if(family.has_qk_norm, "self_attn.k_norm", head_dim)?,
            attention,
            output: Projection::load(weights, heads * head_dim, &output, biases.attention_output)?,
            attention_output_norm: norm_if(
                family.has_output_norms,
                "post_attention_layernorm",
                hidden,
            )?,
            mlp_norm: norm(mlp_norm, hidden)?,
            gate_and_up: Projection::load(weights, hidden, &gate_and_up, biases.mlp)?,
            activation: config.activation,
            down: Projection::load(weights, inner, &down, biases.mlp)?,
            mlp_output_norm: norm_if(
                family.has_output_norms,
                "post_feedforward_layernorm",
                hidden,
            )?,
            heads,
            kv_heads,
            head_dim,
        })
    }

    pub fn projections(&mut self) -> [&mut Projection; 4] {
        [&mut self.qkv, &mut self.output, &mut self.gate_and_up, &mut self.down]
    }

    /// The queries, keys and values of `x`, before RoPE, each as `[tokens, heads, head_dim]`.
    pub fn project(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let qkv = x.apply(&self.qkv)?.reshape(((), heads + 2 * kv_heads, head_dim))?;
        let q = qkv.narrow(1, 0, heads)?.apply(&self.query_norm.as_ref())?;
        let k = qkv.narrow(1, heads, kv_heads)?.apply(&self.key_norm.as_ref())?;
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        Ok([q, k, v])
    }

    /// Appends the tokens' keys and values to the cache, and returns the results of all heads side by side.
    pub fn attend(&self, x: &Tensor, step: &mut Step<'_>) -> Result<Tensor> {
        let [q, k, v] = self.project(x)?;
        self.attention.forward(&q, &k, &v, step)?.flatten_from(1)
    }

    /// What the result of [`Layer::attend`] adds to the residual.
    pub fn attention_output(&self, attended: &Tensor) -> Result<Tensor> {
        attended.apply(&self.output)?.apply(&self.attention_output_norm.as_ref())
    }

    pub fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let both = x.apply(&self.gate_and_up)?;
        let inner = both.dim(1)? / 2;
        let gate = both.narrow(1, 0, inner)?;
        let up = both.narrow(1, inner, inner)?;
        let gated = match self.activation {
            Activation::Silu => silu_mul(&gate, &up)?,
            Activation::Gelu => gelu_mul(&gate, &up)?,
        };
        gated.apply(&self.down)?.apply(&self.mlp_output_norm.as_ref())
    }
}

pub fn load_norm(
    config: &Config,
    weights: &impl Weights,
    name: &str,
    len: usize,
) -> anyhow::Result<RmsNorm> {
    let mut weight = weights.vector(&format!("{name}.weight"), len)?;
    // llama.cpp's converter has added the 1 already. In f32, adding it rounds nothing away.
    if config.family.adds_one_to_norms && !weights.are_converted() {
        weight = (weight.to_dtype(DType::F32)? + 1.0)?;
    }
    Ok(RmsNorm::new(weight, config.rms_norm_eps))
}
