//! Times each operator beside stock candle and a bare copy, and prints the table in
//! `docs/performance.md`. Arguments pick the rows whose names hold them, as in
//! `cargo bench --bench operators -- softmax Attention`.

mod attention;
mod causal_softmax;
mod keep_accepted;
mod layers;
mod pytorch;
#[path = "../reading/mod.rs"]
mod reading;
mod rms_norm;
mod sampler;
mod scatter;
mod table;

fn main() -> candle_core::Result<()> {
    // Cargo starts a benchmark in its package's folder, but paths are given from the repository's root.
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    reading::assert_equal_threads();
    let mut table = table::Table::new()?;
    rms_norm::rows(&mut table)?;
    layers::rows(&mut table)?;
    causal_softmax::rows(&mut table)?;
    attention::rows(&mut table)?;
    scatter::rows(&mut table)?;
    keep_accepted::rows(&mut table)?;
    sampler::rows(&mut table)?;
    table.print();
    Ok(())
}
