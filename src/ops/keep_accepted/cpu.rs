//! One task per sequence, half and head, which makes the sequence's moves in order.

use super::Moves;
use crate::backend::cpu::{Output, copy_elements, split, swap_elements};
use crate::layout::Heads;

/// Rows are short and far apart, so each costs a cache miss on either side, beside its bytes.
const WORK_PER_ROW: usize = 512;

/// # Safety
/// No sequence writes a place that another uses.
pub(super) unsafe fn run(layer: &Output<'_>, moves: &Moves) {
    let halves = Heads::halves(layer.layout());
    let ([_, heads, _, head_dim], [.., stride]) = (halves[0].dims, halves[0].strides);
    assert!(moves.all().iter().all(|m| halves[0].holds(m.to, 1) && halves[0].holds(m.from, 1)));

    let size = layer.dtype().size_in_bytes();
    let work = (moves.all().len() * 2 * heads).saturating_mul(head_dim * size + WORK_PER_ROW);
    split(moves.sequences() * 2 * heads, work, |tasks| {
        for task in tasks {
            let (group, head) = (task / heads, task % heads);
            let half = &halves[group % 2];
            for step in moves.of_sequence(group / 2) {
                // SAFETY: both places exist, as asserted above. A move's places differ and the view
                // repeats no element, so the rows are apart. No sequence writes a place that another
                // uses, so no other task races on them.
                unsafe {
                    let to = layer.base().add(half.offset(step.to, head) * size);
                    let from = layer.base().add(half.offset(step.from, head) * size);
                    if step.swap {
                        swap_elements(from, to, stride, head_dim, size);
                    } else {
                        copy_elements(from, to, (stride, stride), head_dim, size);
                    }
                }
            }
        }
    });
}
