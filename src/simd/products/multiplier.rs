//! The multiply-add inside a dot product. Every `Simd` type is a multiplier that holds one widened
//! element in each lane. With AVX-512 BF16, another one holds a pair of bf16 values in each lane.

use half::bf16;

use crate::simd::dispatch::InstructionSet;
use crate::simd::{Float, Simd};

pub(super) type Vector<M, T> = <<M as Multiplier<T>>::Simd as Simd>::Vector;

/// Multiplies rows of `T` with rows that are already laid out in lanes. A value of such a type
/// proves that the processor has its instructions.
pub(crate) trait Multiplier<T>: Copy + Send + Sync {
    type Simd: Simd;
    /// The number of adjacent elements of a row that one lane holds. The first is in the lane's
    /// lowest bits.
    const DEPTH: usize;
    /// The number of a row's elements that one vector holds.
    const WIDTH: usize = Self::DEPTH * Self::Simd::LANES;

    fn simd(self) -> Self::Simd;

    /// Runs `body` in a function that is compiled for these instructions and those of
    /// [`Self::Simd`].
    fn compile<R>(self, body: impl FnOnce() -> R) -> R;

    /// Adds the products of each lane's elements to that lane of `sums`.
    fn add_products(
        self,
        a: Vector<Self, T>,
        b: Vector<Self, T>,
        sums: Vector<Self, T>,
    ) -> Vector<Self, T>;

    /// Loads a whole vector, with [`Self::DEPTH`] elements in each lane.
    ///
    /// # Safety
    /// `from` is valid for reading [`Self::WIDTH`] initialised elements.
    unsafe fn load_lanes(self, from: *const T) -> Vector<Self, T>;

    /// Loads `count` elements, followed by zeros.
    ///
    /// # Safety
    /// `count < Self::WIDTH`, and `from` is valid for reading `count` initialised elements.
    unsafe fn load_last_lanes(self, from: *const T, count: usize) -> Vector<Self, T>;
}

impl<S: Simd, T: Float> Multiplier<T> for S {
    type Simd = S;
    const DEPTH: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self
    }

    #[inline(always)]
    fn compile<R>(self, body: impl FnOnce() -> R) -> R {
        self.vectorize(body)
    }

    #[inline(always)]
    fn add_products(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        self.mul_add(a, b, sums)
    }

    #[inline(always)]
    unsafe fn load_lanes(self, from: *const T) -> S::Vector {
        // SAFETY: the caller guarantees `WIDTH` readable elements, and here `WIDTH` is `LANES`.
        unsafe { self.load(from) }
    }

    #[inline(always)]
    unsafe fn load_last_lanes(self, from: *const T, count: usize) -> S::Vector {
        // SAFETY: the caller guarantees `count` readable elements, and that `count` is below
        // `WIDTH`, which here is `LANES`.
        unsafe { self.load_first(from, count, T::ZERO) }
    }
}

/// Returns the multiplier for pairs of bf16 values, if `set` has a fast one on this processor.
pub(crate) fn bf16_pairs(set: InstructionSet) -> Option<impl Multiplier<bf16>> {
    #[cfg(target_arch = "x86_64")]
    let found = super::avx512_bf16::Avx512Bf16::detect();
    #[cfg(not(target_arch = "x86_64"))]
    let found = None::<crate::simd::scalar::Scalar>;
    found.filter(|_| set == InstructionSet::Avx512)
}
