//! The vector trait that every CPU kernel is written over, and its implementations.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions, so kernels need no
//! `unsafe`. Everything between [`Simd::vectorize`] and an intrinsic must be `#[inline(always)]`,
//! closures included: a function that stays out of line is compiled without the instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod dispatch;
pub(crate) mod e4m3;
pub(crate) mod integers;
mod lanes;
pub(crate) mod math;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(crate) mod neon;
pub(crate) mod products;
pub(crate) mod row;
pub(crate) mod scalar;
#[cfg(test)]
mod tests;

use half::{bf16, f16};

use self::lanes::{gather, gather_out_of_line, scatter, scatter_out_of_line, to_lanes};

/// The widest [`Simd::LANES`] of any implementation.
pub(crate) const MAX_LANES: usize = 16;

/// Operations on vectors of `f32`.
///
/// Lane-wise arithmetic is IEEE 754 and gives the same bits in every implementation, which the
/// sampler relies on. Only sums across lanes depend on the width. No load or store needs any
/// alignment.
pub(crate) trait Simd: Copy + Send + Sync {
    /// A vector of [`Self::LANES`] `f32` values.
    type Vector: Copy;
    /// One flag per lane.
    type Mask: Copy;
    const LANES: usize;
    /// The number of vector registers, which limits the size of a register tile.
    const REGISTERS: usize;
    /// The order in which [`Self::reduce_sum4`] adds lanes. Each entry is one round of the reduction,
    /// and gives the distance between the lanes that are added in that round.
    const SUM_ORDER: &'static [usize];

    /// Runs `body` in a function that is compiled for this instruction set.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `a * b - c`, rounded once.
    fn mul_sub(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The lane-wise maximum. A NaN in `b` gives NaN. A NaN in `a` gives NaN or `b`, depending on
    /// the instruction set.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The lane-wise minimum. NaN is treated as in [`Self::max`].
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Concatenates `a` and `b`, and returns the elements at even and at odd indices.
    fn deinterleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// Undoes [`Self::deinterleave`].
    fn interleave(self, even: Self::Vector, odd: Self::Vector) -> [Self::Vector; 2];

    /// Wrapping addition of the lanes' bit patterns.
    fn add_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each bit pattern left by 23, so that its low bits become the exponent.
    fn bits_to_exponent(self, a: Self::Vector) -> Self::Vector;

    /// Reads each lane's bits as two bf16 values, and returns the low and the high ones as `f32`.
    fn unpack_bf16(self, pairs: Self::Vector) -> [Self::Vector; 2];
    /// Rounds `low` and `high` to bf16, to nearest even, and packs the two into each lane. This
    /// undoes [`Self::unpack_bf16`].
    fn pack_bf16(self, low: Self::Vector, high: Self::Vector) -> Self::Vector;

    fn reduce_sum(self, a: Self::Vector) -> f32;
    /// Sums the lanes of each of four vectors. A sum has the same bits wherever its vector stands
    /// among the four, unless the sum is NaN.
    fn reduce_sum4(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// The maximum of all lanes. The result is unspecified if a lane is NaN.
    fn reduce_max(self, a: Self::Vector) -> f32;
    /// Wrapping sum of the lanes' bit patterns.
    fn reduce_sum_bits(self, a: Self::Vector) -> u32;

    /// `a >= b`, false for NaN.
    fn cmp_ge(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// `a == b`, false for NaN.
    fn cmp_eq(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn cmp_ord(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn and(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// `a` where the mask is set, and zero elsewhere.
    fn mask_or_zero(self, mask: Self::Mask, a: Self::Vector) -> Self::Vector;
    /// Packs the mask into an integer whose bit `i` is the flag of lane `i`.
    fn movemask(self, mask: Self::Mask) -> u32;

    /// Prefetches the cache line at `address`. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Loads a whole vector, widening it exactly.
    ///
    /// # Safety
    /// `from` is valid for reading [`Self::LANES`] initialised elements.
    unsafe fn load<T: Float>(self, from: *const T) -> Self::Vector;

    /// Stores a whole vector, rounding to nearest even.
    ///
    /// # Safety
    /// `to` is valid for writing [`Self::LANES`] elements.
    unsafe fn store<T: Float>(self, to: *mut T, a: Self::Vector);

    /// Loads the first `count` lanes, and sets the others to `fill`.
    ///
    /// # Safety
    /// `count < Self::LANES`, and `from` is valid for reading `count` initialised elements.
    #[inline(always)]
    unsafe fn load_first<T: Float>(self, from: *const T, count: usize, fill: T) -> Self::Vector {
        // SAFETY: the caller guarantees `count` readable elements, which is what `gather` reads at
        // a stride of one. The array that it returns holds at least a whole vector.
        unsafe { self.load(gather::<Self, T>(from, 1, count, fill).as_ptr()) }
    }

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count < Self::LANES`, and `to` is valid for writing `count` elements.
    #[inline(always)]
    unsafe fn store_first<T: Float>(self, to: *mut T, count: usize, a: Self::Vector) {
        // SAFETY: the caller guarantees `count` writable elements, which is what `scatter` writes
        // at a stride of one.
        unsafe { scatter::<Self, T>(to, 1, count, &to_lanes(self, a)) }
    }

    /// [`Self::load_first`] for elements that lie `stride` apart.
    ///
    /// # Safety
    /// `from + i * stride` is valid for reading for every `i < count`.
    #[inline(always)]
    unsafe fn load_strided<T: Float>(
        self,
        from: *const T,
        stride: usize,
        count: usize,
        fill: T,
    ) -> Self::Vector {
        // SAFETY: the caller guarantees that the `count` strided elements are readable. The
        // gathered array holds at least a whole vector.
        unsafe { self.load(gather_out_of_line::<Self, T>(from, stride, count, fill).as_ptr()) }
    }

    /// [`Self::store_first`] for elements that lie `stride` apart.
    ///
    /// # Safety
    /// `to + i * stride` is valid for writing for every `i < count`.
    #[inline(always)]
    unsafe fn store_strided<T: Float>(
        self,
        to: *mut T,
        stride: usize,
        count: usize,
        a: Self::Vector,
    ) {
        // SAFETY: the caller guarantees that the `count` strided elements are writable.
        unsafe { scatter_out_of_line::<Self, T>(to, stride, count, &to_lanes(self, a)) }
    }
}

/// Which float type a [`Float`] is.
pub(crate) enum Format {
    F32,
    F16,
    BF16,
    E4m3,
}

/// An element type that kernels widen to `f32`.
///
/// # Safety
/// `FORMAT` is the type's real representation: loads and stores cast pointers by it.
pub(crate) unsafe trait Float: Copy + Send + Sync + 'static {
    const FORMAT: Format;
    const ZERO: Self;
    const NEG_INFINITY: Self;
    fn widen(self) -> f32;
    fn round_from(value: f32) -> Self;
}

macro_rules! impl_float {
    ($type:ty, $format:ident, $zero:expr, $widen:expr, $round:expr) => {
        // SAFETY: each invocation of this macro passes the format that `$type` really has.
        unsafe impl Float for $type {
            const FORMAT: Format = Format::$format;
            const ZERO: Self = $zero;
            const NEG_INFINITY: Self = <$type>::NEG_INFINITY;
            #[inline(always)]
            fn widen(self) -> f32 {
                $widen(self)
            }
            #[inline(always)]
            fn round_from(value: f32) -> Self {
                $round(value)
            }
        }
    };
}

impl_float!(f32, F32, 0.0, f32::from, f32::from);
impl_float!(f16, F16, f16::ZERO, f16::to_f32, f16::from_f32);
impl_float!(bf16, BF16, bf16::ZERO, bf16::to_f32, bf16::from_f32);

/// Defines inlined methods whose bodies are intrinsics that access only registers. Each method gets
/// a `self` parameter, the token that proves that the instructions exist.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
macro_rules! register_ops {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` proves that the instructions exist, and they touch no memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
use register_ops;
