//! From a line to a request that the model and the cache can serve.

use anyhow::{Context, Result, ensure};
use candle_decode::scheduler::Request;

use crate::PAGE_SIZE;
use crate::common::chat::Prompt;
use crate::common::options::OpenModel;
use crate::common::settings::DEFAULT_MAX_TOKENS;
use crate::common::stream;
use crate::lines::{Line, Origin};

pub struct Job {
    pub origin: Origin,
    pub request: Request,
    pub stops: Vec<String>,
    /// The token of the prompt after which the answers' text is decoded.
    pub anchor: Option<u32>,
    /// The number of answers, if the line gives it.
    pub n: Option<usize>,
    /// This may be 0, and the request then needs no model.
    pub max_tokens: usize,
    prompt_tokens: usize,
}

impl Job {
    /// Each answer has to fit `cache_tokens` when it is alone.
    pub fn new(
        origin: Origin,
        line: Line,
        model: &OpenModel<'_>,
        cache_tokens: usize,
    ) -> Result<Self> {
        let Line { prompt, settings, n } = line;
        let field = match prompt {
            Prompt::Text(_) => "`prompt`",
            Prompt::Messages(_) => "`messages`",
        };
        let (prompt, room_in_context) = model.encode(&prompt).context(field)?;
        let prompt_tokens = prompt.len();
        let anchor = stream::anchor(&model.chat.tokenizer, &prompt);
        let request = settings.request(prompt, &model.chat)?;
        ensure!(
            prompt_tokens <= cache_tokens,
            "{field} has {prompt_tokens} tokens, more than the cache's {cache_tokens}"
        );
        let room_in_cache = cache_tokens - prompt_tokens + 1;
        let max_tokens = settings.max_tokens().unwrap_or(DEFAULT_MAX_TOKENS.min(room_in_cache));
        let max_tokens = max_tokens.min(room_in_context);
        ensure!(
            max_tokens <= room_in_cache,
            "`max_tokens` is {max_tokens}, but after the prompt a cache of {cache_tokens} has room for {room_in_cache}"
        );
        let request = request.max_tokens(max_tokens).answers(n.unwrap_or(1));
        Ok(Self { origin, request, stops: settings.stops()?, anchor, n, max_tokens, prompt_tokens })
    }

    pub fn answers(&self) -> usize {
        self.n.unwrap_or(1)
    }

    /// The room that one answer can come to need, in whole pages. Its last token is never fed back.
    pub fn min_cache_tokens(&self) -> usize {
        (self.prompt_tokens + self.max_tokens - 1).next_multiple_of(PAGE_SIZE)
    }

    /// The room for all answers at once. They share the whole pages before the prompt's last token.
    pub fn max_cache_tokens(&self) -> usize {
        let shared = (self.prompt_tokens - 1) / PAGE_SIZE * PAGE_SIZE;
        (self.min_cache_tokens() - shared).saturating_mul(self.answers()).saturating_add(shared)
    }
}
