//! The public API reaches only the fastest dot product of each instruction set. These tests reach
//! every one that the processor has.

use candle_core::quantized::QStorage;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::format::FORMATS;
use super::*;
use crate::InstructionSet;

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
    for format in FORMATS {
        let dtype = format.dtype;
        let row_bytes = inputs / dtype.block_size() * dtype.type_size();
        let mut bytes = vec![0u8; outputs * row_bytes];
        rng.fill(&mut bytes[..]);
        for (row, byte) in bytes.chunks_mut(row_bytes).zip([0xff, 0x7f, 0x80]) {
            row.fill(byte);
        }
        for block in bytes.chunks_mut(dtype.type_size()) {
            // Scales lie in a block's first or last four bytes. Fixing their high bytes keeps them
            // finite.
            for high_byte in [1, 3, block.len() - 3, block.len() - 1] {
                block[high_byte] = 0x3c;
            }
        }
        let storage = QStorage::from_data(bytes.into(), &Device::Cpu, dtype)?;
        let weights = pack(&QTensor::new(storage, (outputs, inputs))?, None)?;
        let weights = [Arc::new(weights.expect("a quantized format"))];
        let product = |dot| multiply_with(dot, &x, &weights)?.to_vec2::<f32>();
        let expected = product(DotInstructions::Scalar)?;
        for dot in InstructionSet::available().flat_map(DotInstructions::within) {
            println!("{dtype:?} with {dot:?}");
            assert_eq!(product(dot)?, expected);
        }
    }
    Ok(())
}
