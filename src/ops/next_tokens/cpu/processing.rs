//! The first pass over a row that is processed or reported on, and the only one that has to read
//! the whole row from memory. Each tile is scanned, weighed, edited and masked while it is in L1.

use super::logprobs::{RawTiles, tile_mass};
use crate::ops::next_tokens::{Node, Penalties, Request, TokenEdit};
use crate::ops::random_sample::cpu::passes::{Logits, TILE_LOGITS, for_each_tile, scan_tile};
use crate::simd::row::{Row, RowMut, fold_spans};
use crate::simd::{Float, Simd};

const MASK_BITS: usize = u32::BITS as usize;

/// A row after its edits and mask.
#[derive(Default)]
pub(super) struct Processed {
    /// The processed logits from `start` on, padded with `-inf` to whole tiles.
    values: Vec<f32>,
    /// The index in `values` at which the first cache line starts. The row is aligned to it,
    /// because a vector store that straddles two lines costs double.
    start: usize,
    /// The maximum of each processed tile.
    maxima: Vec<f32>,
    /// The edits that the drafts on the way to the node have changed.
    path_edits: Vec<TokenEdit>,
}

impl Processed {
    fn resize(&mut self, tiles: usize) {
        const LINE: usize = 64 / size_of::<f32>();
        self.values.resize(tiles * TILE_LOGITS + LINE, 0.0);
        self.start = RowMut::new(&mut self.values).before_cache_line();
        self.maxima.resize(tiles, 0.0);
    }

    /// Returns the first `len` processed logits as a scanned row, or `None` if all are `-inf`.
    pub(super) fn logits<S: Simd>(&self, simd: S, len: usize) -> Option<Logits<'_, S, f32>> {
        Logits::scanned(simd, Row::new(&self.values[self.start..][..len]), &self.maxima)
    }
}

/// Fills `raw`, and also `processed` if the node changes any logit. Returns `None` if the row holds
/// a NaN.
pub(super) fn first_pass<S: Simd, T: Float>(
    simd: S,
    row: Row<'_, T>,
    request: &Request<'_>,
    node: &Node<'_>,
    raw: &mut RawTiles,
    processed: &mut Processed,
) -> Option<()> {
    let tiles = row.len().div_ceil(TILE_LOGITS);
    raw.maxima.resize(tiles, 0.0);
    raw.masses.resize(tiles, 0);
    request.changed_edits(node, &mut processed.path_edits);
    let copies: &mut [[f32; TILE_LOGITS]] = if request.processes(node) {
        processed.resize(tiles);
        processed.values[processed.start..].as_chunks_mut().0
    } else {
        &mut []
    };
    let maxima = &mut processed.maxima;
    let penalties = request.penalties;
    let needs_masses = request.logprobs.is_some();
    let mut edits = request.edits;
    let mut path_edits = &processed.path_edits[..];
    simd.vectorize(
        #[inline(always)]
        move || {
            let all_lanes = simd.cmp_eq(simd.splat(0.0), simd.splat(0.0));
            let mut nan_free = all_lanes;
            for_each_tile(
                row,
                #[inline(always)]
                |index, tile| {
                    let mut copy = copies.get_mut(index);
                    let (lanes, tile_nan_free) = match &mut copy {
                        Some(copy) => scan_and_copy(simd, tile, copy),
                        None => scan_tile(simd, tile),
                    };
                    let max = simd.reduce_max(lanes);
                    raw.maxima[index] = max;
                    nan_free = simd.and(nan_free, tile_nan_free);
                    if let Some(copy) = &mut copy {
                        // An edit starts from the unprocessed logit, so a path edit replaces the
                        // request's own edit of the same token.
                        edit(copy, tile, index * TILE_LOGITS, &mut edits, &penalties);
                        edit(copy, tile, index * TILE_LOGITS, &mut path_edits, &penalties);
                    }
                    // The hardware prefetcher idles through the arithmetic below, so the next tile
                    // is prefetched here.
                    row.prefetch(simd, (index + 1) * TILE_LOGITS, TILE_LOGITS);
                    // The mass is computed between the edits and the mask, so that the edits'
                    // scalar stores have landed before vector loads read the copy.
                    if needs_masses {
                        raw.masses[index] = tile_mass(simd, tile, max);
                    }
                    if let Some(copy) = copy {
                        if let Some(mask) = node.mask {
                            apply_mask(copy, &mask[index * TILE_LOGITS / MASK_BITS..]);
                        }
                        maxima[index] = simd.reduce_max(scan_tile(simd, Row::new(&copy[..])).0);
                    }
                },
            );
            (simd.movemask(nan_free) == simd.movemask(all_lanes)).then_some(())
        },
    )
}

/// Applies the edits of the tile that starts at token `first`, and removes them from the front of
/// `edits`, which is sorted by token.
#[inline(always)]
fn edit<T: Float>(
    copy: &mut [f32; TILE_LOGITS],
    tile: Row<'_, T>,
    first: usize,
    edits: &mut &[TokenEdit],
    penalties: &Penalties,
) {
    while let [edit, rest @ ..] = *edits
        && let at = (edit.token as usize).wrapping_sub(first)
        && at < tile.len()
    {
        copy[at] = edit.apply(tile.get(at), penalties);
        *edits = rest;
    }
}

/// For each value of a mask's byte, its eight bits as `u32`s of all ones or all zeros.
static SPREAD: [[u32; 8]; 256] = {
    let mut spread = [[0; 8]; 256];
    let mut at = 0;
    while at < 256 * 8 {
        spread[at / 8][at % 8] = (((at / 8) >> (at % 8)) as u32 & 1).wrapping_neg();
        at += 1;
    }
    spread
};

/// Sets each logit whose bit in `mask` is clear to `-inf`.
///
/// The optimiser turns the bit operations for each byte into three vector instructions. If they
/// were written as a choice between two values, it would emit masked stores, which are very slow on
/// AMD's processors.
#[inline(always)]
fn apply_mask(tile: &mut [f32; TILE_LOGITS], mask: &[u32]) {
    const BANNED: u32 = f32::NEG_INFINITY.to_bits();
    for (logits, bits) in tile.as_chunks_mut::<MASK_BITS>().0.iter_mut().zip(mask) {
        for (logits, byte) in logits.as_chunks_mut::<8>().0.iter_mut().zip(bits.to_le_bytes()) {
            for (logit, allowed) in logits.iter_mut().zip(SPREAD[usize::from(byte)]) {
                *logit = f32::from_bits(((logit.to_bits() ^ BANNED) & allowed) ^ BANNED);
            }
        }
    }
}

/// Does what [`scan_tile`] does, and also copies the tile and fills the rest of `copy` with `-inf`.
#[inline(always)]
fn scan_and_copy<S: Simd, T: Float>(
    simd: S,
    tile: Row<'_, T>,
    copy: &mut [f32; TILE_LOGITS],
) -> (S::Vector, S::Mask) {
    copy[tile.len()..].fill(f32::NEG_INFINITY);
    let copy = RowMut::new(&mut copy[..tile.len()]);
    let lowest = simd.splat(f32::NEG_INFINITY);
    fold_spans::<S, _>(
        tile.len(),
        (lowest, simd.cmp_ord(lowest, lowest)),
        #[inline(always)]
        |(max, nan_free), span| {
            let logits = tile.load_or(simd, span, T::NEG_INFINITY);
            copy.store(simd, span, logits);
            (simd.max(max, logits), simd.and(nan_free, simd.cmp_ord(logits, logits)))
        },
        #[inline(always)]
        |a, b| (simd.max(a.0, b.0), simd.and(a.1, b.1)),
    )
}
