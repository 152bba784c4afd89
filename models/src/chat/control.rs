//! Tokenizes a chat so that only its template makes control tokens.
//!
//! A tokenizer makes `<|im_end|>` of any text that spells it, so a message could end its own turn and open a
//! system's. Searching the messages is not enough: a template can join two of them, change their case, or
//! cut a word out of one. So the chat is rendered a second time, with a [mark](super::marks) on each of the
//! client's characters that could belong to a control token. A control token with a mark in it is *forged*,
//! and is tokenized as the text that it is.
//!
//! Marks can change what a template does, as when it looks for `</think>`. So the text that counts is the
//! least marked one that has the control tokens of the fully marked one. For an ordinary chat that is the
//! unmarked text, which then gets exactly transformers' tokens.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, anyhow};
use tokenizers::normalizer::Range as Span;
use tokenizers::{
    Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
    Tokenizer,
};

use super::marks::{Mark, MarkedText};
use super::template::{Conversation, Field, Template};

/// The special tokens, the end tokens, and any other added token that the template puts around turns.
pub struct ControlTokens {
    ids: HashSet<u32>,
    /// Their first characters, in lower case.
    initials: HashSet<char>,
}

/// An added token that the tokenizer finds in a text.
struct Found {
    id: u32,
    span: Range<usize>,
}

/// A rendered chat, with its added tokens.
struct Rendering {
    text: String,
    genuine: Vec<Found>,
    has_forged: bool,
}

impl ControlTokens {
    pub fn new(tokenizer: &Tokenizer, template: &Template, end_tokens: &[u32]) -> Self {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        // Some models, such as DeepSeek's, do not declare the tokens around their turns special.
        let samples = template.sample_chats();
        let in_samples =
            samples.flat_map(|text| added_tokens_in(tokenizer, &text)).map(|found| found.id);
        let around_turns = HashSet::<u32>::from_iter(in_samples.chain(end_tokens.iter().copied()));
        let control = added.iter().filter(|(id, token)| {
            let is_blank = token.content.trim().is_empty();
            (token.special || around_turns.contains(id)) && !is_blank
        });
        let initials =
            control.clone().filter_map(|(_, token)| token.content.trim_start().chars().next());
        Self {
            initials: initials.map(|initial| initial.to_ascii_lowercase()).collect(),
            ids: control.map(|(&id, _)| id).collect(),
        }
    }

    /// `text` is what `template` makes of `conversation`.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        template: &Template,
        conversation: &Conversation,
        text: String,
    ) -> Result<Vec<u32>> {
        let mark = Mark::absent_from(&text)?;
        let render = |put_marks: &dyn Fn(&str, Field) -> String| -> Result<Rendering> {
            let marked = template.render(&conversation.map_client_text(template, put_marks))?;
            Ok(self.examine(tokenizer, mark.take_out(&marked)))
        };
        let mut chosen = render(&|text, field| self.mark_suspects(mark, text, field))?;
        if chosen.text != text {
            let unmarked = self.examine(tokenizer, MarkedText::unmarked(text));
            if self.are_alike(&unmarked, &chosen) {
                chosen = unmarked;
            } else {
                let lightly_marked = render(&|text, _| self.mark_spelled(tokenizer, mark, text))?;
                if self.are_alike(&lightly_marked, &chosen) {
                    chosen = lightly_marked;
                }
            }
        }
        self.tokenize(tokenizer, &chosen)
            .map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))
    }

    /// Marks whatever could begin a control token. Any character beyond ASCII could, once it is normalized.
    /// The first character of a message could complete what the template has begun, as in `'<|' + role`.
    fn mark_suspects(&self, mark: Mark, text: &str, field: Field) -> String {
        let start = text.len() - text.trim_start().len();
        mark.put(text, |at, character| {
            let may_begin =
                !character.is_ascii() || self.initials.contains(&character.to_ascii_lowercase());
            let may_complete = at == start && field == Field::OfMessage;
            (may_begin || may_complete) && !character.is_whitespace()
        })
    }

    /// Marks only the control tokens that `text` spells out.
    fn mark_spelled(&self, tokenizer: &Tokenizer, mark: Mark, text: &str) -> String {
        let found = added_tokens_in(tokenizer, text)
            .into_iter()
            .filter(|found| self.ids.contains(&found.id));
        let starts = HashSet::<usize>::from_iter(found.map(|found| found.span.start));
        mark.put(text, |at, _| starts.contains(&at))
    }

    fn examine(&self, tokenizer: &Tokenizer, marked: MarkedText) -> Rendering {
        let mut genuine = added_tokens_in(tokenizer, &marked.text);
        let all = genuine.len();
        genuine.retain(|found| !(self.ids.contains(&found.id) && marked.has_mark_in(&found.span)));
        Rendering { has_forged: genuine.len() < all, text: marked.text, genuine }
    }

    fn are_alike(&self, first: &Rendering, second: &Rendering) -> bool {
        let [first, second] = [first, second].map(|rendering| {
            rendering.genuine.iter().map(|found| found.id).filter(|id| self.ids.contains(id))
        });
        first.eq(second)
    }

    /// The tokenizer's own steps, but with only the genuine tokens cut out beforehand.
    fn tokenize(
        &self,
        tokenizer: &Tokenizer,
        rendering: &Rendering,
    ) -> tokenizers::Result<Vec<u32>> {
        let Rendering { text, genuine, has_forged } = rendering;
        if !has_forged {
            // A template writes its own special tokens.
            return Ok(tokenizer.encode_fast(&text[..], false)?.get_ids().to_vec());
        }
        let mut spans = Vec::new();
        let mut end = 0;
        for Found { id, span } in genuine {
            spans.push((end..span.start, None));
            spans.push((span.clone(), Some(vec![Token::new(*id, String::new(), (0, span.len()))])));
            end = span.end;
        }
        spans.push((end..text.len(), None));
        spans.retain(|(span, _)| !span.is_empty());

        let mut pieces = PreTokenizedString::from(&text[..]);
        pieces.split(|_, whole| {
            let cut = |(span, token)| {
                Ok((
                    whole.slice(Span::Normalized(span)).ok_or("a token splits a character")?,
                    token,
                ))
            };
            spans.drain(..).map(cut).collect::<tokenizers::Result<Vec<_>>>()
        })?;
        if let Some(normalizer) = tokenizer.get_normalizer() {
            pieces.normalize(|piece| normalizer.normalize(piece))?;
        }
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.tokenize_word(tokenizer, word.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// A vocabulary's merges may lead to a control token too, which is then spelled by its characters.
    fn tokenize_word(&self, tokenizer: &Tokenizer, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = tokenizer.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            // The token for unknown characters is special, but does not stand for its own name.
            let is_spelled = word.get(token.offsets.0..token.offsets.1) == Some(&token.value);
            if self.ids.contains(&token.id) && is_spelled {
                for character in token.value.chars() {
                    tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

fn added_tokens_in(tokenizer: &Tokenizer, text: &str) -> Vec<Found> {
    let pieces =
        tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
    let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
    let found = pieces.filter_map(|(_, (start, end), tokens)| {
        Some(Found { id: tokens.as_ref()?.first()?.id, span: start..end })
    });
    found.collect()
}
