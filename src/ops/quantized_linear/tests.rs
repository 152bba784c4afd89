//! The public API reaches only the fastest dot product of each instruction set. These tests reach
//! every one that the processor has.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;
use crate::InstructionSet;
use crate::weights::format::{ENCODINGS, Scale};

#[test]
fn every_dot_product_gives_the_bits_of_the_scalar_one() -> Result<()> {
    let mut rng = StdRng::seed_from_u64(3);
    let [rows, outputs, inputs] = [8, 40, 512];
    // The first two rows are constant. With the weight rows of equal bytes below, they give the
    // largest possible integer sums, which would expose an overflow.
    let x = (0..rows * inputs).map(|at| match at / inputs {
        0 => 1.0,
        1 => -1.0,
        _ => rng.random_range(-3.0f32..3.0),
    });
    let x = Tensor::from_vec(x.collect(), (rows, inputs), &Device::Cpu)?;
    for encoding in ENCODINGS {
        let format = encoding.format;
        let row_bytes = inputs / encoding.super_block * encoding.ggml_bytes;
        let mut bytes = vec![0u8; outputs * row_bytes];
        rng.fill(&mut bytes[..]);
        for (row, byte) in bytes.chunks_mut(row_bytes).zip([0xff, 0x7f, 0x80]) {
            row.fill(byte);
        }
        for block in bytes.chunks_mut(encoding.ggml_bytes) {
            // Scales lie in a block's first or last four bytes. Fixing their high bytes keeps them
            // finite.
            for high_byte in [1, 3, block.len() - 3, block.len() - 1] {
                block[high_byte] = 0x3c;
            }
            if encoding.scale == Scale::E8M0 {
                block[0] = block[0] % 16 + 120;
            }
        }
        let weights = pack(FORWARD, &Weight::new(format, &[outputs, inputs], bytes)?, None)?;
        let weights = [Arc::new(weights.expect("a quantized format"))];
        let product = |dot| multiply_with(dot, &x, &weights)?.to_vec2::<f32>();
        let expected = product(DotInstructions::Scalar)?;
        for dot in InstructionSet::available().flat_map(DotInstructions::within) {
            println!("{format:?} with {dot:?}");
            assert_eq!(product(dot)?, expected);
        }
    }
    Ok(())
}
