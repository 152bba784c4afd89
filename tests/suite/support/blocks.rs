//! Random weights in any format, and a small GGUF file. The fuzzer uses these too.

use std::path::PathBuf;

use candle_core::{Device, Result};
use candle_decode::weights::{Format, Gguf, GgufError, Weight};
use rand::{Rng, SeedableRng, rngs::StdRng};

/// A weight that repeats some random blocks, each of whose largest weight is from 0.01 to 10.
pub fn random_weight(format: Format, dims: [usize; 2], seed: u64) -> Result<Weight<'static>> {
    const DISTINCT: usize = 13;
    let mut rng = StdRng::seed_from_u64(seed);
    let mut blocks = Vec::new();
    while blocks.len() < DISTINCT {
        let block = Vec::from_iter((0..format.block_bytes()).map(|_| rng.random::<u8>()));
        let values =
            Weight::new(format, &[format.block_size()], &block)?.dequantize(&Device::Cpu)?;
        let values = values.to_vec1::<f32>()?;
        if values.iter().all(|value| value.abs() <= 10.0)
            && values.iter().any(|value| value.abs() >= 0.01)
        {
            blocks.push(block);
        }
    }
    let picks = (0..dims[0] * dims[1] / format.block_size())
        .map(|_| &blocks[rng.random_range(0..DISTINCT)]);
    Weight::new(format, &dims, Vec::from_iter(picks.flatten().copied()))
}

/// A file with a number, a list of text, a matrix in IQ4_NL and a vector in a format that we lack.
pub fn small_file(rows: usize) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let (short, long) =
        (|number: u32| number.to_le_bytes().to_vec(), |number: u64| number.to_le_bytes().to_vec());
    let mut file = [
        [b"GGUF".to_vec(), short(3), long(2), long(2)].concat(),
        [text("layers"), short(5), short(7)].concat(),
        [text("names"), short(9), short(8), long(2), text("a"), text("bé")].concat(),
        [text("matrix"), short(2), long(64), long(rows as u64), short(20), long(64)].concat(),
        [text("other"), short(1), long(256), short(19), long(0)].concat(),
    ]
    .concat();
    file.resize(file.len().next_multiple_of(32) + 64, 0);
    // Each block has the scale 1, and the levels 1 and 13.
    file.extend([&[0, 0x3c][..], &[0x98; 16]].concat().repeat(2 * rows));
    file
}

pub struct TemporaryFile(pub PathBuf);

impl TemporaryFile {
    pub fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("candle-decode-{}-{name}.gguf", std::process::id())))
    }

    pub fn open(&self, contents: &[u8]) -> std::result::Result<Gguf, GgufError> {
        std::fs::write(&self.0, contents)?;
        Gguf::open(&self.0)
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}
