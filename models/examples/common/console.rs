//! The programs' standard output, and their messages on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Error, Result};

/// Standard output that ends the program quietly once its reader has gone, as behind `head`.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).inspect_err(exit_if_unread)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().inspect_err(exit_if_unread)
    }
}

fn exit_if_unread(error: &io::Error) {
    if error.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(0);
    }
}

/// `eprintln!` would panic once the reader has gone.
fn tell(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(message: impl Display) {
    tell(format_args!("warning: {message}"));
}

/// Prints a summary or an error to standard error.
pub fn finish(summary: Result<impl Display>) -> ExitCode {
    match &summary {
        Ok(summary) => tell(summary),
        Err(error) => tell(format_args!("error: {}", one_line(error))),
    }
    summary.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
}

/// The causes of an error, without the backtraces that candle appends under `RUST_BACKTRACE`.
pub fn one_line(error: &Error) -> String {
    let causes =
        error.chain().map(|cause| cause.to_string().lines().next().unwrap_or("").to_owned());
    causes.collect::<Vec<_>>().join(": ")
}

pub fn per_second(tokens: usize, seconds: f64) -> f64 {
    if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 }
}
