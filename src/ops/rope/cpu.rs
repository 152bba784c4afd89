//! RoPE on the CPU. Each row is one head of one token, and is rotated in one pass, by the cosines
//! and sines of that token's position.
//!
//! ```text
//! halves:       [ a0 a1 a2 .. | b0 b1 b2 .. | rest ]
//! interleaved:  [ a0 b0  a1 b1  a2 b2 ..    | rest ]
//! ```
//!
//! Each pair `(a, b)` is rotated by its own angle, and the rest of the row is copied.

use candle_core::Result;

use super::{Inputs, Rotate};
use crate::backend::cpu::{Input, NewOutput, RowKernel, map_rows, with_float};
use crate::simd::row::{Row, RowMut, Span, for_each_span_rolled};
use crate::simd::{Float, Simd};

pub(super) fn run(
    rotate: &Rotate<'_>,
    out: &NewOutput<'_>,
    inputs: &Inputs<Input<'_>>,
) -> Result<()> {
    let Inputs { x, cos, sin, .. } = inputs;
    cos.expect::<f32>()?;
    sin.expect::<f32>()?;
    // SAFETY: the only output is newly allocated, so it is not in a RoPE table's storage.
    let tables =
        [cos, sin].map(|table| unsafe { &table.storage()[table.layout().start_offset()..] });
    let pairs = cos.layout().dims()[1];
    let kernel = RotateRows { rotate, heads: x.layout().dims()[1], pairs, tables };
    with_float!(x.dtype(), T => map_rows::<T, _>(&kernel, out, x))
}

struct RotateRows<'a> {
    rotate: &'a Rotate<'a>,
    heads: usize,
    pairs: usize,
    /// The RoPE tables of the cosines and of the sines, each `[positions, pairs]`.
    tables: [&'a [f32]; 2],
}

impl<T: Float> RowKernel<T> for RotateRows<'_> {
    type Scratch = ();
    const WORK_PER_ELEMENT: usize = 4;

    fn scratch() {}

    #[inline(always)]
    fn row<S: Simd>(&self, simd: S, _: &mut (), index: usize, x: Row<'_, T>, out: RowMut<'_, T>) {
        let pairs = self.pairs;
        let start = self.rotate.positions[index / self.heads] as usize * pairs;
        let [cos, sin] = self.tables;
        let angles = [Row::new(&cos[start..][..pairs]), Row::new(&sin[start..][..pairs])];
        if self.rotate.interleaved {
            let (x, out) = (x.part(0, 2 * pairs), out.part(0, 2 * pairs));
            for_each_span_rolled::<S>(
                pairs,
                #[inline(always)]
                |span| {
                    // A vector's worth of pairs fills two adjacent vectors of the row.
                    let [early, late] = span.of_pairs::<S>();
                    let pair = simd.deinterleave(x.load(simd, early), x.load(simd, late));
                    let [even, odd] = rotate_pairs(simd, pair, angles, span);
                    let [first, second] = simd.interleave(even, odd);
                    out.store(simd, early, first);
                    out.store(simd, late, second);
                },
            );
        } else {
            let (low, high) = (x.part(0, pairs), x.part(pairs, pairs));
            let (low_out, high_out) = (out.part(0, pairs), out.part(pairs, pairs));
            for_each_span_rolled::<S>(
                pairs,
                #[inline(always)]
                |span| {
                    let [first, second] = rotate_pairs(
                        simd,
                        [low.load(simd, span), high.load(simd, span)],
                        angles,
                        span,
                    );
                    low_out.store(simd, span, first);
                    high_out.store(simd, span, second);
                },
            );
        }
        let rest = x.len() - 2 * pairs;
        if rest > 0 {
            out.part(2 * pairs, rest).convert_from(simd, x.part(2 * pairs, rest));
        }
    }
}

/// Returns `[a cos - b sin, b cos + a sin]`, with the angles of the pairs in `span`.
#[inline(always)]
fn rotate_pairs<S: Simd>(
    simd: S,
    [a, b]: [S::Vector; 2],
    [cos, sin]: [Row<'_, f32>; 2],
    span: Span,
) -> [S::Vector; 2] {
    let (cos, sin) = (cos.load(simd, span), sin.load(simd, span));
    [simd.mul_sub(a, cos, simd.mul(b, sin)), simd.mul_add(b, cos, simd.mul(a, sin))]
}
