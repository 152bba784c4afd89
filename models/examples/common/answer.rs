//! An answer as its reader gets it: tokens, text, and why it ended.

use anyhow::Result;
use candle_decode::sampler::Sample;
use candle_decode::scheduler::{FinishReason, Output};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::stops::StoppedText;
use super::stream::TextStream;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// At an end token or a stop string.
    Stop,
    Length,
}

pub struct Answer<'a> {
    stream: TextStream<'a>,
    /// These include the tokens of a stop string, but no end token.
    samples: Vec<Sample>,
    text: StoppedText,
}

impl<'a> Answer<'a> {
    /// `anchor` is the [`anchor`](super::stream::anchor) of the prompt.
    pub fn new(tokenizer: &'a Tokenizer, anchor: Option<u32>, stops: Vec<String>) -> Self {
        let stream = TextStream::new(tokenizer, anchor);
        Self { stream, samples: Vec::new(), text: StoppedText::new(stops) }
    }

    /// Takes the output's tokens as far as any stop string, and tells whether the answer has ended. The scheduler
    /// knows no text, so after a stop string the caller has to cancel the answer.
    pub fn extend(&mut self, output: Output) -> Result<Option<Ending>> {
        for sample in output.samples {
            if let Some(piece) = self.stream.push(sample.token())? {
                self.text.push(&piece);
            }
            // A newline can be a byte token, which the stream would hold until a later token.
            if let Some(piece) = self.stream.peek()?.filter(|piece| self.text.stops_at(piece)) {
                self.text.push(&piece);
            }
            self.samples.push(sample);
            if self.text.has_stopped() {
                return Ok(Some(Ending::Stop));
            }
        }
        let Some(reason) = output.finish else { return Ok(None) };
        // The stream holds the last tokens back if they are bytes, or end inside a character.
        self.text.push(&self.stream.rest()?);
        self.text.close();
        match reason {
            _ if self.text.has_stopped() => Ok(Some(Ending::Stop)),
            FinishReason::Failed(error) => Err(error.into()),
            FinishReason::Length => Ok(Some(Ending::Length)),
            _ => Ok(Some(Ending::Stop)),
        }
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.samples.iter().map(Sample::token).collect()
    }

    /// The text so far, without any part of a stop string.
    pub fn text(&self) -> &str {
        self.text.safe()
    }

    /// An entry for each token, if the request asks for log-probabilities.
    pub fn logprobs(&self) -> Vec<Value> {
        let entry = |sample: &Sample| {
            let top = sample.top_logprobs().iter();
            let top = top.map(|(token, logprob)| json!({"token": token, "logprob": logprob}));
            let top = Value::from_iter(top);
            Some(
                json!({"token": sample.token(), "logprob": sample.logprob()?, "top_logprobs": top}),
            )
        };
        self.samples.iter().filter_map(entry).collect()
    }
}
