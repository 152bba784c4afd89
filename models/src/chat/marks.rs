//! Taint tracking through a template: a mark behind a character says that the client wrote it.
//!
//! A mark is one of Unicode's noncharacters, which are set aside for a program's inner use. It travels with
//! its character through the template, and is taken out before the text is tokenized.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result};

pub const MARKS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

#[derive(Clone, Copy)]
pub struct Mark(char);

impl Mark {
    /// A mark that `text` does not hold.
    pub fn absent_from(text: &str) -> Result<Self> {
        let mut marks = MARKS;
        let absent = marks.find(|&mark| !text.contains(mark));
        absent
            .map(Self)
            .context("the chat holds all noncharacters from U+FDD0 to U+FDEF, expected text")
    }

    /// Marks the characters for which `is_chosen` holds. It gets each with its offset.
    pub fn put(self, text: &str, is_chosen: impl Fn(usize, char) -> bool) -> String {
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            if is_chosen(at, character) {
                marked.push(self.0);
            }
        }
        marked
    }

    pub fn take_out(self, marked: &str) -> MarkedText {
        let mut text = String::with_capacity(marked.len());
        let mut ends = Vec::new();
        for piece in marked.split(self.0) {
            text += piece;
            ends.push(text.len());
        }
        ends.pop();
        MarkedText { text, ends }
    }
}

pub struct MarkedText {
    pub text: String,
    /// Where each marked character ends, in ascending order.
    ends: Vec<usize>,
}

impl MarkedText {
    pub fn unmarked(text: String) -> Self {
        Self { text, ends: Vec::new() }
    }

    pub fn has_mark_in(&self, span: &Range<usize>) -> bool {
        let first_after_start = self.ends.partition_point(|&end| end <= span.start);
        self.ends.get(first_after_start).is_some_and(|&end| end <= span.end)
    }
}
