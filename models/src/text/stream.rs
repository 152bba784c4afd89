//! The text that an answer's tokens add to their prompt's, piece by piece.
//!
//! Each token stands for fixed bytes, and only an unfinished character is held back. So the work for a token
//! does not grow with the answer. Special tokens keep their text, since a stop string may be one.

use anyhow::{Error, Result};
use tokenizers::{Decoder, Tokenizer};

/// A token whose text every decoder leaves alone.
const ANCHOR: &str = "a";

/// How a tokenizer's vocabulary spells bytes.
#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    /// Each character of a token stands for a byte, as in GPT-2.
    is_byte_level: bool,
    /// A token such as `<0x0A>` stands for that byte, as in SentencePiece.
    has_byte_tokens: bool,
}

impl Spelling {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let decodes =
            |name, text| decode_after_anchor(tokenizer, name).is_ok_and(|found| found == text);
        Self { is_byte_level: decodes("Ġ", " "), has_byte_tokens: decodes("<0x41>", "A") }
    }

    /// The bytes that `token` adds to a text. A token that the vocabulary lacks adds none.
    pub fn bytes(self, tokenizer: &Tokenizer, token: u32) -> Result<Vec<u8>> {
        let Some(name) = tokenizer.id_to_token(token) else { return Ok(Vec::new()) };
        if self.is_byte_level {
            // An added token is written as plain text.
            let is_added = tokenizer.get_added_vocabulary().get_vocab().contains_key(&name);
            let bytes: Option<Vec<u8>> = name.chars().map(byte_of).collect();
            return Ok(bytes.filter(|_| !is_added).unwrap_or(name.into_bytes()));
        }
        let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if self.has_byte_tokens => Ok(vec![byte]),
            _ => Ok(decode_after_anchor(tokenizer, &name)?.into_bytes()),
        }
    }
}

/// SentencePiece drops the space at the start of a text, so a token is decoded behind another one.
fn decode_after_anchor(tokenizer: &Tokenizer, name: &str) -> Result<String> {
    let Some(decoder) = tokenizer.get_decoder() else { return Ok(format!(" {name}")) };
    let text = decoder.decode(vec![ANCHOR.into(), name.into()]).map_err(Error::msg)?;
    Ok(text.strip_prefix(ANCHOR).unwrap_or(&text).to_owned())
}

/// GPT-2 writes a printable byte as its Latin-1 character, and the other bytes, in order, from U+0100 on.
fn byte_of(symbol: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(symbol) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(symbol as usize - 0x100),
    }
}

/// Turns bytes into text as they come. Invalid ones become U+FFFD.
#[derive(Debug, Default)]
pub struct Utf8Stream {
    /// The first bytes of a character.
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    /// The characters that `bytes` complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..settled]).into_owned();
        self.unfinished.drain(..settled);
        text
    }

    /// What is left when no more bytes will come.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}

#[test]
fn bytes_in_any_pieces_give_the_text_of_the_whole_and_at_most_three_are_held() {
    let bytes =
        [b"a\n\xf0 b".as_slice(), "é🦙".as_bytes(), b"\xff\x80\xe2\x82", &[0x80; 99], b"\xf0\x9f"]
            .concat();
    for size in 1..6 {
        let mut stream = Utf8Stream::default();
        let mut text = String::new();
        for piece in bytes.chunks(size) {
            text += &stream.push(piece);
            assert!(stream.unfinished.len() <= 3);
        }
        assert_eq!(text + &stream.finish(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn the_byte_level_alphabet_covers_every_byte_once() {
    let alphabet = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet();
    let bytes = std::collections::BTreeSet::from_iter(alphabet.into_iter().filter_map(byte_of));
    assert_eq!(bytes.len(), 256);
    assert_eq!(
        ['Ġ', 'Ċ', 'Ń', ' ', '日'].map(byte_of),
        [Some(b' '), Some(b'\n'), Some(0xad), None, None]
    );
}
