//! Text that ends before the first of some stop strings.

/// Text arrives in pieces, and a stop string may span several. So an ending that could still grow into one is
/// held back.
pub struct StoppedText {
    /// None of these is empty.
    stops: Vec<String>,
    text: String,
    /// No stop string can begin in this many bytes of the text.
    safe: usize,
    has_stopped: bool,
}

impl StoppedText {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, text: String::new(), safe: 0, has_stopped: false }
    }

    pub fn push(&mut self, piece: &str) {
        if self.has_stopped {
            return;
        }
        self.text += piece;
        let held = &self.text[self.safe..];
        if let Some(start) = self.stops.iter().filter_map(|stop| held.find(stop)).min() {
            self.text.truncate(self.safe + start);
            self.has_stopped = true;
            return self.close();
        }
        let begins_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&held[at..]));
        let mut starts = held.char_indices().map(|(at, _)| at);
        self.safe += starts.find(begins_stop).unwrap_or(held.len());
    }

    /// Whether `piece` would complete a stop string.
    pub fn stops_at(&self, piece: &str) -> bool {
        let held = [&self.text[self.safe..], piece].concat();
        self.stops.iter().any(|stop| held.contains(stop))
    }

    /// Releases what was held back, since no more text will come.
    pub fn close(&mut self) {
        self.safe = self.text.len();
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The text that may be shown. It only ever grows.
    pub fn safe(&self) -> &str {
        &self.text[..self.safe]
    }
}
