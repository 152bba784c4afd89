//! Computes the RoPE tables, which hold the cosines and sines of every position, from a model's
//! frequencies, and checks the tables that a user has made.

use candle_core::{Device, Result, Tensor};

use crate::backend::cpu::zeroed;
use crate::error::Check;

/// Returns the cosines and the sines, each as an F32 tensor `[positions, pairs]`.
pub(super) fn from_frequencies(
    check: Check,
    frequencies: &[f32],
    positions: usize,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let pairs = frequencies.len();
    check.value(pairs > 0, "radians_per_position", frequencies, "one frequency or more")?;
    for (pair, frequency) in frequencies.iter().enumerate() {
        let argument = format_args!("radians_per_position[{pair}]");
        check.value(frequency.is_finite(), argument, frequency, "a finite value")?;
    }
    check.value(positions > 0, "positions", positions, "1 or more")?;
    let table = || {
        positions.checked_mul(pairs).and_then(zeroed::<f32>).ok_or_else(|| {
            let expected = format_args!("tables of {pairs} pairs that fit in memory");
            check.refusal("positions", format_args!("is {positions}"), expected)
        })
    };
    let mut cosines = table()?;
    let mut sines = table()?;

    // In f32, an angle at position 100,000 would be off by up to 0.004 radians.
    let angles = (0..positions).flat_map(|position| {
        frequencies.iter().map(move |&frequency| position as f64 * f64::from(frequency))
    });
    for ((cosine, sine), angle) in cosines.iter_mut().zip(&mut sines).zip(angles) {
        *cosine = angle.cos() as f32;
        *sine = angle.sin() as f32;
    }
    let on_device = |table| Tensor::from_vec(table, (positions, pairs), device);
    Ok([on_device(cosines)?, on_device(sines)?])
}

/// Each half-precision dtype, with the first integer that it cannot hold. It rounds that integer down.
const FIRST_LOST_POSITIONS: [(&str, usize); 2] = [("BF16", 257), ("F16", 2049)];

/// Refuses F32 tables whose positions were rounded to half precision before they became angles. The
/// first position that was lost then repeats the row before it, which does not repeat its own predecessor.
pub(super) fn check_positions(check: Check, cos: &Tensor, sin: &Tensor) -> Result<()> {
    for (dtype, lost) in FIRST_LOST_POSITIONS {
        if cos.dim(0)? <= lost {
            break;
        }
        // The rows are copied on their device first, since a read-back takes the whole storage.
        let rows =
            |table: &Tensor| table.narrow(0, lost - 2, 3)?.force_contiguous()?.to_vec2::<f32>();
        let tables = [rows(cos)?, rows(sin)?];
        let repeats = |row: usize| tables.iter().all(|rows| rows[row] == rows[row - 1]);
        if repeats(2) && !repeats(1) {
            let found = format_args!(
                "has one row for positions {} and {lost}, as when positions are held in {dtype}",
                lost - 1
            );
            let expected = "angles computed in F32, or a `Rope` made from frequencies";
            return Err(check.refusal("cos", found, expected));
        }
    }
    Ok(())
}
