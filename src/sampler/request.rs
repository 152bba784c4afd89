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
    let node = |index, numbers: &mut Numbers, path_edits| Node {
        mask: proposal.mask(index, vocabulary),
        path_edits,
        ..Node::new(params.selection(numbers.get(Numbers::PLAIN), vocabulary))
    };
    let position = history.output().len();
    let mut by_depth = vec![Numbers::new(*seed, position)];
    let (mut nodes, mut depths) = (vec![node(0, &mut by_depth[0], Vec::new())], vec![0]);
    for (draft, (parent, &token)) in proposal.parents.iter().zip(proposal.tokens).enumerate() {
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
        let path_edits = history.extend_path(&parent.path_edits, token);
        nodes.push(node(1 + draft, &mut by_depth[depth], path_edits));
        depths.push(depth);
    }
    let (penalties, edits) = (params.penalties(), history.edits());
    Request { vocabulary, penalties, edits, logprobs: params.logprobs, nodes }
}

/// The least work that holds the place of a refused request's rows.
pub(super) fn placeholder(nodes: usize, width: usize) -> Request<'static> {
    let greedy = SamplingParams::default().temperature(0.0);
    let nodes = (0..nodes).map(|_| Node::new(greedy.selection(Fraction::ONE, width))).collect();
    Request { vocabulary: width, penalties: greedy.penalties(), edits: &[], logprobs: None, nodes }
}
