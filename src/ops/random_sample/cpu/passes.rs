//! The vector passes over a row of logits.

use super::reaches;
use super::weights::{MassLanes, Weigher, odds, weight_of_level, weight_of_odds};
use super::window::{Candidate, Prefix};
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::math::ROUNDER;
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::scalar::Scalar;
use crate::simd::{Float, Simd};

pub(super) const TILE: usize = 256;

const BINS_PER_LEVEL: f32 = 64.0;
/// The last bin takes every token from the lowest level down, none of which has weight.
pub(super) const BINS: usize = (-LOWEST_LEVEL * BINS_PER_LEVEL) as usize + 1;

/// A row with a stride of 1, no NaN, and something above `-inf`.
pub(super) struct Logits<'a, S, T> {
    simd: S,
    row: Row<'a, T>,
    pub(super) tile_maxima: &'a [f32],
    pub(super) max: f32,
}

#[inline(always)]
fn tile<T: Float>(row: Row<'_, T>, index: usize) -> Row<'_, T> {
    let row = row.dense().expect("strided rows are gathered first");
    row.part(index * TILE, TILE.min(row.len() - index * TILE))
}

/// `ROUNDER` plus the number of the bin. Better tokens have lower numbers.
#[inline(always)]
fn rounded_bin<S: Simd>(simd: S, level: S::Vector) -> S::Vector {
    let level = simd.max(simd.splat(LOWEST_LEVEL), level);
    simd.mul_add(level, simd.splat(-BINS_PER_LEVEL), simd.splat(ROUNDER))
}

impl<'a, S: Simd, T: Float> Logits<'a, S, T> {
    /// `None` if nothing can be drawn from the row.
    pub(super) fn scan(simd: S, row: Row<'a, T>, tile_maxima: &'a mut Vec<f32>) -> Option<Self> {
        tile_maxima.resize(row.len().div_ceil(TILE), 0.0);
        let (max, any_nan) = simd.vectorize(
            #[inline(always)]
            || {
                let lowest = simd.splat(f32::NEG_INFINITY);
                let no_nan = simd.either_nan(lowest, lowest);
                let (mut max, mut nan) = (lowest, no_nan);
                for (index, tile_max) in tile_maxima.iter_mut().enumerate() {
                    let tile = tile(row, index);
                    let (lanes, tile_nan) = fold_spans::<S, _>(
                        tile.len(),
                        (lowest, no_nan),
                        #[inline(always)]
                        |(max, nan), span| {
                            let logit = tile.load_or(simd, span, T::NEG_INFINITY);
                            (simd.max(max, logit), simd.or(nan, simd.either_nan(logit, logit)))
                        },
                        #[inline(always)]
                        |a, b| (simd.max(a.0, b.0), simd.or(a.1, b.1)),
                    );
                    *tile_max = simd.max_lanes(lanes);
                    (max, nan) = (simd.max(max, lanes), simd.or(nan, tile_nan));
                }
                (simd.max_lanes(max), simd.mask_bits(nan) != 0)
            },
        );
        (!any_nan && max > f32::NEG_INFINITY).then_some(Self { simd, row, tile_maxima, max })
    }

    pub(super) fn len(&self) -> usize {
        self.row.len()
    }

    pub(super) fn first_maximum(&self) -> Option<u32> {
        let index = self.tile_maxima.iter().position(|&max| max == self.max)?;
        let tile = tile(self.row, index);
        let within = (0..tile.len()).position(|at| tile.get(at) == self.max)?;
        Some((index * TILE + within) as u32)
    }

    /// Sets `masses` to each tile's mass at `min_level` and above, and returns their sum.
    pub(super) fn weigh_tiles(
        &self,
        weigher: Weigher,
        min_level: f32,
        masses: &mut Vec<u64>,
    ) -> u64 {
        let (simd, row) = (self.simd, self.row);
        masses.clear();
        masses.resize(self.tile_maxima.len(), 0);
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, (mass, &max)) in masses.iter_mut().zip(self.tile_maxima).enumerate() {
                    if weigher.level(Scalar, max) < min_level {
                        continue;
                    }
                    let (tile, mut lanes) = (tile(row, index), MassLanes::new(simd));
                    for_each_span::<S>(
                        tile.len(),
                        #[inline(always)]
                        |span| {
                            let level =
                                weigher.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                            let kept = simd.at_least(level, simd.splat(min_level));
                            lanes.add(simd, simd.keep(kept, odds(simd, level)));
                        },
                    );
                    *mass = lanes.total(simd);
                }
                masses.iter().sum()
            },
        )
    }

    /// Where in a tile the mass at `min_level` and above reaches `goal`.
    pub(super) fn find_in_tile(
        &self,
        index: usize,
        weigher: Weigher,
        min_level: f32,
        mut goal: u64,
    ) -> Option<usize> {
        let tile = tile(self.row, index);
        self.simd.vectorize(
            #[inline(always)]
            || {
                for at in 0..tile.len() {
                    let level = weigher.level(Scalar, tile.get(at));
                    if level >= min_level && reaches(weight_of_level(level), &mut goal) {
                        return Some(at);
                    }
                }
                None
            },
        )
    }

    /// Sets `found` to the tokens at `min_level` and above.
    pub(super) fn gather_from_level(
        &self,
        weigher: Weigher,
        min_level: f32,
        found: &mut Vec<Candidate>,
    ) {
        self.gather(
            weigher,
            min_level,
            found,
            #[inline(always)]
            |simd, level| simd.at_least(level, simd.splat(min_level)),
        );
    }

    /// Sets `found` to the tokens of one bin, other than the last.
    pub(super) fn gather_bin(&self, weigher: Weigher, bin: usize, found: &mut Vec<Candidate>) {
        self.gather(
            weigher,
            (bin + 1) as f32 / -BINS_PER_LEVEL,
            found,
            #[inline(always)]
            |simd, level| simd.equal(rounded_bin(simd, level), simd.splat(ROUNDER + bin as f32)),
        );
    }

    /// `wanted` picks nothing below `min_level`.
    fn gather(
        &self,
        weigher: Weigher,
        min_level: f32,
        found: &mut Vec<Candidate>,
        wanted: impl Fn(S, S::Vector) -> S::Mask,
    ) {
        const WORD: usize = u64::BITS as usize;
        let (simd, row) = (self.simd, self.row);
        found.clear();
        simd.vectorize(
            #[inline(always)]
            || {
                for (index, &max) in self.tile_maxima.iter().enumerate() {
                    if weigher.level(Scalar, max) < min_level {
                        continue;
                    }
                    // Hits are rare and unpredictable, so a word of flags shares one branch.
                    let tile = tile(row, index);
                    for start in (0..tile.len()).step_by(WORD) {
                        let (word, mut hits) =
                            (tile.part(start, WORD.min(tile.len() - start)), 0u64);
                        for_each_span::<S>(
                            word.len(),
                            #[inline(always)]
                            |span| {
                                let level =
                                    weigher.level(simd, word.load_or(simd, span, T::NEG_INFINITY));
                                hits |=
                                    u64::from(simd.mask_bits(wanted(simd, level))) << span.start();
                            },
                        );
                        while hits != 0 {
                            let at = hits.trailing_zeros() as usize;
                            hits &= hits - 1;
                            let logit = word.get(at);
                            let weight = weight_of_level(weigher.level(Scalar, logit));
                            found.push(Candidate::new(
                                (index * TILE + start + at) as u32,
                                logit,
                                weight,
                            ));
                        }
                    }
                }
            },
        );
    }

    /// Sets `bins` to the count and mass of each bin of levels. The last one's count is not exact.
    pub(super) fn histogram(&self, weigher: Weigher, bins: &mut Vec<Prefix>) {
        let (simd, row) = (self.simd, self.row);
        bins.clear();
        bins.resize(BINS, Prefix::default());
        let bins = &mut bins[..BINS];
        simd.vectorize(
            #[inline(always)]
            || {
                let (mut tile_odds, mut tile_bins, mut weights) =
                    ([0f32; TILE], [0f32; TILE], [0; TILE]);
                for (index, &max) in self.tile_maxima.iter().enumerate() {
                    if weigher.level(Scalar, max) < LOWEST_LEVEL {
                        continue;
                    }
                    let tile = tile(row, index);
                    let odds_out = RowMut::new(&mut tile_odds[..tile.len()]);
                    let bins_out = RowMut::new(&mut tile_bins[..tile.len()]);
                    for_each_span::<S>(
                        tile.len(),
                        #[inline(always)]
                        |span| {
                            let level =
                                weigher.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                            odds_out.store(simd, span, odds(simd, level));
                            bins_out.store(simd, span, rounded_bin(simd, level));
                        },
                    );
                    for (weight, &odds) in weights.iter_mut().zip(&tile_odds) {
                        *weight = weight_of_odds(odds);
                    }
                    for (bin, &mass) in tile_bins[..tile.len()].iter().zip(&weights) {
                        bins[usize::from(bin.to_bits() as u16)] += Prefix { count: 1, mass };
                    }
                }
            },
        );
    }
}
