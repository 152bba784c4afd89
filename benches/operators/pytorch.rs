//! PyTorch as a contender: `pytorch.py`, which times a case whenever it is named.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use candle_core::Result;
use candle_core::utils::barrier_pool;

pub struct PyTorch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl PyTorch {
    /// `BENCH_PYTHON` names an interpreter that has PyTorch.
    pub fn start() -> Result<Option<Self>> {
        let Some(python) = std::env::var_os("BENCH_PYTHON") else { return Ok(None) };
        let threads = (barrier_pool().n_workers() + 1).to_string();
        let mut command = Command::new(python);
        command
            .args(["-c", include_str!("pytorch.py"), &threads])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn()?;
        Ok(process.stdout.take().map(|answers| Self { process, answers: BufReader::new(answers) }))
    }

    /// Seconds per call. There are none if PyTorch has no form of this case.
    pub fn time(&mut self, case: &str) -> Vec<f64> {
        writeln!(self.process.stdin.as_ref().unwrap(), "{case}").unwrap();
        let mut answer = String::new();
        assert!(self.answers.read_line(&mut answer).unwrap() > 0, "PyTorch has stopped");
        answer.split_whitespace().map(|seconds| seconds.parse().unwrap()).collect()
    }
}
