//! Whole steps of a Llama with random weights, greedy sampling and its read-back included.

use anyhow::{Result, ensure};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Shape, Tensor};
use candle_decode::graph::GraphRunner;
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, Step};
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_decode_fixtures::gguf::Contents;
use candle_decode_models::{Checkpoint, Config, Decoder};
use candle_nn::VarBuilder;
use candle_nn::var_builder::SimpleBackend;
use serde_json::json;

use crate::data::{fill, normal};
use crate::quantized::random_q4_k;
use crate::table::Table;
use crate::timing::wall;

/// The name, the hidden and inner widths, the layers, whether the embedding is tied, and the weights.
const MODELS: [(&str, [usize; 3], bool, Stored); 3] = [
    ("Llama-3.2-1B", [2048, 8192, 16], true, Stored::Bf16),
    ("Llama-3.1-8B", [4096, 14_336, 32], false, Stored::Bf16),
    ("Llama-3.1-8B Q4_K", [4096, 14_336, 32], false, Stored::Q4K),
];

#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Bf16,
    /// The model is loaded from a GGUF file, which is first written to the temporary folder.
    Q4K,
}

struct RandomWeights;

impl SimpleBackend for RandomWeights {
    fn get(
        &self,
        shape: Shape,
        _: &str,
        _: candle_nn::Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        match shape.rank() {
            1 => Tensor::ones(shape, dtype, device),
            _ => normal(shape, 0.02, device),
        }
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} is asked for without its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

struct Model {
    config: Config,
    llama: Decoder,
}

impl Model {
    fn new(table: &Table, widths: [usize; 3], is_tied: bool, stored: Stored) -> Result<Self> {
        let [hidden, inner, layers] = widths;
        // A row of Q4_K has whole blocks of 256.
        let (heads, kv_heads, inner) = match (table.is_smoke_test, stored) {
            (true, Stored::Bf16) => (1, 1, table.size(inner)),
            (true, Stored::Q4K) => (2, 1, 256),
            (false, _) => (32, 8, inner),
        };
        let json = json!({
            "vocab_size": table.size(128_256), "hidden_size": hidden / 32 * heads,
            "intermediate_size": inner, "num_hidden_layers": table.size(layers),
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "tie_word_embeddings": is_tied,
            "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
        });
        let (config, device) = (Config::parse(&json)?, &table.device);
        if stored == Stored::Bf16 {
            let weights =
                VarBuilder::from_backend(Box::new(RandomWeights), DType::BF16, device.clone());
            return Ok(Self { llama: Decoder::new(&config, &weights)?, config });
        }
        let file = tempfile::NamedTempFile::new()?;
        let weight = |_: &str, dims: &[usize]| match dims {
            [_] => Ok(QTensor::quantize(
                &Tensor::ones(dims, DType::F32, &Device::Cpu)?,
                GgmlDType::F32,
            )?),
            _ => random_q4_k(dims),
        };
        Contents::new(&json, weight)?.write(file.path())?;
        let checkpoint = Checkpoint::open(&file.path().to_string_lossy())?;
        Ok(Self { llama: checkpoint.load(DType::BF16, device, config.context)?, config })
    }

    /// No step is committed, so each has the same context.
    fn time(&self, table: &Table, sizes: [usize; 3], with_graphs: bool) -> Result<f64> {
        let Self { config, llama } = self;
        let [sequences, past, new] = sizes.map(|size| table.size(size));
        let capacity = Capacity::tokens(sequences * (past + new).next_multiple_of(32));
        let mut cache = KvCache::new(
            &CacheConfig::new(config.cache_layers(), DType::BF16, capacity),
            &table.device,
        )?;
        let rows = normal((past + 1, config.kv_heads, config.head_dim), 1.0, &table.device)?;
        let ids = fill(&mut cache, config.layers(), sequences, &rows.narrow(0, 0, past)?)?;
        let shares = Vec::from_iter(ids.into_iter().map(|id| (id, new)));
        let pass = |ids: &Tensor, step: &mut Step<'_>| llama.forward(ids, step);
        // SAFETY: the pass borrows the weights, keeps nothing, and takes all that changes from its arguments.
        // The benchmark uses its device from one thread.
        let runner = unsafe { GraphRunner::new(config.vocab_size, pass) };
        let mut runner = runner.max_graphs(with_graphs.into());
        let mut samplers =
            vec![Sampler::new(SamplingParams::default().temperature(0.0), 0)?; sequences];

        let mut steps = 0;
        let mut step = || {
            steps += 1;
            let tokens = Vec::from_iter(
                (steps..steps + sequences * new).map(|at| (at % config.vocab_size) as u32),
            );
            let logits = runner.forward(&tokens, &mut cache.begin_step(&shares)?)?;
            // A row with a NaN is an error.
            Sampler::sample_batch(&mut samplers, &logits)?
                .into_iter()
                .try_for_each(|sample| Ok(sample.map(drop)?))
        };
        // The first step captures the graph, and the warm-up then checks it against the pass.
        step()?;
        let seconds = wall(table, if new == 1 { 50 } else { 7 }, step)?;
        let has_replayed = runner.replayed_passes() > 0;
        ensure!(
            has_replayed || !with_graphs,
            "no step was replayed: {:?}",
            runner.why_eager(sequences)
        );
        Ok(seconds)
    }
}

pub fn rows(table: &mut Table) {
    for (name, widths, is_tied, stored) in MODELS {
        // The first row that is wanted makes the weights.
        let mut model = None;
        let mut row = |table: &mut Table, case: String, sizes, with_graphs| {
            table.row(&case, |table| {
                let made =
                    model.take().map_or_else(|| Model::new(table, widths, is_tied, stored), Ok)?;
                model.insert(made).time(table, sizes, with_graphs)
            });
        };
        for (sequences, context) in [(1, 1024), (1, 8192), (64, 1024)] {
            let (case, sizes) =
                (format!("{name} decode {sequences}x{context}"), [sequences, context - 1, 1]);
            if table.device.is_cuda() {
                row(table, case.clone(), sizes, true);
            }
            row(table, case + ", eager", sizes, false);
        }
        row(table, format!("{name} prefill 2048"), [1, 0, 2048], false);
    }
}
