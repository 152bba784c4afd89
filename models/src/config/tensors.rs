//! The tensors that a config calls for, against which a model's files are checked.

use super::Config;

impl Config {
    /// transformers' name and the shape of each of the model's tensors.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<usize>)> + use<> {
        let &Self { family, biases, head_dim, vocab_size, .. } = self;
        let hidden = self.hidden_size;
        let inner = self.intermediate_size;
        let queries = self.num_attention_heads * head_dim;
        let keys = self.kv_heads * head_dim;

        let mut once = Tensors::default();
        once.projection("model.embed_tokens", [vocab_size, hidden], false);
        once.norm("model.norm", hidden);
        if !self.tie_word_embeddings {
            once.projection("lm_head", [vocab_size, hidden], biases.head);
        }

        let mut layer = Tensors::default();
        layer.norm("input_layernorm", hidden);
        layer.projection("self_attn.q_proj", [queries, hidden], biases.qkv);
        layer.projection("self_attn.k_proj", [keys, hidden], biases.qkv);
        layer.projection("self_attn.v_proj", [keys, hidden], biases.qkv);
        layer.projection("self_attn.o_proj", [hidden, queries], biases.attention_output);
        layer.norm("post_attention_layernorm", hidden);
        layer.projection("mlp.gate_proj", [inner, hidden], biases.mlp);
        layer.projection("mlp.up_proj", [inner, hidden], biases.mlp);
        layer.projection("mlp.down_proj", [hidden, inner], biases.mlp);
        if family.has_qk_norm {
            layer.norm("self_attn.q_norm", head_dim);
            layer.norm("self_attn.k_norm", head_dim);
        }
        if family.has_output_norms {
            layer.norm("pre_feedforward_layernorm", hidden);
            layer.norm("post_feedforward_layernorm", hidden);
        }

        let layers = (0..self.layers()).flat_map(move |index| {
            let tensors = layer.0.clone().into_iter();
            tensors.map(move |(name, dims)| (format!("model.layers.{index}.{name}"), dims))
        });
        once.0.into_iter().chain(layers)
    }

    /// The refusal of a stored tensor that the model would not use, such as a bias, which would have changed
    /// its answers.
    pub(crate) fn no_place_for(&self, tensor: &str) -> anyhow::Error {
        let family = self.family.model_type;
        let layers = self.layers();
        let tensor = tensor.escape_debug();
        anyhow::anyhow!(
            "tensor {tensor} has no place in a {family} of {layers} layers with these settings"
        )
    }
}

#[derive(Default)]
struct Tensors(Vec<(String, Vec<usize>)>);

impl Tensors {
    fn norm(&mut self, name: &str, len: usize) {
        self.0.push((format!("{name}.weight"), vec![len]));
    }

    fn projection(&mut self, name: &str, [outputs, inputs]: [usize; 2], has_bias: bool) {
        self.0.push((format!("{name}.weight"), vec![outputs, inputs]));
        if has_bias {
            self.0.push((format!("{name}.bias"), vec![outputs]));
        }
    }
}
