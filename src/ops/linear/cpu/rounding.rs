//! Rounds a widened panel to bf16, in place.

use super::padded;
use crate::simd::Simd;
use crate::simd::dispatch::Kernel;
use crate::simd::row::in_place;

/// Rounds each value to the nearest bf16, but keeps it stored as an f32.
pub(super) struct RoundToBf16<'a>(pub(super) &'a mut [f32]);

impl Kernel for RoundToBf16<'_> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (from, to) = in_place(self.0);
                to.map_from(
                    simd,
                    from,
                    // A bf16 in the high half of a lane, with zero in the low half, is the f32 of
                    // the same value.
                    #[inline(always)]
                    |value| simd.pack_bf16(simd.splat(0.0), value),
                );
            },
        );
    }
}

/// Rounds each row to bf16 and packs it into its own first half, two values to an element. An odd
/// last value is paired with a zero.
///
/// ```text
/// before   [ x0    | x1    | x2   | x3 | x4 | padding ]
/// after    [ x0 x1 | x2 x3 | x4 0 | unused            ]
/// ```
pub(super) struct PairUp<'a> {
    /// Rows of the panel, which start `padded(inputs)` elements apart.
    pub(super) rows: &'a mut [f32],
    pub(super) inputs: usize,
}

impl Kernel for PairUp<'_> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        let Self { rows, inputs } = self;
        simd.vectorize(
            #[inline(always)]
            || {
                for row in rows.chunks_mut(padded(inputs)) {
                    row[inputs..].fill(0.0);
                    for start in (0..inputs).step_by(2 * S::LANES) {
                        // A padded row is a whole number of vectors, but not always an even one.
                        let mut vectors = row[start..].chunks_exact(S::LANES);
                        let first = load(simd, vectors.next());
                        let second = load(simd, vectors.next());
                        let [even, odd] = simd.deinterleave(first, second);
                        let to = row[start / 2..][..S::LANES].as_mut_ptr();
                        // SAFETY: the slice holds a whole vector.
                        unsafe { simd.store(to, simd.pack_bf16(even, odd)) };
                    }
                }
            },
        );
    }
}

/// Loads the vector at the start of `values`, or returns zeros for `None`.
#[inline(always)]
fn load<S: Simd>(simd: S, values: Option<&[f32]>) -> S::Vector {
    match values {
        // SAFETY: the slice holds a whole vector.
        Some(values) => unsafe { simd.load(values[..S::LANES].as_ptr()) },
        None => simd.splat(0.0),
    }
}
