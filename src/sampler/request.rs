//! Turns a sampler and its proposal into the operator's request, random numbers included.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::{Proposal, Sampler, SamplingParams};
use crate::ops::next_tokens::{Node, Rejection, Request, Trial};
use crate::ops::random_sample::Fraction;

/// The random numbers of one output position. They are the `u32`s of the ChaCha8 stream whose key
/// is the seed and whose stream number is the position:
///
/// ```text
/// [ plain draw | draw from the residual | a node's first trial | its second trial | ... ]
/// ```
///
/// They must not change between versions, because users' outputs would change with them.
struct RandomNumbers {
    generator: ChaCha8Rng,
    /// The start of the stream, as far as it has been asked for.
    generated: Vec<Fraction>,
}

impl RandomNumbers {
    const PLAIN: usize = 0;
    const RESIDUAL: usize = 1;
    const FIRST_TRIAL: usize = 2;

    fn new(seed: u64, position: usize) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let mut generator = ChaCha8Rng::from_seed(key);
        generator.set_stream(position as u64);
        Self { generator, generated: Vec::new() }
    }

    fn get(&mut self, index: usize) -> Fraction {
        while self.generated.len() <= index {
            self.generated.push(Fraction::from_random_bits(self.generator.next_u32()));
        }
        self.generated[index]
    }
}

/// Builds the operator's request for a proposal that has passed its checks.
///
/// `first_probability_row` is given if the drafts go through rejection sampling. It is the row at
/// which the proposal's probabilities start in the call's joined tensor.
pub(super) fn request<'a>(
    Sampler { params, seed, history, .. }: &'a Sampler,
    proposal: &Proposal<'a>,
    vocabulary: usize,
    first_probability_row: Option<usize>,
) -> Request<'a> {
    let node = |index, numbers: &mut RandomNumbers| Node {
        mask: proposal.mask(index, vocabulary),
        ..Node::new(params.selection(numbers.get(RandomNumbers::PLAIN), vocabulary))
    };
    let position = history.output().len();
    // Nodes of equal depth draw for the same output position, so they use the same random numbers.
    let mut by_depth = vec![RandomNumbers::new(*seed, position)];
    let mut nodes = vec![node(0, &mut by_depth[0])];
    let mut depths = vec![0];
    for (draft, (parent, &token)) in proposal.fed_parents().iter().zip(proposal.tokens).enumerate()
    {
        // Node 0 is the root, so draft `n` is node `1 + n`.
        let parent_node = parent.map_or(0, |parent| 1 + parent);
        let parent = &mut nodes[parent_node];
        let depth = depths[parent_node] + 1;
        if let Some(first_row) = first_probability_row {
            let numbers = &mut by_depth[depth - 1];
            let rejection = parent.rejection.get_or_insert_with(|| Rejection {
                trials: Vec::new(),
                residual_uniform: numbers.get(RandomNumbers::RESIDUAL),
            });
            let uniform = numbers.get(RandomNumbers::FIRST_TRIAL + rejection.trials.len()).to_f32();
            let row = (first_row + proposal.probability_row(draft)) as u64;
            rejection.trials.push(Trial { row, token, uniform });
        }
        parent.children.push((token, 1 + draft));
        if depth == by_depth.len() {
            by_depth.push(RandomNumbers::new(*seed, position + depth));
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

/// Builds a request with a random number of 1, which draws the last token that the sampler's
/// filters keep.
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

/// Builds a request that stands in for a refused one, so that the other requests keep their rows.
/// It is greedy, because that is the least work.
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
