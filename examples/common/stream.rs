//! An answer's text, piece by piece.

use anyhow::{Error, Result};
use tokenizers::{Tokenizer, step_decode_stream};

/// The pieces add up to a beginning of what decoding all tokens at once gives.
#[derive(Clone)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Tokens whose text a later token can still change.
    held: Vec<u32>,
    /// The state of [`step_decode_stream`], which holds back a token that ends inside a character.
    ids: Vec<u32>,
    prefix: String,
    prefix_index: usize,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, held: vec![], ids: vec![], prefix: String::new(), prefix_index: 0 }
    }

    /// The text that `token` settles, if any.
    pub fn push(&mut self, token: u32) -> Result<Option<String>> {
        self.held.push(token);
        // One invalid byte turns a whole run of byte tokens into replacement characters. A token without
        // text does not end the run.
        let special = self.tokenizer.get_added_vocabulary();
        let ends_run = |name: String| !name.starts_with("<0x") && !special.is_special_token(&name);
        if !self.tokenizer.id_to_token(token).is_some_and(ends_run) {
            return Ok(None);
        }
        self.settle()
    }

    /// The text of the held tokens, if no other token were to follow.
    pub fn peek(&self) -> Result<Option<String>> {
        if self.held.is_empty() { Ok(None) } else { self.clone().settle() }
    }

    fn settle(&mut self) -> Result<Option<String>> {
        let Self { tokenizer, held, ids, prefix, prefix_index } = self;
        step_decode_stream(tokenizer, std::mem::take(held), true, ids, prefix, prefix_index)
            .map_err(Error::msg)
    }
}
