//! Compaction of one layer on the CPU. There is one task for each sequence, half (keys or values)
//! and head. A task makes its sequence's moves in order, on the rows of that half and head.

use super::Moves;
use crate::backend::cpu::{Output, copy_elements, parallel_for, swap_elements};
use crate::layout::Heads;

/// The cost of moving a row, in addition to its bytes. Rows are short and far apart, so each move
/// misses the CPU's cache at both its source and its destination.
const WORK_PER_ROW: usize = 512;

/// Makes `moves` in `layer`.
///
/// # Safety
/// No sequence writes a place that another sequence reads or writes.
pub(super) unsafe fn run(layer: &Output<'_>, moves: &Moves) {
    let halves = Heads::halves(layer.layout());
    let [_, heads, _, head_dim] = halves[0].dims;
    let [.., stride] = halves[0].strides;
    assert!(moves.all().iter().all(|m| halves[0].holds(m.to, 1) && halves[0].holds(m.from, 1)));

    let size = layer.dtype().size_in_bytes();
    let work = (moves.all().len() * 2 * heads).saturating_mul(head_dim * size + WORK_PER_ROW);
    parallel_for(moves.sequences() * 2 * heads, work, |tasks| {
        for task in tasks {
            // Tasks are numbered as `[sequence, half, head]`.
            let (sequence_half, head) = (task / heads, task % heads);
            let half = &halves[sequence_half % 2];
            for row_move in moves.of_sequence(sequence_half / 2) {
                // SAFETY: both places are inside the layer, as asserted above. A move's places
                // differ and the view repeats no element, so the two rows do not overlap. No
                // sequence writes a place that another uses, so no other task races on them.
                unsafe {
                    let to = layer.base().add(half.offset(row_move.to, head) * size);
                    let from = layer.base().add(half.offset(row_move.from, head) * size);
                    if row_move.swap {
                        swap_elements(from, to, stride, head_dim, size);
                    } else {
                        copy_elements(from, to, (stride, stride), head_dim, size);
                    }
                }
            }
        }
    });
}
