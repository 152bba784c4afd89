//! The vector passes over a row of logits.
//!
//! `Logits::scan` reads the whole row and records each tile's maximum. The later passes sum
//! weights, gather candidates or build a histogram, and skip every tile whose maximum is too low to
//! matter.

use super::reaches;
use super::weights::{LogitScaler, MassLanes, odds, weight_of_level, weight_of_odds};
use super::window::{Candidate, Prefix};
use crate::ops::random_sample::selection::LOWEST_LEVEL;
use crate::simd::math::ROUNDER;
use crate::simd::row::{Row, RowMut, fold_spans, for_each_span};
use crate::simd::scalar::Scalar;
use crate::simd::{Float, Simd};

/// The number of logits in a tile. Only a row's last tile can be shorter.
pub(crate) const TILE_LOGITS: usize = 256;

/// How many bins of the histogram cover one level, which is a factor of two in weight.
const BINS_PER_LEVEL: f32 = 64.0;
/// The number of bins. The last takes every token from the lowest level down, none of which has
/// weight.
const BINS: usize = (-LOWEST_LEVEL * BINS_PER_LEVEL) as usize + 1;

/// A scanned row. It has a stride of 1, no NaN, and at least one logit above `-inf`.
pub(crate) struct Logits<'a, S, T> {
    pub(crate) simd: S,
    pub(crate) row: Row<'a, T>,
    pub(super) tile_maxima: &'a [f32],
    pub(crate) max: f32,
}

/// Calls `visit` with the index and the logits of each tile. Whole tiles have a call of their own,
/// so that their length is a constant in the inlined code.
#[inline(always)]
pub(crate) fn for_each_tile<'a, T: Float>(
    row: Row<'a, T>,
    mut visit: impl FnMut(usize, Row<'a, T>),
) {
    let row = row.dense().expect("strided rows are gathered first");
    let whole = row.len() / TILE_LOGITS;
    let rest = row.len() % TILE_LOGITS;
    for index in 0..whole {
        visit(index, row.part(index * TILE_LOGITS, TILE_LOGITS));
    }
    if rest > 0 {
        visit(whole, row.part(whole * TILE_LOGITS, rest));
    }
}

/// Returns each lane's maximum over the tile, and a mask of the lanes that met no NaN.
#[inline(always)]
pub(crate) fn scan_tile<S: Simd, T: Float>(simd: S, tile: Row<'_, T>) -> (S::Vector, S::Mask) {
    let lowest = simd.splat(f32::NEG_INFINITY);
    // One comparison tests two vectors for NaN, so each iteration loads from both halves of the
    // tile. If the length is odd, the halves overlap by one logit, which changes neither result.
    let half = tile.len().div_ceil(2);
    let (front, back) = (tile.part(0, half), tile.part(tile.len() - half, half));
    fold_spans::<S, _>(
        half,
        (lowest, simd.cmp_ord(lowest, lowest)),
        #[inline(always)]
        |(max, nan_free), span| {
            let a = front.load_or(simd, span, T::NEG_INFINITY);
            let b = back.load_or(simd, span, T::NEG_INFINITY);
            (simd.max(max, simd.max(a, b)), simd.and(nan_free, simd.cmp_ord(a, b)))
        },
        #[inline(always)]
        |a, b| (simd.max(a.0, b.0), simd.and(a.1, b.1)),
    )
}

/// Returns `ROUNDER` plus the index of the level's bin. Better tokens have lower indices.
#[inline(always)]
fn rounded_bin<S: Simd>(simd: S, level: S::Vector) -> S::Vector {
    simd.mul_add(level, simd.splat(-BINS_PER_LEVEL), simd.splat(ROUNDER))
}

impl<'a, S: Simd, T: Float> Logits<'a, S, T> {
    /// Finds the maximum of each tile and of the row. Returns `None` if nothing can be drawn,
    /// because the row holds a NaN or nothing above `-inf`.
    pub(crate) fn scan(simd: S, row: Row<'a, T>, tile_maxima: &'a mut Vec<f32>) -> Option<Self> {
        tile_maxima.resize(row.len().div_ceil(TILE_LOGITS), 0.0);
        let maxima = &mut tile_maxima[..];
        let (max, any_nan) = simd.vectorize(
            #[inline(always)]
            move || {
                let lowest = simd.splat(f32::NEG_INFINITY);
                let all_lanes = simd.cmp_ord(lowest, lowest);
                let mut max = lowest;
                let mut nan_free = all_lanes;
                for_each_tile(
                    row,
                    #[inline(always)]
                    |index, tile| {
                        let (lanes, tile_nan_free) = scan_tile(simd, tile);
                        maxima[index] = simd.reduce_max(lanes);
                        max = simd.max(max, lanes);
                        nan_free = simd.and(nan_free, tile_nan_free);
                    },
                );
                (simd.reduce_max(max), simd.movemask(nan_free) != simd.movemask(all_lanes))
            },
        );
        (!any_nan && max > f32::NEG_INFINITY).then_some(Self { simd, row, tile_maxima, max })
    }

    /// Wraps a row without NaN whose tile maxima another pass has found. Returns `None` if no logit
    /// is above `-inf`.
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
        scaler: LogitScaler,
        min_level: f32,
        mut visit: impl FnMut(usize, Row<'a, T>),
    ) {
        let row = self.row;
        let maxima = self.tile_maxima;
        self.simd.vectorize(
            #[inline(always)]
            move || {
                for_each_tile(
                    row,
                    #[inline(always)]
                    |index, tile| {
                        if scaler.level(Scalar, maxima[index]) >= min_level {
                            visit(index, tile);
                        }
                    },
                );
            },
        );
    }

    /// Returns the first token whose logit is the row's maximum.
    pub(super) fn argmax(&self) -> Option<u32> {
        let index = self.tile_maxima.iter().position(|&max| max == self.max)?;
        let tile = self.tile(index);
        let within = (0..tile.len()).position(|at| tile.get(at) == self.max)?;
        Some((index * TILE_LOGITS + within) as u32)
    }

    /// Sums the weight of each tile's best token, which gives a lower bound of the row's mass.
    pub(super) fn mass_of_tile_maxima(&self, scaler: LogitScaler) -> u64 {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let mut mass = 0;
                for &max in self.tile_maxima {
                    mass += weight_of_level(scaler.level(Scalar, max));
                }
                mass
            },
        )
    }

    /// Sets `masses` to each tile's mass at `min_level` and above, and returns their sum.
    pub(super) fn weigh_tiles(
        &self,
        scaler: LogitScaler,
        min_level: f32,
        masses: &mut Vec<u64>,
    ) -> u64 {
        masses.clear();
        masses.resize(self.tile_maxima.len(), 0);
        let simd = self.simd;
        let tile_masses = &mut masses[..];
        self.for_each_tile_from(
            scaler,
            min_level,
            #[inline(always)]
            move |index, tile| {
                let mut lanes = MassLanes::new(simd);
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = scaler.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let kept = simd.cmp_ge(level, simd.splat(min_level));
                        lanes.add(simd, simd.mask_or_zero(kept, odds(simd, level)));
                    },
                );
                tile_masses[index] = lanes.total(simd);
            },
        );
        masses.iter().sum()
    }

    /// Returns the offset in tile `index` at which the cumulative mass reaches `goal`. Only tokens
    /// at `min_level` and above count.
    pub(super) fn find_in_tile(
        &self,
        index: usize,
        scaler: LogitScaler,
        min_level: f32,
        mut goal: u64,
    ) -> Option<usize> {
        let tile = self.tile(index);
        self.simd.vectorize(
            #[inline(always)]
            move || {
                for at in 0..tile.len() {
                    let level = scaler.level(Scalar, tile.get(at));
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
        scaler: LogitScaler,
        min_level: f32,
        found: &mut Vec<Candidate>,
    ) {
        self.gather(
            scaler,
            min_level,
            found,
            #[inline(always)]
            move |simd, level| simd.cmp_ge(level, simd.splat(min_level)),
        );
    }

    /// Sets `found` to the tokens of one bin, which must not be the last of the `BINS`.
    pub(super) fn gather_bin(&self, scaler: LogitScaler, bin: usize, found: &mut Vec<Candidate>) {
        let wanted = ROUNDER + bin as f32;
        self.gather(
            scaler,
            (bin + 1) as f32 / -BINS_PER_LEVEL,
            found,
            #[inline(always)]
            move |simd, level| simd.cmp_eq(rounded_bin(simd, level), simd.splat(wanted)),
        );
    }

    /// Sets `found` to the tokens whose levels `wanted` picks. It must pick nothing below
    /// `min_level`, because tiles whose maximum lies below that are skipped.
    fn gather(
        &self,
        scaler: LogitScaler,
        min_level: f32,
        found: &mut Vec<Candidate>,
        wanted: impl Fn(S, S::Vector) -> S::Mask,
    ) {
        const BITMAP_BITS: usize = u64::BITS as usize;
        let simd = self.simd;
        found.clear();
        self.for_each_tile_from(
            scaler,
            min_level,
            #[inline(always)]
            move |index, tile| {
                // Hits are rare and unpredictable, so they are first collected without a branch, as
                // one bit for each logit.
                let mut bitmaps = [0u64; TILE_LOGITS / BITMAP_BITS];
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = scaler.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let hits = u64::from(simd.movemask(wanted(simd, level)));
                        bitmaps[span.start() / BITMAP_BITS] |= hits << (span.start() % BITMAP_BITS);
                    },
                );
                for (bitmap_index, mut hits) in bitmaps.into_iter().enumerate() {
                    while hits != 0 {
                        let at = bitmap_index * BITMAP_BITS + hits.trailing_zeros() as usize;
                        hits &= hits - 1;
                        let logit = tile.get(at);
                        let weight = weight_of_level(scaler.level(Scalar, logit));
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

    /// Sets `bins` to the mass in each bin of levels, and also counts the tokens if `counted`. The
    /// last bin is left out, since none of its tokens has weight.
    pub(super) fn histogram(&self, scaler: LogitScaler, counted: bool, bins: &mut Vec<Prefix>) {
        bins.clear();
        bins.resize(BINS, Prefix::default());
        let simd = self.simd;
        let all_bins = &mut bins[..BINS];
        let mut tile_odds = [0f32; TILE_LOGITS];
        let mut tile_bins = [0f32; TILE_LOGITS];
        self.for_each_tile_from(
            scaler,
            LOWEST_LEVEL,
            #[inline(always)]
            move |_, tile| {
                let odds_out = RowMut::new(&mut tile_odds[..tile.len()]);
                let bins_out = RowMut::new(&mut tile_bins[..tile.len()]);
                for_each_span::<S>(
                    tile.len(),
                    #[inline(always)]
                    |span| {
                        let level = scaler.level(simd, tile.load_or(simd, span, T::NEG_INFINITY));
                        let level = simd.max(simd.splat(LOWEST_LEVEL), level);
                        odds_out.store(simd, span, odds(simd, level));
                        bins_out.store(simd, span, rounded_bin(simd, level));
                    },
                );
                let mut weights = [0; TILE_LOGITS];
                for (weight, &odds) in weights.iter_mut().zip(&tile_odds) {
                    *weight = weight_of_odds(odds);
                }
                // `rounded_bin` left each bin's index in the low bits of a float.
                let bin_indices =
                    tile_bins[..tile.len()].iter().map(|bin| usize::from(bin.to_bits() as u16));
                for (bin, weight) in bin_indices.clone().zip(&weights) {
                    all_bins[bin].mass += weight;
                }
                if counted {
                    bin_indices.for_each(|bin| all_bins[bin].count += 1);
                }
            },
        );
        bins.pop();
    }
}
