//! The text that an answer's tokens add to their prompt's, piece by piece.

use anyhow::{Error, Result};
use tokenizers::Tokenizer;

pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// An earlier token, which is decoded in front of the held ones. SentencePiece drops the space
    /// at the start of a text, and would otherwise drop it from every piece.
    anchor: Option<u32>,
    /// The tokens whose text a later token can still change.
    held: Vec<u32>,
}

/// The last of `tokens` that has a text of its own, which no later token can change.
pub fn anchor(tokenizer: &Tokenizer, tokens: &[u32]) -> Option<u32> {
    let is_whole =
        |token| tokenizer.decode(&[token], true).is_ok_and(|text| !text.contains('\u{fffd}'));
    tokens.iter().copied().rfind(|&token| ends_byte_run(tokenizer, token) && is_whole(token))
}

/// One invalid byte turns all adjacent byte tokens into replacement characters, so their text is open
/// until another kind of token follows. A special token has no text, and does not count.
fn ends_byte_run(tokenizer: &Tokenizer, token: u32) -> bool {
    let added = tokenizer.get_added_vocabulary();
    tokenizer
        .id_to_token(token)
        .is_some_and(|name| !name.starts_with("<0x") && !added.is_special_token(&name))
}

impl<'a> TextStream<'a> {
    /// `anchor` is the [`anchor`] of the prompt.
    pub fn new(tokenizer: &'a Tokenizer, anchor: Option<u32>) -> Self {
        Self { tokenizer, anchor, held: Vec::new() }
    }

    /// The text that `token` settles, if any.
    pub fn push(&mut self, token: u32) -> Result<Option<String>> {
        self.held.push(token);
        if !ends_byte_run(self.tokenizer, token) {
            return Ok(None);
        }
        let Some(piece) = self.peek()? else { return Ok(None) };
        self.anchor = anchor(self.tokenizer, &self.held).or(self.anchor);
        self.held.clear();
        Ok(Some(piece))
    }

    /// The text of the held tokens, unless there are none or they may end inside a character.
    pub fn peek(&self) -> Result<Option<String>> {
        if self.held.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.rest()?).filter(|text| !text.ends_with('\u{fffd}')))
    }

    /// The text of the held tokens, if no other token follows.
    pub fn rest(&self) -> Result<String> {
        let decode = |tokens: &[u32]| self.tokenizer.decode(tokens, true).map_err(Error::msg);
        let before = decode(self.anchor.as_slice())?;
        let after = decode(&[self.anchor.as_slice(), &self.held].concat())?;
        match after.strip_prefix(&before) {
            Some(added) => Ok(added.to_owned()),
            // A decoder that tidies up spaces can change the anchor's text.
            None => decode(&self.held),
        }
    }
}
