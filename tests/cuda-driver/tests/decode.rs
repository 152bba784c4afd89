//! Lists the kernels in the given PTX files that the stand-in cannot run, and why.

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for path in std::env::args().skip(1) {
        for fault in cuda_stand_in::Module::new(std::fs::read_to_string(&path)?).undecodable() {
            println!("{path}: {fault}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
