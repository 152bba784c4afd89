//! Drafts in a batch: what is fed, what is kept, and where an answer ends among them.

use candle_core::Result;
use candle_decode::DraftTree;
use candle_decode::sampler::Proposal;
use candle_decode::scheduler::{AnswerId, FinishReason, Output};

use super::{Server, VOCABULARY, config, greedy, prompt, tokens_of};
use crate::support::on_every_device;

/// One step with drafts for one answer. Returns how many were fed, and the answer's output.
fn verify(
    server: &mut Server,
    answer: AnswerId,
    tree: &DraftTree,
    tokens: &[u32],
) -> Result<(usize, Output)> {
    let drafts = [(answer, Proposal::new(tree, tokens))];
    let mut batch = server.scheduler.next_batch_with_drafts(drafts)?.expect("a request");
    assert_eq!(batch.entries().map(|entry| entry.offered_drafts).sum::<usize>(), tokens.len());
    let fed = batch.entries().map(|entry| entry.drafts).sum();
    let logits = server.model.forward(batch.inputs())?;
    let output = batch.finish(&logits)?.into_iter().find(|output| output.answer == answer);
    Ok((fed, output.expect("it draws")))
}

#[test]
fn the_right_path_of_a_tree_stays_and_the_answer_goes_on_from_it() {
    on_every_device(|device| {
        let request = greedy(prompt(6, 0), 12);
        let expected = Server::alone(&request, device)?;
        let wrong = |at: usize| (expected[at] + 1) % VOCABULARY as u32;
        let mut server = Server::new(config(), 64, device)?;
        server.scheduler.submit(&greedy(prompt(3, 1), 12))?;
        let id = server.scheduler.submit(&request)?.answer(0);

        let tree = DraftTree::new([None, None, Some(0), Some(1), Some(1), Some(4)])?;
        let tokens = [wrong(0), expected[0], expected[1], wrong(1), expected[1], wrong(2)];
        let (fed, output) = verify(&mut server, id, &tree, &tokens)?;
        assert_eq!((fed, &tokens_of(&output)[..]), (6, &expected[..3]));
        server.drain()?;
        assert_eq!(server.drawn[&id], expected[3..]);
        let stats = server.scheduler.stats();
        assert_eq!((stats.fed_drafts, stats.accepted_drafts), (6, 2));
        Ok(())
    });
}

#[test]
fn an_end_token_or_a_limit_among_accepted_drafts_ends_the_answer_there() {
    on_every_device(|device| {
        let right = Server::alone(&greedy(prompt(6, 0), 8), device)?;
        let end =
            (1..6).find(|&at| !right[..at].contains(&right[at])).expect("two different tokens");
        let chain = DraftTree::chain(right.len());
        let mut server = Server::new(config(), 64, device)?;

        let id =
            server.scheduler.submit(&greedy(prompt(6, 0), 20).end_tokens([right[end]]))?.answer(0);
        let (_, output) = verify(&mut server, id, &chain, &right)?;
        assert_eq!(tokens_of(&output), right[..end]);
        assert!(
            matches!(output.finish, Some(FinishReason::EndToken(last)) if last.token() == right[end])
        );

        let id = server.scheduler.submit(&greedy(prompt(6, 0), 3))?.answer(0);
        let (fed, output) = verify(&mut server, id, &chain, &right)?;
        assert_eq!((fed, &tokens_of(&output)[..]), (2, &right[..3]));
        assert!(matches!(output.finish, Some(FinishReason::Length)));
        assert!(server.drain()?.is_empty());
        Ok(())
    });
}

#[test]
fn drafts_take_only_what_the_budget_and_the_cache_have_left() {
    on_every_device(|device| {
        let request = greedy(prompt(6, 0), 11);
        let right = Server::alone(&request, device)?;
        // Two prompts take 12 tokens of the budget, and four pages with two free slots each.
        for (budget, cache_tokens, drafts) in [(15, 64, 3), (12, 64, 0), (64, 16, 2)] {
            let mut server = Server::new(config().step_tokens(budget), cache_tokens, device)?;
            let id = server.scheduler.submit(&request)?.answer(0);
            server.scheduler.submit(&greedy(prompt(6, 1), 2))?;
            let (fed, output) = verify(&mut server, id, &DraftTree::chain(8), &right[..8])?;
            assert_eq!((fed, &tokens_of(&output)[..]), (drafts, &right[..=drafts]));
            assert_eq!(server.scheduler.stats().preemptions, 0);
        }
        Ok(())
    });
}
