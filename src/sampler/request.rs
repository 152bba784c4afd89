//! Turns a sampler and its proposal into the operator's request, random numbers included.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{Proposal, Sampler, SamplingParams};
use crate::ops::next_tokens::{Node, Rejection, Request, Trial};
use crate::ops::random_sample::Fraction;

/// The random numbers of one output position: the words of the ChaCha8 stream that the position
/// numbers, keyed by the seed. The first is for a plain draw, the second for a draw from the residual,
/// and the rest for a node's trials in turn. They must not change between versions.
struct Numbers {
    generator: ChaCha8Rng,
    words: Vec<Fraction>,
}

impl Numbers {
    const PLAIN: usize = 0;
    const RESIDUAL: usize = 1;
    const FIRST_TRIAL: usize = 2;

    fn new(seed: u64, position: usize) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let mut generator = ChaCha8Rng::from_seed(key);
        generator.set_stream(position as u64);
        Self { generator, words: Vec::new() }
    }

    fn get(&mut self, word: usize) -> Fraction {
        while self.words.len() <= word {
            self.words.push(Fraction::from_random_bits(self.generator.next_u32()));
        }
        self.words[word]
    }
}

/// The proposal has passed its checks. If its drafts go through rejection sampling, its probabilities
/// start at `first_probability_row` of the call's.
pub(super) fn request<'a>(
    Sampler { params, seed, history, .. }: &'a Sampler,
    proposal: &Proposal<'a>,
    vocabulary: usize,
    first_probability_row: Option<usize>,
) -> Request<'a> {
    let node = |index, numbers: &mut Numbers| Node {
        mask: proposal.mask(index, vocabulary),
        ..Node::new(params.selection(numbers.get(Numbers::PLAIN), vocabulary))
    };
    let position = history.output().len();
    let mut by_depth = vec![Numbers::new(*seed, position)];
    let (mut nodes, mut depths) = (vec![node(0, &mut by_depth[0])], vec![0]);
    for (draft, (parent, &token)) in proposal.fed_parents().iter().zip(proposal.tokens).enumerate()
    {
        let parent = parent.map_or(0, |parent| 1 + parent);
        let (parent, depth) = (&mut nodes[parent], depths[parent] + 1);
        if let Some(first_row) = first_probability_row {
            let numbers = &mut by_depth[depth - 1];
            let rejection = parent.rejection.get_or_insert_with(|| Rejection {
                trials: Vec::new(),
                residual_uniform: numbers.get(Numbers::RESIDUAL),
            });
            let uniform = numbers.get(Numbers::FIRST_TRIAL + rejection.trials.len()).to_f32();
            let row = (first_row + proposal.probability_row(draft)) as u64;
            rejection.trials.push(Trial { row, token, uniform });
        }
        parent.children.push((token, 1 + draft));
        if depth == by_depth.len() {
            by_depth.push(Numbers::new(*seed, position + depth));
        }
        nodes.push(node(1 + draft, &mut by_depth[depth]));
        depths.push(depth);
    }
    Request {
        vocabulary,
        penalties: params.penalties(),
        edits: history.edits(),
        changes: history.walk_drafts(&mut nodes),
        logprobs: params.logprobs,
        nodes,
    }
}

/// The request whose draw is the last token that the sampler's filters keep.
pub(super) fn last_kept(
    Sampler { params, history, .. }: &Sampler,
    vocabulary: usize,
) -> Request<'_> {
    Request {
        vocabulary,
        penalties: params.penalties(),
        edits: history.edits(),
        changes: Vec::new(),
        logprobs: None,
        nodes: vec![Node::new(params.selection(Fraction::ONE, vocabulary))],
    }
}

/// The least work that holds the place of a refused request's rows.
pub(super) fn placeholder(nodes: usize, width: usize) -> Request<'static> {
    let greedy = SamplingParams::default().temperature(0.0);
    Request {
        vocabulary: width,
        penalties: greedy.penalties(),
        edits: &[],
        changes: Vec::new(),
        logprobs: None,
        nodes: (0..nodes).map(|_| Node::new(greedy.selection(Fraction::ONE, width))).collect(),
    }
}
