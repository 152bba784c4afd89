//! A device that fails in the middle of a call.

use std::collections::BTreeSet;

use candle_core::Result;

use super::server::{CALLS, Model, Server, State};
use crate::support::failures::fail_after;
use crate::support::on_every_gpu;

/// Makes the server's calls, while the device fails one request after `successes` others. The call
/// that fails is made again. Returns its name, and the final state.
fn run_with_a_failure(model: &Model, successes: u64) -> Result<(Option<&'static str>, State)> {
    let mut server = Server::new(model, 1)?;
    let mut countdown = Some(successes);
    let mut failed = None;
    for (name, call) in CALLS {
        let before = server.state()?;
        fail_after(countdown);
        let outcome = call(&mut server);
        countdown = fail_after(None);
        if countdown.is_some() || failed.is_some() {
            outcome?;
            continue;
        }
        failed = Some(name);
        assert!(outcome.is_err(), "{name} hid the failure of request {successes}");
        assert!(
            server.state()? == before,
            "{name} failed at request {successes}, and left a change"
        );
        call(&mut server)?;
    }
    Ok((failed, server.state()?))
}

#[test]
#[cfg_attr(not(metal_stand_in), ignore = "needs the stand-in driver")]
fn any_request_may_fail_and_the_call_changes_nothing_and_can_be_made_again() {
    on_every_gpu(|device| {
        let model = Model::new(device)?;
        let expected = Server::new(&model, 1)?.run()?;
        let mut failed_calls = BTreeSet::new();
        for successes in 0.. {
            let (failed, state) = run_with_a_failure(&model, successes)?;
            assert!(state == expected, "another result after {failed:?} failed at {successes}");
            let Some(failed) = failed else { break };
            failed_calls.insert(failed);
        }
        assert_eq!(Vec::from_iter(failed_calls), ["sampling", "the compaction", "the step"]);
        Ok(())
    });
}
