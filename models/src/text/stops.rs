//! Text that ends before the first of some stop strings.

use std::sync::Arc;

/// Text arrives in pieces, and a stop string may span several. So an ending that could still grow into one is
/// held back.
#[derive(Debug)]
pub struct StoppedText {
    /// None of these is empty.
    stops: Arc<[String]>,
    held: String,
    has_stopped: bool,
}

impl StoppedText {
    pub fn new(stops: Arc<[String]>) -> Self {
        Self { stops, held: String::new(), has_stopped: false }
    }

    /// Takes the next piece, and returns the text that may now be shown.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.held += piece;
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(start);
            self.has_stopped = true;
            return self.finish();
        }
        let begins_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let safe = starts.find(begins_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    /// Releases what was held back, since no more text will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }
}

#[test]
fn text_is_held_back_while_it_could_begin_a_stop_string() {
    // Each case has its pieces, what is shown after each, and what is shown at the end.
    let cases: [(&[&str], &[&str], &str); 6] = [
        (&["go E", "N", "D!"], &["go ", "go ", "go "], "go "),
        (&["ok?END", "more"], &["ok?", "ok?"], "ok?"),
        (&["go E", "N"], &["go ", "go "], "go EN"),
        (&["EN", "EN", "D"], &["", "EN", "EN"], "EN"),
        (&["a日", "曜"], &["a", "a日曜"], "a日曜"),
        (&["x日本END"], &["x"], "x"),
    ];
    for (pieces, expected, whole) in cases {
        let mut text = StoppedText::new(["END".into(), "日本".into()].into());
        let mut shown = String::new();
        for (piece, expected) in pieces.iter().zip(expected) {
            shown += &text.push(piece);
            assert_eq!(shown, *expected);
        }
        shown += &text.finish();
        assert_eq!((&shown[..], text.has_stopped()), (whole, whole != pieces.concat()));
    }
}
