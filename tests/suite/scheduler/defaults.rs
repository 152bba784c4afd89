//! What a scheduler does for a user who changes no setting.

use std::collections::BTreeSet;

use candle_core::{Device, Result};
use candle_decode::DraftTree;
use candle_decode::kv_cache::Capacity;
use candle_decode::sampler::Proposal;
use candle_decode::scheduler::{FinishReason, Request, SchedulerConfig};

use super::{Model, PAGE, Server, config, greedy, prompt, tokens_of};
use crate::support::sampling::plain;
use crate::support::{on_every_device, on_the_cpu};

/// A server whose model has RoPE tables of 16 positions, and whose cache holds far more.
fn with_short_tables(config: SchedulerConfig, device: &Device) -> Result<Server> {
    let model = Model::with_positions(16, [None, None], device)?;
    Server::with(model, config, Capacity::tokens(256).page_size(PAGE))
}

#[test]
fn requests_without_a_seed_draw_independently_and_a_seed_repeats() -> Result<()> {
    on_the_cpu(|device| {
        // At this temperature, the chance that two answers are equal is about 16⁻²⁴.
        let unseeded = Request::new(prompt(3, 0)).sampling(plain().temperature(1e3)).max_tokens(24);
        let distinct_answers = |request: &Request| -> Result<usize> {
            let mut answers = BTreeSet::new();
            for _ in 0..2 {
                let mut server = Server::new(config(), 256, device)?;
                for request in [request, request, &request.clone()] {
                    server.scheduler.submit(request)?;
                }
                server.drain()?;
                answers.extend(server.drawn.into_values());
            }
            Ok(answers.len())
        };
        assert_eq!(distinct_answers(&unseeded)?, 6);
        assert_eq!(distinct_answers(&unseeded.clone().answers(2))?, 12);
        assert_eq!(distinct_answers(&unseeded.clone().seed(0))?, 1);
        assert_eq!(distinct_answers(&unseeded.seed(0).answers(2))?, 2);
        Ok(())
    })
}

#[test]
fn an_answer_that_passes_the_rope_tables_ends_and_the_others_go_on() {
    on_every_device(|device| {
        let mut server = with_short_tables(config(), device)?;
        let long = server.scheduler.submit(&greedy(prompt(12, 0), 100))?.answer(0);
        let short = server.scheduler.submit(&greedy(prompt(2, 1), 10))?.answer(0);
        let ends = server.drain()?;
        assert_eq!(Vec::from_iter(ends.iter().map(|end| end.answer)), [long, short]);
        assert!(matches!(ends[0].finish, Some(FinishReason::Length)) && ends[0].ends_request);
        // The token at position 15 draws the last one, as it does under a context of 16.
        assert_eq!(server.drawn[&long], Server::alone(&greedy(prompt(12, 0), 5), device)?);
        assert_eq!(server.drawn[&short], Server::alone(&greedy(prompt(2, 1), 10), device)?);
        Ok(())
    });
}

#[test]
fn a_prompt_that_passes_the_rope_tables_ends_all_of_its_answers() {
    on_every_device(|device| {
        for (length, answers, step_tokens) in [(17, 1, 64), (17, 3, 64), (40, 3, 64), (40, 1, 7)] {
            let mut server = with_short_tables(config().step_tokens(step_tokens), device)?;
            let short = server.scheduler.submit(&greedy(prompt(2, 1), 10))?.answer(0);
            let request = greedy(prompt(length, 0), 9).answers(answers);
            let long = server.scheduler.submit(&request)?;
            let mut ends = server.drain()?;
            ends.retain(|end| end.answer != short);
            assert_eq!(ends.len(), answers);
            for (index, end) in ends.iter().enumerate() {
                assert_eq!(
                    (end.answer, end.ends_request),
                    (long.answer(index), index + 1 == answers)
                );
                assert!(matches!(end.finish, Some(FinishReason::Length)) && end.samples.is_empty());
            }
            assert_eq!(server.drawn[&short], Server::alone(&greedy(prompt(2, 1), 10), device)?);

            // The keys past the tables are meaningless, so no later request may start on them.
            server.scheduler.submit(&request)?;
            assert!(server.drain()?[0].cached_tokens <= 16);
        }
        Ok(())
    });
}

#[test]
fn drafts_past_the_rope_tables_add_no_token() {
    on_every_device(|device| {
        let mut server = with_short_tables(config(), device)?;
        let id = server.scheduler.submit(&greedy(prompt(14, 0), 100))?.answer(0);
        // The masks force every token, so all drafts are accepted wherever they lie.
        let chain = DraftTree::chain(5);
        let drafts = [(id, Proposal::new(&chain, &[3; 5]))];
        let mut batch = server.scheduler.next_batch_with_drafts(drafts)?.expect("a request");
        let logits = server.model.forward(batch.inputs())?;
        let outputs = batch.finish_masked(&logits, [(id, &[1 << 3; 6][..])])?;
        assert_eq!(tokens_of(&outputs[0]), [3; 3]);
        assert!(matches!(outputs[0].finish, Some(FinishReason::Length)));
        assert!(server.drain()?.is_empty());
        Ok(())
    });
}

#[test]
fn windows_let_a_prompt_be_far_longer_than_the_cache() -> Result<()> {
    on_the_cpu(|device| {
        let answer = |prompt: &[u32], cache_tokens| -> Result<Vec<u32>> {
            let model = Model::with_positions(prompt.len() + 8, [Some(64); 2], device)?;
            let mut server = Server::with(model, config(), Capacity::tokens(cache_tokens))?;
            let id = server.scheduler.submit(&greedy(prompt.to_vec(), 8))?;
            server.drain()?;
            Ok(server.drawn[&id.answer(0)].clone())
        };
        for length in [318, 40_000] {
            let prompt = prompt(length, 0);
            let found = answer(&prompt, 256)?;
            // Through two windows of 64, the answer depends only on the prompt's last 127 tokens.
            assert_eq!((found.len(), found), (8, answer(&prompt[length - 127..], 1024)?));
        }
        Ok(())
    })
}
