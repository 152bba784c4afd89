//! The sampling settings that a file recommends.

use anyhow::{Result, ensure};

use super::Gguf;
use crate::config::generation::GenerationDefaults;

/// How far back llama.cpp's penalties look, unless a file says otherwise.
const DEFAULT_PENALTY_WINDOW: i128 = 64;
/// No vocabulary has more tokens.
const MAX_SUPPRESSED: usize = 1 << 24;

impl Gguf {
    pub fn generation_defaults(&self) -> Result<GenerationDefaults> {
        let key = |name: &str| format!("general.sampling.{name}");
        let number = |name| self.metadata().find::<f32>(&key(name));
        let whole = |name| self.metadata().find::<i128>(&key(name));
        for name in ["mirostat", "xtc_probability"] {
            let value = number(name)?.unwrap_or(0.0);
            ensure!(value == 0.0, "{} {value} is not implemented: only 0 is", key(name));
        }
        let sequence = self.metadata().text(&key("sequence"))?.unwrap_or_default();
        ensure!(sequence.is_empty(), "{} {sequence:?} is not implemented", key("sequence"));

        let repetition_penalty = number("penalty_repeat")?;
        let window =
            whole("penalty_last_n")?.or(repetition_penalty.and(Some(DEFAULT_PENALTY_WINDOW)));
        let suppressed =
            self.metadata().list::<i128>("tokenizer.ggml.suppress_tokens", MAX_SUPPRESSED)?;
        Ok(GenerationDefaults {
            // llama.cpp takes any negative value for greedy, for no top-k, and for the whole text.
            temperature: number("temp")?.map(|temperature| temperature.max(0.0)),
            top_k: whole("top_k")?.map(|k| k.max(0)),
            penalty_window: window.and_then(|tokens| tokens.try_into().ok()),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty,
            suppress_tokens: suppressed
                .map(|ids| ids.into_iter().filter_map(|id| id.try_into().ok()).collect()),
            ..GenerationDefaults::default()
        })
    }
}
