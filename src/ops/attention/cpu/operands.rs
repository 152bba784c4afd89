//! Presents a run of a cache's keys or values as a matrix that the products in `simd::products` can
//! read. Floats are read in place, and FP8 is first widened to f16.

use half::{bf16, f16};

use crate::simd::e4m3::E4m3;
use crate::simd::products::Matrix;
use crate::simd::{Float, Simd};

/// An element type of a cache.
pub(super) trait Operands: Float {
    /// The element type that the products read.
    type Element: Float;

    /// Returns `run`, which is contiguous, as a matrix of `dims`. A type that has to be widened is
    /// written to `room`, which must then have at least as many elements as `run`.
    fn matrix<'a, S: Simd>(
        simd: S,
        run: &'a [Self],
        dims: [usize; 2],
        room: &'a mut [f16],
    ) -> Matrix<'a, Self::Element>;
}

macro_rules! read_in_place {
    ($($type:ty),*) => {$(
        impl Operands for $type {
            type Element = Self;

            #[inline(always)]
            fn matrix<'a, S: Simd>(
                _: S,
                run: &'a [Self],
                dims: [usize; 2],
                _: &'a mut [f16],
            ) -> Matrix<'a, Self> {
                Matrix::new(run, dims, dims[1])
            }
        }
    )*};
}
read_in_place!(f32, f16, bf16);

/// FP8 is widened in a pass of its own. A run is a few kilobytes, so its f16 form never leaves L1.
/// Widening the bytes inside the products instead takes six instructions for each vector of each
/// tile, and makes attention up to 2.4 times slower.
impl Operands for E4m3 {
    type Element = f16;

    #[inline(always)]
    fn matrix<'a, S: Simd>(
        simd: S,
        run: &'a [Self],
        dims: [usize; 2],
        room: &'a mut [f16],
    ) -> Matrix<'a, f16> {
        let room = &mut room[..run.len()];
        Self::widen_slice(simd, run, room);
        Matrix::new(room, dims, dims[1])
    }
}
