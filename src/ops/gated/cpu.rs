//! Gated activations on the CPU. Each row takes one pass, with one exponential and one division for
//! each element.

use candle_core::Result;

use super::Gated;
use crate::backend::cpu::{Input, InputRows, NewOutput, RowKernel, map_rows, with_float};
use crate::simd::math::over_one_plus_exp2;
use crate::simd::row::{Row, RowMut};
use crate::simd::{Float, Simd};

pub(super) fn run(
    gated: Gated,
    out: &NewOutput<'_>,
    gate: &Input<'_>,
    up: &Input<'_>,
) -> Result<()> {
    with_float!(gate.dtype(), T => {
        up.expect::<T>()?;
        // SAFETY: the only output is newly allocated, so it does not overlap `up`.
        let up = unsafe { up.rows::<T>() };
        map_rows(&Activate { gated, up }, out, gate)
    })
}

struct Activate<'a, T> {
    gated: Gated,
    up: InputRows<'a, T>,
}

impl<T: Float> RowKernel<T> for Activate<'_, T> {
    type Scratch = ();
    const WORK_PER_ELEMENT: usize = 12;

    fn scratch() {}

    #[inline(always)]
    fn row<S: Simd>(
        &self,
        simd: S,
        _: &mut (),
        index: usize,
        gate: Row<'_, T>,
        out: RowMut<'_, T>,
    ) {
        let (linear, cubic) = (simd.splat(self.gated.linear), simd.splat(self.gated.cubic));
        // Without a cubic term the square is skipped, because it may be infinite, and zero times
        // infinity would be NaN.
        let has_cubic = self.gated.cubic != 0.0;
        out.combine_from(
            simd,
            [gate, self.up.get(index)],
            #[inline(always)]
            |x, up| {
                let slope =
                    if has_cubic { simd.mul_add(simd.mul(x, x), cubic, linear) } else { linear };
                simd.mul(over_one_plus_exp2(simd, x, simd.mul(x, slope)), up)
            },
        );
    }
}
