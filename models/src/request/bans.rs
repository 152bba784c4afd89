//! The tokens that a model's generation config forbids, at all times or after certain others.

use std::sync::Arc;

use crate::config::generation::GenerationDefaults;

/// As in transformers, a bad word is not banned if it is just an end token.
pub fn always_banned(
    defaults: &GenerationDefaults,
    end_tokens: &[u32],
) -> impl Iterator<Item = u32> {
    let single = defaults.bad_words_ids.iter().flatten().filter_map(|word| match word[..] {
        [token] if !end_tokens.contains(&token) => Some(token),
        _ => None,
    });
    single.chain(defaults.suppress_tokens.iter().flatten().copied())
}

/// The bans that depend on one answer's text, with that text.
#[derive(Clone)]
pub struct Bans {
    rules: Arc<Rules>,
    /// The prompt and the answer so far.
    text: Vec<u32>,
}

struct Rules {
    prompt_tokens: usize,
    at_first: Vec<u32>,
    /// Each has two tokens or more, of which the last is banned after the others.
    bad_words: Vec<Vec<u32>>,
    /// No run of this many tokens may occur twice. With 0, any may.
    no_repeat_ngram_size: usize,
    /// The end tokens are banned while the text is shorter than this.
    min_length: usize,
    end_tokens: Vec<u32>,
}

impl Bans {
    /// Returns `None` for the usual model, which has no such bans.
    pub fn new(defaults: &GenerationDefaults, end_tokens: &[u32], prompt: &[u32]) -> Option<Self> {
        let from_new_tokens =
            defaults.min_new_tokens.map(|tokens| tokens.saturating_add(prompt.len()));
        let rules = Rules {
            prompt_tokens: prompt.len(),
            at_first: defaults.begin_suppress_tokens.clone().unwrap_or_default(),
            bad_words: defaults
                .bad_words_ids
                .iter()
                .flatten()
                .filter(|word| word.len() > 1)
                .cloned()
                .collect(),
            no_repeat_ngram_size: defaults.no_repeat_ngram_size.unwrap_or(0),
            min_length: from_new_tokens.or(defaults.min_length).unwrap_or(0),
            end_tokens: end_tokens.to_vec(),
        };
        let has_any = !rules.at_first.is_empty()
            || !rules.bad_words.is_empty()
            || rules.no_repeat_ngram_size > 0
            || rules.min_length > prompt.len();
        has_any.then(|| Self { rules: rules.into(), text: prompt.to_vec() })
    }

    pub fn push(&mut self, token: u32) {
        self.text.push(token);
    }

    /// The mask of the tokens that may come next, in the sampler's layout.
    pub fn mask(&self, vocabulary: usize) -> Vec<u32> {
        let Self { rules, text } = self;
        let mut banned = Vec::new();
        if text.len() == rules.prompt_tokens {
            banned.extend(&rules.at_first);
        }
        if text.len() < rules.min_length {
            banned.extend(&rules.end_tokens);
        }
        let earlier_ngrams =
            (rules.no_repeat_ngram_size > 0).then(|| text.windows(rules.no_repeat_ngram_size));
        let words =
            rules.bad_words.iter().map(Vec::as_slice).chain(earlier_ngrams.into_iter().flatten());
        let endings =
            words.filter_map(<[u32]>::split_last).filter(|(_, before)| text.ends_with(before));
        banned.extend(endings.map(|(&last, _)| last));

        let mut mask = vec![u32::MAX; vocabulary.div_ceil(32)];
        for token in banned.into_iter().filter(|&token| (token as usize) < vocabulary) {
            mask[token as usize / 32] &= !(1 << (token % 32));
        }
        mask
    }
}
