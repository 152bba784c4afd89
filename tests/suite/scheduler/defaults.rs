//! What a scheduler does for a user who changes no setting.

use std::collections::BTreeSet;

use candle_core::Result;
use candle_decode::scheduler::Request;

use super::{Server, config, prompt};
use crate::support::on_the_cpu;
use crate::support::sampling::plain;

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
