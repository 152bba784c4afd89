use candle_core::{DType, Result, Tensor};
use candle_decode::sampler::{Sampler, SamplingParams};
use candle_transformers::generation::{LogitsProcessor, Sampling};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};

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
    served(table, &peaked)?;
    table.on_gpu(64).map_or(Ok(()), |batch| batched(table, &peaked, batch))
}

/// A server's batch, in which the four kinds of request above take turns.
fn served(table: &mut Table, row: &Tensor) -> Result<()> {
    const BATCH: usize = 64;
    const SEEN: usize = 2000;
    let (plain, temperature, p) = (SamplingParams::default, 1.0, 0.9);
    let kinds = [
        (plain().temperature(0.0), Sampling::ArgMax),
        (plain().temperature(0.8), Sampling::All { temperature: 0.8 }),
        (plain().top_k(50).top_p(0.9), Sampling::TopKThenTopP { k: 50, p, temperature }),
        (plain().top_p(0.9), Sampling::TopP { p, temperature }),
    ];
    let mut rng = StdRng::seed_from_u64(1);
    let rows = (0..BATCH).map(|index| row.roll(index as i32 * 1999, 0));
    let logits = Tensor::stack(&rows.collect::<Result<Vec<_>>>()?, 0)?;
    let mut stock: Vec<_> = (0..BATCH)
        .map(|index| LogitsProcessor::from_sampling(0, kinds[index % 4].1.clone()))
        .collect();
    let mut stock_loop = || {
        stock
            .iter_mut()
            .enumerate()
            .try_for_each(|(row, stock)| stock.sample(&logits.get(row)?).map(drop))
    };

    let (mut bare, mut full, mut masks) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..BATCH {
        let params = kinds[index % 4].0.clone();
        bare.push(Sampler::new(params.clone(), index as u64)?);
        let params = params.repetition_penalty(1.1).frequency_penalty(0.1).presence_penalty(0.1);
        let seen = rand::seq::index::sample(&mut rng, VOCABULARY, SEEN);
        let seen: Vec<_> = seen.into_iter().map(|token| token as u32).collect();
        full.push(Sampler::new(params.logprobs(5), index as u64)?.with_prompt(&seen));
        // Half of the tokens, at random, so that no word or tile can be skipped.
        masks.push((0..VOCABULARY / 32).map(|_| rng.random()).collect::<Vec<u32>>());
    }
    // Rewinding keeps the number of seen tokens as it is.
    let mut sample_full = || {
        let requests = full.iter_mut().zip(masks.iter().map(|mask| Some(&mask[..])));
        let samples = Sampler::sample_batch_masked(requests, &logits)?;
        full.iter_mut().try_for_each(|sampler| sampler.rewind(1)).map(|()| samples)
    };
    let expected = candle_nn::ops::log_softmax(&logits, 1)?.to_vec2::<f32>()?;
    for ((sample, mask), expected) in sample_full()?.into_iter().zip(&masks).zip(expected) {
        let sample = sample?;
        let token = sample.token() as usize;
        assert!(mask[token / 32] >> (token % 32) & 1 == 1 && sample.top_logprobs().len() == 5);
        assert!(sample.logprob().is_some_and(|logprob| (logprob - expected[token]).abs() < 1e-2));
    }

    let case = "`Sampler` 64 rows f32, mixed settings";
    table.row(case, bytes(&logits), || Sampler::sample_batch(&mut bare, &logits), &mut stock_loop);
    // Stock candle has no masks or log-probabilities, so it does no more than above.
    let case = format!("{case}, penalties, mask, 5 log-probabilities");
    table.row(&case, bytes(&logits), sample_full, stock_loop);
    Ok(())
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
