//! Verification keeps the target's distribution. This runs on the CPU alone: `verification.rs` shows
//! that every other target gives the CPU's tokens.

use candle_core::{Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::sampler::{Proposal, Sampler};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{SeedableRng, rngs::SmallRng};

use crate::support::sampling::{Processors, all, chi_square, plain};

const TRIALS: usize = 3000;
const TOKENS: usize = 4;
const TOP_K: usize = 3;
const TEMPERATURE: f32 = 1.25;
/// Two tokens of three each leave 8 degrees of freedom, and chance exceeds this once in 1,000 runs.
const LIMIT: f64 = 26.12;

/// The target's logits after each token, and at the root.
const TARGET: [[f32; TOKENS]; TOKENS + 1] = [
    [1.5, 0.1, 0.6, -0.2],
    [0.3, 1.9, -0.5, 0.9],
    [-0.4, 0.7, 0.8, 0.2],
    [0.5, -0.3, 1.1, 1.6],
    [0.2, 1.4, -0.6, 0.7],
];
/// The draft model's probabilities, likewise.
const DRAFT: [[f32; TOKENS]; TOKENS + 1] = [
    [0.6, 0.1, 0.1, 0.2],
    [0.1, 0.6, 0.2, 0.1],
    [0.25, 0.25, 0.25, 0.25],
    [0.1, 0.1, 0.1, 0.7],
    [0.6, 0.1, 0.2, 0.1],
];

fn processors() -> Processors {
    Processors {
        repetition: Some(1.3),
        frequency: 0.4,
        presence: 0.3,
        bias: vec![(0, 0.2)],
        prompt: vec![1],
        ..Processors::default()
    }
}

fn target_distribution(output: &[u32]) -> Vec<f64> {
    let row = TARGET[output.last().map_or(TOKENS, |&token| token as usize)].map(f64::from);
    let logits = processors().apply(&row, output, None);
    let kept = |logit: f64| logits.iter().filter(|&&other| other > logit).count() < TOP_K;
    let odds =
        |&logit: &f64| if kept(logit) { (logit / f64::from(TEMPERATURE)).exp() } else { 0.0 };
    logits.iter().map(|logit| odds(logit) / logits.iter().map(odds).sum::<f64>()).collect()
}

/// Pearson's statistic of the first two tokens. An `eagerness` above 1 makes the verifier that many
/// times readier to accept, by misstating the drafts' odds to it.
fn statistic(tree: &DraftTree, with_probabilities: bool, eagerness: f32) -> Result<f64> {
    let mut rng = SmallRng::seed_from_u64(5);
    let drafters = DRAFT.map(|row| WeightedIndex::new(row).unwrap());
    let (mut tokens, mut logits, mut probabilities) = (Vec::<u32>::new(), Vec::new(), Vec::new());
    for _ in 0..TRIALS {
        let (first, root) = (tokens.len(), logits.len());
        logits.push(TARGET[TOKENS]);
        for parent in tree.parents() {
            let after = parent.map_or(TOKENS, |parent| tokens[first + parent] as usize);
            let (token, mut stated) = (drafters[after].sample(&mut rng), DRAFT[after]);
            if with_probabilities {
                stated[token] /= eagerness;
            } else {
                logits[root + parent.map_or(0, |parent| 1 + parent)][token] += eagerness.ln();
            }
            tokens.push(token as u32);
            logits.push(TARGET[token]);
            probabilities.push(stated);
        }
    }
    let matrix = |rows: &[[f32; TOKENS]]| {
        Tensor::from_slice(rows.as_flattened(), (rows.len(), TOKENS), &Device::Cpu)
    };
    let (probabilities, rows) = (matrix(&probabilities)?, Vec::from_iter(0..tokens.len()));
    let proposals = tokens.chunks(tree.len()).zip(rows.chunks(tree.len())).map(|(tokens, rows)| {
        let proposal = Proposal::new(tree, tokens);
        if with_probabilities { proposal.probabilities_in(&probabilities, rows) } else { proposal }
    });
    let sampler = processors().sampler(plain().temperature(TEMPERATURE).top_k(TOP_K), 0)?;
    let mut samplers: Vec<_> = (0..TRIALS as u64).map(|seed| sampler.fork(seed)).collect();
    all(Sampler::verify_batch(samplers.iter_mut().zip(proposals), &matrix(&logits)?))?;

    let short: Vec<_> = samplers.iter_mut().filter(|sampler| sampler.output().len() < 2).collect();
    assert!((TRIALS / 20..TRIALS * 19 / 20).contains(&short.len()), "{}", short.len());
    let rows: Vec<_> = short.iter().map(|sampler| TARGET[sampler.output()[0] as usize]).collect();
    all(Sampler::sample_batch(short, &matrix(&rows)?))?;

    let mut counts = [0.0; TOKENS * TOKENS];
    for output in samplers.iter().map(Sampler::output) {
        counts[output[0] as usize * TOKENS + output[1] as usize] += 1.0;
    }
    let pairs = (0..).zip(target_distribution(&[])).flat_map(|(token, first)| {
        target_distribution(&[token]).into_iter().map(move |second| first * second)
    });
    let pairs: Vec<_> = pairs.collect();
    if eagerness > 1.0 {
        // It has to be caught by its frequencies, and not by a pair that cannot occur.
        counts.iter_mut().zip(&pairs).for_each(|(count, chance)| *count *= chance.ceil());
    }
    Ok(chi_square(&counts, &pairs))
}

#[test]
#[cfg_attr(gpu, ignore = "a GPU draws the CPU's very tokens, and an emulated one is slow")]
fn chains_and_trees_keep_the_targets_distribution_and_an_eager_verifier_does_not() -> Result<()> {
    let branching = DraftTree::new([None, None, Some(0), Some(0), Some(0), Some(1)])?;
    for tree in [DraftTree::chain(2), branching] {
        for with_probabilities in [false, true] {
            let [fair, eager] =
                [1.0, 1.8].map(|eagerness| statistic(&tree, with_probabilities, eagerness));
            let (fair, eager) = (fair?, eager?);
            println!("{tree:?}, probabilities {with_probabilities}: {fair}, and {eager} if eager");
            assert!(fair < LIMIT && eager > LIMIT);
        }
    }
    Ok(())
}
