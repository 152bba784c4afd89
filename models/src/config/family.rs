//! How the families of models differ, as data that the one decoder follows.

use anyhow::{Context, Result};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU with the tanh approximation.
    Gelu,
}

/// Which layers have a sliding window, unless a config lists its `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Windows {
    Never,
    Always,
    /// With `use_sliding_window`, the layers from `max_window_layers` on have one.
    InLastLayers,
    /// All layers have one but the last of every `sliding_window_pattern`.
    Periodic,
}

/// Which projections add a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
    pub head: bool,
}

const QKV_BIASES: Biases = Biases { qkv: true, attention_output: false, mlp: false, head: false };

#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// The class in transformers.
    pub architecture: &'static str,
    /// The value of `general.architecture` in a GGUF file.
    pub gguf_name: &'static str,
    /// The fields of a config that transformers reads for this family, beside those that it reads for all.
    /// Any other field is passed over, even if it means something to another family.
    pub fields: &'static [&'static str],
    /// The keys of a GGUF file that llama.cpp reads for this family alone, without the architecture's prefix.
    pub gguf_keys: &'static [&'static str],
    /// The biases that llama.cpp applies if a file has them.
    pub gguf_biases: Biases,
    pub windows: Windows,
    /// Queries, keys and values have biases, whatever the config says.
    pub has_qkv_bias: bool,
    /// Each head of the queries and the keys is normalized before RoPE.
    pub has_qk_norm: bool,
    /// The outputs of attention and of the MLP are normalized before they join the residual.
    pub has_output_norms: bool,
    /// A norm multiplies by its stored weight plus 1.
    pub adds_one_to_norms: bool,
    /// Embeddings are multiplied by the square root of their width.
    pub scales_embeddings: bool,
    /// Activations exceed the range of f16.
    pub overflows_f16: bool,
    /// Windowed layers have RoPE settings of their own.
    pub has_local_rope: bool,
    /// llama.cpp's converter reorders the rows of queries and keys, so that RoPE turns neighbours.
    pub gguf_interleaves_rope: bool,
    /// The family's fields that transformers fills in where a config lacks them.
    pub defaults: fn() -> Value,
}

pub const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    gguf_name: "llama",
    fields: &["hidden_act", "attention_bias", "mlp_bias"],
    gguf_keys: &[],
    gguf_biases: Biases { attention_output: true, mlp: true, ..QKV_BIASES },
    windows: Windows::Never,
    has_qkv_bias: false,
    has_qk_norm: false,
    has_output_norms: false,
    adds_one_to_norms: false,
    scales_embeddings: false,
    overflows_f16: false,
    has_local_rope: false,
    gguf_interleaves_rope: true,
    defaults: || {
        json!({
            "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        })
    },
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    fields: &["hidden_act", "sliding_window", "layer_types"],
    windows: Windows::Always,
    defaults: || {
        let own = json!({
            "intermediate_size": 14_336, "num_key_value_heads": 8,
            "max_position_embeddings": 131_072, "sliding_window": 4096,
        });
        with_defaults(own, (LLAMA.defaults)())
    },
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    gguf_name: "qwen2",
    fields: &[
        "hidden_act",
        "use_sliding_window",
        "sliding_window",
        "max_window_layers",
        "layer_types",
    ],
    gguf_biases: Biases { head: true, ..QKV_BIASES },
    windows: Windows::InLastLayers,
    has_qkv_bias: true,
    gguf_interleaves_rope: false,
    defaults: || {
        json!({
            "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
            "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
        })
    },
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    gguf_name: "qwen3",
    fields: &[
        "hidden_act",
        "attention_bias",
        "use_sliding_window",
        "sliding_window",
        "max_window_layers",
        "layer_types",
    ],
    gguf_biases: QKV_BIASES,
    has_qkv_bias: false,
    has_qk_norm: true,
    defaults: || with_defaults(json!({"head_dim": 128}), (QWEN2.defaults)()),
    ..QWEN2
};

const GEMMA2: Family = Family {
    model_type: "gemma2",
    architecture: "Gemma2ForCausalLM",
    gguf_name: "gemma2",
    fields: &[
        "hidden_activation",
        "attention_bias",
        "sliding_window",
        "layer_types",
        "query_pre_attn_scalar",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ],
    gguf_keys: &[
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "rope.freq_base_swa",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    ],
    gguf_biases: QKV_BIASES,
    windows: Windows::Periodic,
    has_output_norms: true,
    adds_one_to_norms: true,
    scales_embeddings: true,
    gguf_interleaves_rope: false,
    defaults: || {
        json!({
            "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
            "hidden_activation": "gelu_pytorch_tanh",
        })
    },
    ..LLAMA
};

const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    architecture: "Gemma3ForCausalLM",
    gguf_name: "gemma3",
    fields: &[
        "hidden_activation",
        "attention_bias",
        "sliding_window",
        "sliding_window_pattern",
        "layer_types",
        "query_pre_attn_scalar",
        "rope_local_base_freq",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ],
    // The two keys of RoPE that llama.cpp does not know are Ollama's.
    gguf_keys: &[
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "rope.freq_base_swa",
        "rope.global.freq_base",
        "rope.local.freq_base",
        "final_logit_softcapping",
    ],
    has_qk_norm: true,
    overflows_f16: true,
    has_local_rope: true,
    defaults: || {
        let own = json!({
            "vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6,
            "rope_theta": 1_000_000, "attn_logit_softcapping": null, "final_logit_softcapping": null,
        });
        with_defaults(own, (GEMMA2.defaults)())
    },
    ..GEMMA2
};

static FAMILIES: [Family; 6] = [LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA2, GEMMA3];

impl Family {
    /// The first family whose `name` is `wanted`. An error calls that name `field`.
    pub fn find(
        field: &str,
        wanted: &str,
        name: fn(&Self) -> &'static str,
    ) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| name(family).eq_ignore_ascii_case(wanted)).with_context(
            || {
                let mut known = Vec::from_iter(FAMILIES.iter().map(name));
                known.dedup();
                format!("{field} {wanted:?} is not implemented: only {} are", known.join(", "))
            },
        )
    }
}

/// The fields of the object `given`, and those of `defaults` that it lacks. A null stays.
pub fn with_defaults(given: Value, mut defaults: Value) -> Value {
    if let (Value::Object(given), Value::Object(all)) = (given, &mut defaults) {
        all.extend(given);
    }
    defaults
}
