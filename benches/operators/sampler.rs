use candle_core::{DType, Result, Tensor};
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use rand::seq::SliceRandom;
use rand::{SeedableRng, rngs::StdRng};

use crate::table::{Table, bytes};

const VOCABULARY: usize = 128_256;

/// Probability falls as rank^-1.4, in shuffled order: the best token has a third of it, and 90% takes
/// about 130 tokens. That is a model which is unsure, since a confident one is easier.
fn model_like(table: &Table) -> Result<Tensor> {
    let mut logits: Vec<f32> =
        (1..=VOCABULARY).map(|rank| 15.0 - 1.4 * (rank as f32).ln()).collect();
    logits.shuffle(&mut StdRng::seed_from_u64(0));
    Tensor::new(logits, &table.device)
}

pub fn rows(table: &mut Table) -> Result<()> {
    let (plain, temperature, p) = (SamplingParams::default, 1.0, 0.9);
    let (peaked, flat) = (model_like(table)?, table.normal(VOCABULARY, DType::F32)?);
    let cases = [
        ("greedy", &peaked, plain().temperature(0.0), Sampling::ArgMax, 1),
        (
            "temperature",
            &peaked,
            plain().temperature(0.8),
            Sampling::All { temperature: 0.8 },
            VOCABULARY,
        ),
        (
            "top-k 50, top-p 0.9",
            &peaked,
            plain().top_k(50).top_p(0.9),
            Sampling::TopKThenTopP { k: 50, p, temperature },
            50,
        ),
        ("top-p 0.9", &peaked, plain().top_p(0.9), Sampling::TopP { p, temperature }, 200),
        (
            "top-p 0.9, flat row",
            &flat,
            plain().top_p(0.9),
            Sampling::TopP { p, temperature },
            80_000,
        ),
    ];
    for (name, logits, params, sampling, allowed) in cases {
        for dtype in [DType::F32, DType::BF16] {
            let logits = logits.to_dtype(dtype)?;
            let mut ours = Sampler::new(params.clone(), 0)?;
            let mut stock = LogitsProcessor::from_sampling(0, sampling.clone());
            let values = logits.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            for _ in 0..20 {
                let drawn = values[ours.sample(&logits)? as usize];
                assert!(values.iter().filter(|&&value| value > drawn).count() < allowed);
            }
            let case = format!("`Sampler` {name} {}", dtype.as_str());
            table.row(&case, bytes(&logits), || ours.sample(&logits), || stock.sample(&logits));
        }
    }
    table.on_gpu(64).map_or(Ok(()), |batch| batched(table, &peaked, batch))
}

fn batched(table: &mut Table, row: &Tensor, batch: usize) -> Result<()> {
    let logits = row.unsqueeze(0)?.repeat((batch, 1))?;
    let mut ours = vec![Sampler::new(SamplingParams::default().top_k(50).top_p(0.9), 0)?; batch];
    let mut stock = LogitsProcessor::from_sampling(
        0,
        Sampling::TopKThenTopP { k: 50, p: 0.9, temperature: 1.0 },
    );
    let expected = ours[0].clone().sample(&row.to_device(&candle_core::Device::Cpu)?)?;
    for sample in Sampler::sample_batch(&mut ours, &logits)? {
        assert_eq!(sample?.token(), expected);
    }
    table.row(
        &format!("`Sampler` top-k 50, top-p 0.9, {batch} rows f32"),
        bytes(&logits),
        || Sampler::sample_batch(&mut ours, &logits),
        || (0..batch).try_for_each(|row| stock.sample(&logits.get(row)?).map(drop)),
    );
    Ok(())
}
