//! Writes a row's report on the CPU: the normaliser and the best tokens of the unprocessed logits,
//! as `report.rs` defines them.

use std::f32::consts::LOG2_E;

use crate::ops::next_tokens::report::REPORT_HEADER;
use crate::ops::random_sample::cpu::passes::TILE_LOGITS;
use crate::ops::random_sample::cpu::weights::weight_of_level;
use crate::ops::random_sample::cpu::window::rank_key;
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::ops::random_sample::{Fraction, NO_TOKEN};
use crate::simd::math::{BIASED_ROUNDER, EXP2_COEFFICIENTS};
use crate::simd::row::{Row, fold_spans};
use crate::simd::{Float, Simd};

/// The maximum and mass of each tile of an unprocessed row, and buffers for finding its best
/// tokens.
#[derive(Default)]
pub(super) struct RawTiles {
    pub(super) maxima: Vec<f32>,
    /// Each tile's [`tile_mass`], if the request wants log-probabilities.
    pub(super) masses: Vec<u32>,
    /// The [`rank_key`]s of the tiles with the highest maxima. A tile's index stands for the token.
    best_tiles: Vec<u64>,
    /// The [`rank_key`]s of the alternatives, best first.
    best_tokens: Vec<u64>,
}

/// Returns `1 + e^gap` for a gap of 0 or less. The floats from 1 to 2 are 2⁻²³ apart, so the
/// result's bits, less those of 1, are `e^gap` as an integer in that unit.
///
/// This is `exp2_in_range` with the multiplications before and after it fused in, because this
/// function limits the speed of a row with log-probabilities.
#[inline(always)]
fn one_plus_exp<S: Simd>(simd: S, gap: S::Vector) -> S::Vector {
    let log2_e = simd.splat(LOG2_E);
    let rounder = simd.splat(BIASED_ROUNDER);
    let one = simd.splat(1.0);
    let gap = simd.max(simd.splat(LOWEST_LEVEL), gap);
    let rounded = simd.mul_add(gap, log2_e, rounder);
    let r = simd.mul_add(gap, log2_e, simd.sub(rounder, rounded));
    let [c5, c4, c3, c2, c1] = EXP2_COEFFICIENTS;
    let p = simd.mul_add(simd.splat(c5), r, simd.splat(c4));
    let p = simd.mul_add(p, r, simd.splat(c3));
    let p = simd.mul_add(p, r, simd.splat(c2));
    let p = simd.mul_add(p, r, simd.splat(c1));
    simd.mul_add(simd.mul_add(p, r, one), simd.bits_to_exponent(rounded), one)
}

/// Sums the tile's odds relative to its maximum `max`, in units of 2⁻²³. Returns 0 if `max` is
/// infinite.
#[inline(always)]
pub(super) fn tile_mass<S: Simd, T: Float>(simd: S, tile: Row<'_, T>, max: f32) -> u32 {
    if !max.is_finite() {
        return 0;
    }
    let sums = fold_spans::<S, _>(
        tile.len(),
        simd.splat(0.0),
        #[inline(always)]
        |sums, span| {
            let gap = simd.sub(tile.load_or(simd, span, T::NEG_INFINITY), simd.splat(max));
            simd.add_bits(sums, one_plus_exp(simd, gap))
        },
        #[inline(always)]
        |a, b| simd.add_bits(a, b),
    );
    // Every lane of every vector has added the bits of 1, even the lanes past the tile's end.
    let ones = 1f32.to_bits().wrapping_mul(tile.len().next_multiple_of(S::LANES) as u32);
    simd.reduce_sum_bits(sums).wrapping_sub(ones)
}

/// Keeps only the `count` lowest keys, which rank best, and sorts them.
fn keep_best(keys: &mut Vec<u64>, count: usize) {
    if count < keys.len() {
        keys.select_nth_unstable(count);
        keys.truncate(count);
    }
    keys.sort_unstable();
}

impl RawTiles {
    /// Writes the report of a row from which `token` was drawn.
    pub(super) fn report<S: Simd, T: Float>(
        &mut self,
        simd: S,
        row: Row<'_, T>,
        token: u32,
        report: &mut [u32],
    ) {
        let max = self.maxima.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mass = simd.vectorize(
            #[inline(always)]
            || {
                let mut mass = 0;
                for (&tile_max, &tile_mass) in self.maxima.iter().zip(&self.masses) {
                    if tile_mass > 0 {
                        let weight = weight_of_level((tile_max - max) * LOG2_E);
                        // Odds of 1 are 2²³ in a tile's mass and 2⁴⁰ as a weight. A fraction
                        // divides their product by 2³², so the factor of 2 makes it 2³².
                        mass += Fraction::from_units(2 * u64::from(tile_mass)).of(weight);
                    }
                }
                mass
            },
        );
        let (header, alternatives) = report.split_at_mut(REPORT_HEADER);
        let logit_bits = |token: u32| row.get(token as usize).to_bits();
        header.copy_from_slice(&[
            logit_bits(token),
            max.to_bits(),
            mass as u32,
            (mass >> 32) as u32,
        ]);

        let (alternatives, _) = alternatives.as_chunks_mut();
        alternatives.fill([NO_TOKEN, 0]);
        self.find_best_tokens(row, alternatives.len());
        for (alternative, &key) in alternatives.iter_mut().zip(&self.best_tokens) {
            *alternative = [key as u32, logit_bits(key as u32)];
        }
    }

    /// Sets `best_tokens` to the `count` best tokens above `-inf`. They lie in the `count` best
    /// tiles. If the row has that many tiles, they also reach the lowest of those tiles' maxima.
    fn find_best_tokens<T: Float>(&mut self, row: Row<'_, T>, count: usize) {
        self.best_tokens.clear();
        if count == 0 {
            return;
        }
        self.best_tiles.clear();
        self.best_tiles.extend((0..).zip(&self.maxima).map(|(tile, &max)| rank_key(tile, max)));
        keep_best(&mut self.best_tiles, count);
        let last_tile = self.best_tiles.get(count - 1);
        let min_logit =
            last_tile.map_or(f32::MIN, |&key| self.maxima[key as u32 as usize].max(f32::MIN));
        for &key in &self.best_tiles {
            let first = key as u32 as usize * TILE_LOGITS;
            for token in first..row.len().min(first + TILE_LOGITS) {
                if row.get(token) >= min_logit {
                    self.best_tokens.push(rank_key(token as u32, row.get(token)));
                }
            }
        }
        keep_best(&mut self.best_tokens, count);
    }
}
