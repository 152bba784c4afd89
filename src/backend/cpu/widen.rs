//! Copies part of an input to f32.

use std::ops::Range;

use candle_core::Result;

use super::{Input, with_float};
use crate::simd::Simd;
use crate::simd::dispatch::Kernel;
use crate::simd::row::RowMut;

/// Converts `columns` of consecutive rows of `from` to f32, starting at `first_row`, until `to` is
/// full. Use it only in an operator whose only output is new, so that nothing writes `from`.
///
/// ```text
/// to: [ columns of first_row | untouched ][ columns of first_row + 1 | untouched ] ...
///     <------------- stride ------------->
/// ```
pub(crate) struct Widen<'a> {
    pub(crate) from: &'a Input<'a>,
    pub(crate) first_row: usize,
    pub(crate) columns: Range<usize>,
    pub(crate) to: &'a mut [f32],
    pub(crate) stride: usize,
}

impl Kernel for Widen<'_> {
    type Output = Result<()>;

    fn run<S: Simd>(self, simd: S) -> Result<()> {
        if self.columns.is_empty() {
            return Ok(());
        }
        with_float!(self.from.dtype(), T => {
            // SAFETY: the operator's only output is new, so `from` overlaps no output.
            let rows = unsafe { self.from.rows::<T>() };
            simd.vectorize(
                #[inline(always)]
                || {
                    for (to, index) in self.to.chunks_mut(self.stride).zip(self.first_row..) {
                        let from = rows.get(index).part(self.columns.start, self.columns.len());
                        let to = RowMut::new(to);
                        // The first arm is compiled with a constant stride of 1.
                        match from.dense() {
                            Some(from) => to.convert_from(simd, from),
                            None => to.convert_from(simd, from),
                        }
                    }
                },
            );
            Ok(())
        })
    }
}
