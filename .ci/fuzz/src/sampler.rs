//! `random_sample` and `Sampler`, beside sampling by sorting.

use candle_core::{Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::sampler::{Draw, NO_TOKEN, Proposal, Sample, Sampler, Verdict, random_sample};
use rand::{SeedableRng, rngs::SmallRng};

use crate::choices::Choices;
use crate::support::data::{tensor, values};
use crate::support::ranking::{Ranked, SHAPES, shaped_row};
use crate::support::sampling::{Processors, plain, random_mask, tokens_of, uniform};
use crate::tensors::Tensors;

fn any_logits(c: &mut Choices, rows: usize, width: usize) -> Result<Tensor> {
    if c.one_in(3) {
        return Tensors::default().floats(c, &[rows, width]);
    }
    let row = |c: &mut Choices| {
        let mut row = shaped_row(c.within(0..=SHAPES - 1), width, c.seed());
        if c.one_in(8) {
            row[c.within(0..=width - 1)] = c.pick(&[f32::NEG_INFINITY, f32::NAN, 6e4, -6e4]);
        }
        row
    };
    tensor(&c.list(rows..=rows, row).concat(), (rows, width), c.float(), &Device::Cpu)
}

fn any_temperature(c: &mut Choices) -> f32 {
    c.pick(&[1.0, 0.0, 0.75, 0.1, 2.0, 50.0, 1e-30, 1e30])
}

fn can_be_drawn_from(logits: &[f64]) -> bool {
    !logits.iter().any(|logit| logit.is_nan()) && logits.iter().any(|logit| logit.is_finite())
}

fn best(logits: &[f64]) -> u32 {
    Ranked::new(logits, 1.0).tokens[0]
}

pub fn draws(c: &mut Choices) -> Result<()> {
    let width = c.length(9000);
    let draws = c.list(1..=3, |c| Draw {
        uniform: c.fraction(),
        top_p: c.fraction(),
        top_k: if c.one_in(2) { c.length(width + 1) - 1 } else { usize::MAX },
        temperature: any_temperature(c),
    });
    let logits = any_logits(c, draws.len(), width)?;
    let tokens = random_sample(&logits, &draws)?.to_vec1::<u32>()?;
    for ((row, draw), token) in values(&logits)?.chunks(width).zip(&draws).zip(tokens) {
        let expected = match draw.temperature {
            _ if !can_be_drawn_from(row) => Some(NO_TOKEN),
            0.0 => Some(best(row)),
            temperature => Ranked::new(row, temperature).clipped(draw),
        };
        let undecided = || row[token as usize].is_finite();
        assert!(expected.map_or_else(undecided, |expected| token == expected), "{token}: {draw:?}");
    }
    Ok(())
}

/// A request's settings, and its draft for the next call.
#[derive(Debug)]
struct Request {
    processors: Processors,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    logprobs: Option<usize>,
    seed: u64,
    tree: DraftTree,
    drafts: Vec<u32>,
    masks: Option<Vec<u32>>,
    probabilities: Option<Tensor>,
}

impl Request {
    fn any(c: &mut Choices, width: usize) -> Result<Self> {
        let vocabulary = c.one_in(4).then(|| c.within(1..=width));
        let token = |c: &mut Choices| c.within(0..=vocabulary.unwrap_or(width) - 1) as u32;
        let mut bias = c.list(0..=3, |c| (token(c), c.pick(&[1.5, -2.0, 100.0, -100.0])));
        bias.sort_by_key(|&(token, _)| token);
        bias.dedup_by_key(|&mut (token, _)| token);
        let processors = Processors {
            repetition: c.pick(&[None, Some(1.3), Some(0.5)]),
            frequency: c.pick(&[0.0, 0.5, -2.0]),
            presence: c.pick(&[0.0, 2.0, -0.25]),
            bias,
            banned: c.list(0..=2, token),
            vocabulary,
            prompt: c.list(0..=4, |c| if c.one_in(8) { u32::MAX } else { token(c) }),
        };
        let (tree, mut rng) = (c.tree(5), SmallRng::seed_from_u64(c.seed()));
        let masks = (0..=tree.len()).flat_map(|_| random_mask(width, &mut rng));
        let probabilities = c.one_in(3).then(|| {
            let weights = Tensors::default().floats(c, &[tree.len(), width])?;
            let weights = values(&weights)?.into_iter().map(|value| (-value.abs()).exp() as f32);
            tensor(&weights.collect::<Vec<_>>(), (tree.len(), width), c.float(), &Device::Cpu)
        });
        Ok(Self {
            processors,
            temperature: any_temperature(c),
            top_k: if c.one_in(2) { c.length(width + 1) } else { 0 },
            top_p: if c.one_in(2) { c.fraction() } else { 1.0 },
            min_p: if c.one_in(3) { c.fraction() } else { 0.0 },
            logprobs: c.one_in(3).then(|| c.length(257) - 1),
            seed: c.seed(),
            drafts: c.list(tree.len()..=tree.len(), token),
            masks: c.one_in(3).then(|| masks.collect()),
            probabilities: probabilities.transpose()?,
            tree,
        })
    }

    fn sampler(&self) -> Result<Sampler> {
        let params = plain().temperature(self.temperature).top_k(self.top_k).top_p(self.top_p);
        let params = self.logprobs.into_iter().fold(params, |params, count| params.logprobs(count));
        self.processors.sampler(params.min_p(self.min_p), self.seed)
    }

    fn proposal(&self) -> Proposal<'_> {
        let proposal = Proposal::new(&self.tree, &self.drafts);
        let proposal = self.masks.iter().fold(proposal, |proposal, masks| proposal.masks(masks));
        self.probabilities.iter().fold(proposal, Proposal::probabilities)
    }

    fn processed(&self, rows: &[&[f64]], node: usize, output: &[u32]) -> Vec<f64> {
        let mask = self.masks.as_ref().map(|masks| &masks[masks.len() / rows.len() * node..]);
        let mut logits = self.processors.apply(rows[node], output, mask);
        // Neither a mask nor a ban hides a NaN.
        let nans = logits.iter_mut().zip(rows[node]).filter(|(_, raw)| raw.is_nan());
        nans.for_each(|(logit, raw)| *logit = *raw);
        logits
    }

    /// The token of plain decoding, unless that is left to rounding.
    fn plain_draw(&self, logits: &[f64], position: usize) -> Option<u32> {
        if self.temperature == 0.0 {
            return Some(best(logits));
        }
        let top_k = Some(self.top_k).filter(|top_k| (1..logits.len()).contains(top_k));
        let uniform = uniform(self.seed, position);
        Ranked::new(logits, self.temperature).nucleus(top_k, self.top_p, self.min_p, uniform)
    }

    fn check_logprobs(&self, sample: &Sample, row: &[f64]) {
        let row = &row[..self.processors.vocabulary.unwrap_or(row.len())];
        assert_eq!(sample.logprob().is_some(), self.logprobs.is_some());
        let Some(logprob) = sample.logprob().filter(|_| can_be_drawn_from(row)) else { return };
        let mut ranked = Ranked::new(row, 1.0).tokens;
        let max = row[ranked[0] as usize];
        let log_total = row.iter().map(|logit| (logit - max).exp()).sum::<f64>().ln();
        ranked.truncate(self.logprobs.unwrap_or(0));
        assert!(sample.top_logprobs().iter().map(|&(token, _)| token).eq(ranked));
        for &(token, found) in sample.top_logprobs().iter().chain([&(sample.token(), logprob)]) {
            let expected = row[token as usize] - max - log_total;
            let error = (f64::from(found) - expected).abs();
            assert!(error <= 1.6e-5 + 1e-7 * expected.abs(), "{found} for {expected}");
        }
    }

    /// `output` is the request's before the call.
    fn check(&self, verdict: &Verdict, rows: &[&[f64]], output: &mut Vec<u32>) {
        assert_eq!(verdict.samples().len(), verdict.accepted().len() + 1);
        let mut parent = None;
        for (depth, sample) in verdict.samples().iter().enumerate() {
            let (node, token) = (parent.map_or(0, |draft| draft + 1), sample.token());
            let logits = self.processed(rows, node, output);
            assert!(can_be_drawn_from(&logits) && logits[token as usize].is_finite());
            if self.probabilities.is_none() || self.temperature == 0.0 {
                assert_eq!(
                    token,
                    self.plain_draw(&logits, output.len()).unwrap_or(token),
                    "{self:?}"
                );
            }
            self.check_logprobs(sample, rows[node]);
            output.push(token);
            let follows = |&draft: &usize| {
                (self.tree.parents()[draft], self.drafts[draft]) == (parent, token)
            };
            let guess = (0..self.tree.len()).find(follows);
            parent =
                guess.filter(|draft| can_be_drawn_from(&self.processed(rows, draft + 1, output)));
            assert_eq!(verdict.accepted().get(depth).copied(), parent, "{self:?}");
        }
    }
}

pub fn requests(c: &mut Choices) -> Result<()> {
    let width = if c.one_in(2) { c.length(1500) } else { c.within(1..=6) };
    let requests = c.list(1..=3, |c| Request::any(c, width));
    let requests = requests.into_iter().collect::<Result<Vec<_>>>()?;
    let mut samplers = requests.iter().map(Request::sampler).collect::<Result<Vec<_>>>()?;
    let nodes = requests.iter().map(|request| 1 + request.tree.len()).sum();
    for _ in 0..c.within(1..=3) {
        let (logits, before) = (any_logits(c, nodes, width)?, samplers.clone());
        let batch = samplers.iter_mut().zip(requests.iter().map(Request::proposal));
        let (verdicts, mut root) = (Sampler::verify_batch(batch, &logits)?, 0);
        for (index, (request, mut alone)) in requests.iter().zip(before).enumerate() {
            let own = logits.narrow(0, root, 1 + request.tree.len())?;
            root += 1 + request.tree.len();
            let (raw, mut output) = (values(&own)?, alone.output().to_vec());
            let rows: Vec<_> = raw.chunks(width).collect();
            match &verdicts[index] {
                Ok(verdict) => request.check(verdict, &rows, &mut output),
                Err(error) => {
                    assert!(!can_be_drawn_from(&request.processed(&rows, 0, &output)), "{error}");
                }
            }
            assert_eq!(samplers[index].output(), output);
            let verdict = alone.verify(request.proposal(), &own);
            assert_eq!(
                verdict.as_ref().map(tokens_of).ok(),
                verdicts[index].as_ref().map(tokens_of).ok()
            );
            let rewound = c.within(0..=output.len() + 1);
            assert_eq!(samplers[index].rewind(rewound).is_ok(), rewound <= output.len());
        }
    }
    Ok(())
}
