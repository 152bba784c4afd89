//! Runs the benchmarks of an existing build of llama.cpp.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use candle_core::utils::barrier_pool;
use serde_json::Value;

use crate::Case;

pub struct LlamaCpp {
    /// Holds `llama-bench`, `llama-batched-bench` and `llama-perplexity`.
    pub programs: PathBuf,
}

impl LlamaCpp {
    /// [`Self::rate`] with the faster kind of attention. The first call tries both, and remembers which.
    pub fn best_rate(
        &self,
        model: &Path,
        flash_attention: &mut Option<bool>,
        case: Case,
    ) -> Result<f64> {
        if let Some(flash_attention) = *flash_attention {
            return self.rate(model, flash_attention, case);
        }
        let without = self.rate(model, false, case)?;
        let with = self.rate(model, true, case)?;
        *flash_attention = Some(with > without);
        Ok(with.max(without))
    }

    /// Tokens per second on the weights in `model`.
    pub fn rate(&self, model: &Path, flash_attention: bool, case: Case) -> Result<f64> {
        let Case { sequences, context, tokens, prefill, .. } = case;
        let (program, flags, field) = match (sequences, prefill) {
            (1, true) => ("llama-bench", format!("-p {tokens} -n 0 -r 1 -o jsonl"), "avg_ts"),
            (1, false) => {
                ("llama-bench", format!("-p 0 -n {tokens} -d {context} -r 2 -o jsonl"), "avg_ts")
            }
            _ => {
                let size =
                    format!("-c {} -npp {context} -ntg {tokens} -npl {sequences}", 256 * sequences);
                ("llama-batched-bench", format!("{size} --output-format jsonl"), "speed_tg")
            }
        };
        let switch = if flash_attention { "on" } else { "off" };
        let mut command = self.command(program, model, &format!("{flags} -fa {switch}"));
        let printed = String::from_utf8(succeed(&mut command)?.stdout)?;
        let mut results =
            printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        results
            .find_map(|result| result[field].as_f64())
            .with_context(|| format!("{command:?} printed {printed}"))
    }

    /// The perplexity of the text in the file `text`, over its first `pieces` of `piece` tokens.
    pub fn perplexity(
        &self,
        model: &Path,
        text: &Path,
        piece: usize,
        pieces: usize,
    ) -> Result<f64> {
        let mut command = self.command(
            "llama-perplexity",
            model,
            &format!("-c {piece} -b {piece} --chunks {pieces}"),
        );
        let log = String::from_utf8(succeed(command.arg("-f").arg(text))?.stderr)?;
        let figure =
            log.split_once("Final estimate: PPL = ").and_then(|(_, rest)| rest.split(' ').next());
        Ok(figure.with_context(|| format!("{command:?} printed {log}"))?.parse()?)
    }

    /// The program gets as many threads as we have.
    fn command(&self, program: &str, model: &Path, flags: &str) -> Command {
        let threads = barrier_pool().n_workers() + 1;
        let mut command = Command::new(self.programs.join(program));
        command.arg("-m").arg(model).args(format!("{flags} -t {threads}").split(' '));
        command
    }
}

fn succeed(command: &mut Command) -> Result<Output> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output)
}
