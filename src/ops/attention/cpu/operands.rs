//! A run of a cache's keys or values, in the form that the products read.

use half::{bf16, f16};

use crate::simd::e4m3::E4m3;
use crate::simd::products::Matrix;
use crate::simd::{Float, Simd};

pub(super) trait Operands: Float {
    type Element: Float;

    /// `run` holds `dims` without gaps, and `room` at least as many elements.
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

/// A run is a few kilobytes, so its f16 form never leaves the first cache. Widening bytes inside the products
/// takes six instructions for each vector of each tile, and makes attention up to 2.4 times slower.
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
        Self::widen_run(simd, run, room);
        Matrix::new(room, dims, dims[1])
    }
}
