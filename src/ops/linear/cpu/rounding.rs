//! Rounds a widened panel to bf16, in place.

use super::padded;
use crate::simd::Simd;
use crate::simd::dispatch::Kernel;
use crate::simd::row::in_place;

/// The values stay f32.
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
                    // The high half of a pair, beside a zero, is the same value as an f32.
                    #[inline(always)]
                    |value| simd.pack_bf16(simd.splat(0.0), value),
                );
            },
        );
    }
}

/// Packs each row into its own first half, two values to an element. A last value on its own gets a zero.
pub(super) struct PairUp<'a> {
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
                        let [even, odd] = simd.unzip(first, second);
                        let to = row[start / 2..][..S::LANES].as_mut_ptr();
                        // SAFETY: the slice holds a whole vector.
                        unsafe { simd.store(to, simd.pack_bf16(even, odd)) };
                    }
                }
            },
        );
    }
}

/// The vector at the start of `values`, or zeros.
#[inline(always)]
fn load<S: Simd>(simd: S, values: Option<&[f32]>) -> S::Vector {
    match values {
        // SAFETY: the slice holds a whole vector.
        Some(values) => unsafe { simd.load(values[..S::LANES].as_ptr()) },
        None => simd.splat(0.0),
    }
}
