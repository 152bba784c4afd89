//! The vector passes over a row of logits.

use super::reaches;
use super::weights::{MassLanes, Weigher, odds, weight_of_level, weight_of_odds};
use super::window::{Candidate, Prefix};
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::math::ROUNDER;
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::scalar::Scalar;
use crate::simd::{Float, Simd};

pub(crate) const TILE_LOGITS: usize = 256;

const BINS_PER_LEVEL: f32 = 64.0;
/// The last bin takes every token from the lowest level down, none of which has weight.
const BINS: usize = (-LOWEST_LEVEL * BINS_PER_LEVEL) as usize + 1;

/// A row with a stride of 1, no NaN, and something above `-inf`.
pub(crate) struct Logits<'a, S, T> {
    pub(crate) simd: S,
    pub(crate) row: Row<'a, T>,
    pub(super) tile_maxima: &'a [f32],
    pub(crate) max: f32,
}

/// Visits the tiles of a row. Whole tiles get code of their own, in which the length is a constant.
#[inline(always)]
pub(crate) fn for_each_tile<'a, T: Float>(
    row: Row<'a, T>,
    mut visit: impl FnMut(usize, Row<'a, T>),
) {
    let row = row.dense().expect("strided rows are gathered first");
    let (whole, rest) = (row.len() / TILE_LOGITS, row.len() % TILE_LOGITS);
    for index in 0..whole {
        visit(index, row.part(index * TILE_LOGITS, TILE_LOGITS));
    }
    if rest > 0 {
        visit(whole, row.part(whole * TILE_LOGITS, rest));
    }
}

/// Each lane's maximum, and whether it met no NaN.
#[inline(always)]
pub(crate) fn scan_tile<S: Simd, T: Float>(simd: S, tile: Row<'_, T>) -> (S::Vector, S::Mask) {
    let lowest = simd.splat(f32::NEG_INFINITY);
    // One comparison tests two vectors for NaN, so the halves go side by side.
    let half = tile.len().div_ceil(2);
    let (front, back) = (tile.part(0, half), tile.part(tile.len() - half, half));
    fold_spans::<S, _>(
        half,
        (lowest, simd.neither_nan(lowest, lowest)),
        #[inline(always)]
        |(max, numbers), span| {
            let a = front.load_or(simd, span, T::NEG_INFINITY);
            let b = back.load_or(simd, span, T::NEG_INFINITY);
            (simd.max(max, simd.max(a, b)), simd.and(numbers, simd.neither_nan(a, b)))
        },
        #[inline(always)]
        |a, b| (simd.max(a.0, b.0), simd.and(a.1, b.1)),
    )
}

/// `ROUNDER` plus the number of the bin. Better tokens have lower numbers.
#[inline(always)]
fn rounded_bin<S: Simd>(simd: S, level: S::Vector) -> S::Vector {
    simd.mul_add(level, simd.splat(-BINS_PER_LEVEL), simd.splat(ROUNDER))
}

impl<'a, S: Simd, T: Float> Logits<'a, S, T> {
    /// `None` if nothing can be drawn from the row.
    pub(crate) fn scan(simd: S, row: Row<'a, T>, tile_maxima: &'a mut Vec<f32>) -> Option<Self> {
        tile_maxima.resize(row.len().div_ceil(TILE_LOGITS), 0.0);
        let maxima = &mut tile_maxima[..];
        let (max, any_nan) = simd.vectorize(
            #[inline(always)]
            move || {
                let lowest = simd.splat(f32::NEG_INFINITY);
                let all_lanes = simd.neither_nan(lowest, lowest);
                let (mut max, mut numbers) = (lowest, all_lanes);
                for_each_tile(
                    row,
                    #[inline(always)]
                    |index, tile| {
                        let (lanes, tile_numbers) = scan_tile(simd, tile);
                        maxima[index] = simd.max_lanes(lanes);
                        (max, numbers) = (simd.max(max, lanes), simd.and(numbers, tile_numbers));
                    },
                );
                (simd.max_lanes(max), simd.mask_bits(numbers) != simd.mask_bits(all_lanes))
            },
        );
        (!any_nan && max > f32::NEG_INFINITY).then_some(Self { simd, row, tile_maxima, max })
    }

    /// For a row without NaN that another pass has scanned. `None` if nothing is above `-inf`.
    pub(crate) fn scanned(simd: S, row: Row<'a, T>, tile_maxima: &'a [f32]) -> Option<Self> {
        let max = tile_maxima.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        (max > f32::NEG_INFINITY).then_some(Self { simd, row, tile_maxima, max })
    }

    pub(super) fn len(&self) -> usize {
        self.row.len()
    }

    fn tile(&self, index: usize) -> Row<'a, T> {
        self.row.part(index * TILE_LOGITS, TILE_LOGITS.min(self.len() - index * TILE_LOGITS))
    }

    /// Visits the tiles that have a token at `min_level` or above.
    #[inline(always)]
    fn for_each_tile_from(
        &self,
        weigher: Weigher,
        min_level: f32,
        mut visit: impl FnMut(usize, Row<'a, T>),
    ) {
        let (row, maxima) = (self.row, self.tile_maxima);
        self.simd.vectorize(
            #[inline(always)]
            move || {
                for_each_tile(
                    row,
                    #[inline(always)]
                    |index, tile| {
                        if weigher.level(Scalar, maxima[index]) >= min_level {
                            visit(index, tile);
                        }
                    },
                );
            },
        );
    }

    pub(super) fn first_maximum(&self) -> Option<u32> {
        let index = self.tile_maxima.iter().position(|&max| max == self.max)?;
        let tile = self.tile(index);
        let within = (0..tile.len()).position(|at| tile.get(at) == self.max)?;
        Some((index * TILE_LOGITS + within) as u32)
    }

    pub(super) fn mass_of_tile_maxima(&self, weigher: Weigher) -> u64 {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let mut mass = 0;
                for &max in self.tile_maxima {
                    mass += weight_of_level(weigher.level(Scalar, max));
                }
                mass
            },
        )
    }

    /// Sets `masses` to each tile's mass at `min_level` and above, and returns their sum.
    pub(super) fn weigh_tiles(
        &self,
        weigher: Weigher,
        min_level: f32,
        masses: &mut Vec<u64>,
    ) -> u64 {
        masses.clear();
        masses.resize(self.tile_maxima.len(), 0);
        let (simd, tile_masses) = (self.simd, &mut masses[..]);
        self.for_each_tile_from(
            weigher,
            min_level,
            #[inline(always)]
            move |index, tile| {
                let mut lanes = MassLanes::new(simd);
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = weigher.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let kept = simd.at_least(level, simd.splat(min_level));
                        lanes.add(simd, simd.keep(kept, odds(simd, level)));
                    },
                );
                tile_masses[index] = lanes.total(simd);
            },
        );
        masses.iter().sum()
    }

    /// Where in a tile the mass at `min_level` and above reaches `goal`.
    pub(super) fn find_in_tile(
        &self,
        index: usize,
        weigher: Weigher,
        min_level: f32,
        mut goal: u64,
    ) -> Option<usize> {
        let tile = self.tile(index);
        self.simd.vectorize(
            #[inline(always)]
            move || {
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
            move |simd, level| simd.at_least(level, simd.splat(min_level)),
        );
    }

    /// Sets `found` to the tokens of one bin, other than the last.
    pub(super) fn gather_bin(&self, weigher: Weigher, bin: usize, found: &mut Vec<Candidate>) {
        let wanted = ROUNDER + bin as f32;
        self.gather(
            weigher,
            (bin + 1) as f32 / -BINS_PER_LEVEL,
            found,
            #[inline(always)]
            move |simd, level| simd.equal(rounded_bin(simd, level), simd.splat(wanted)),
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
        let simd = self.simd;
        found.clear();
        self.for_each_tile_from(
            weigher,
            min_level,
            #[inline(always)]
            move |index, tile| {
                // Hits are rare and unpredictable, so flags are collected without a branch.
                let mut words = [0u64; TILE_LOGITS / WORD];
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = weigher.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let hits = u64::from(simd.mask_bits(wanted(simd, level)));
                        words[span.start() / WORD] |= hits << (span.start() % WORD);
                    },
                );
                for (word, mut hits) in words.into_iter().enumerate() {
                    while hits != 0 {
                        let at = word * WORD + hits.trailing_zeros() as usize;
                        hits &= hits - 1;
                        let logit = tile.get(at);
                        let weight = weight_of_level(weigher.level(Scalar, logit));
                        found.push(Candidate::new(
                            (index * TILE_LOGITS + at) as u32,
                            logit,
                            weight,
                        ));
                    }
                }
            },
        );
    }

    /// Sets `bins` to the mass of each bin of levels that can have any, and its count if `counted`.
    pub(super) fn histogram(&self, weigher: Weigher, counted: bool, bins: &mut Vec<Prefix>) {
        bins.clear();
        bins.resize(BINS, Prefix::default());
        let (simd, all_bins) = (self.simd, &mut bins[..BINS]);
        let (mut tile_odds, mut tile_bins) = ([0f32; TILE_LOGITS], [0f32; TILE_LOGITS]);
        self.for_each_tile_from(
            weigher,
            LOWEST_LEVEL,
            #[inline(always)]
            move |_, tile| {
                let odds_out = RowMut::new(&mut tile_odds[..tile.len()]);
                let bins_out = RowMut::new(&mut tile_bins[..tile.len()]);
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = weigher.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let level = simd.max(simd.splat(LOWEST_LEVEL), level);
                        odds_out.store(simd, span, odds(simd, level));
                        bins_out.store(simd, span, rounded_bin(simd, level));
                    },
                );
                let mut weights = [0; TILE_LOGITS];
                for (weight, &odds) in weights.iter_mut().zip(&tile_odds) {
                    *weight = weight_of_odds(odds);
                }
                let numbers =
                    tile_bins[..tile.len()].iter().map(|bin| usize::from(bin.to_bits() as u16));
                for (bin, weight) in numbers.clone().zip(&weights) {
                    all_bins[bin].mass += weight;
                }
                if counted {
                    numbers.for_each(|bin| all_bins[bin].count += 1);
                }
            },
        );
        bins.pop();
    }
}
