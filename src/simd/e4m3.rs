//! The 8-bit floats of an FP8 cache.
//!
//! ```text
//! byte     s eeee mmm             bias 7, no infinity, and NaN where all of e and m are set
//! as f16   s 0eeee mmm0000000     bias 15, so 1/256 of the value, for subnormal numbers too
//! ```
//!
//! Shifting a byte's fields into an f16 gives 1/256 of its value, and every processor widens f16 in
//! one instruction. So kernels compute with the value divided by 256, and fold that factor into a
//! scale that they apply anyway.

use half::f16;

use super::lanes::gather;
use super::{Float, Format, MAX_LANES, Simd};

const NAN: u8 = 0x7f;
const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;

/// The lowest mantissa bit of a byte that has been shifted into an f16. Adding it carries into
/// [`TOP_EXPONENT_BIT`] only if all exponent and mantissa bits are set, that is, for NaN.
const CARRY_IF_NAN: i16 = 0x0080;
/// The top bit of an f16's exponent. A widened byte must have it set for NaN, and clear otherwise.
const TOP_EXPONENT_BIT: i16 = 0x4000;

/// A byte of candle's `F8E4M3`, as a [`Float`] of its value divided by [`E4m3::UNIT`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub(crate) struct E4m3(pub(super) u8);

impl E4m3 {
    /// The ratio of a byte's real value to the value that kernels load and store.
    pub(crate) const UNIT: f32 = 256.0;

    #[inline(always)]
    fn to_f16(self) -> f16 {
        // Sign extension and the shift leave a copy of the sign in the top bit of the exponent. The
        // XOR clears that copy, or sets the bit if the carry shows that the byte is NaN.
        let fields = i16::from(self.0.cast_signed()) << 7;
        let bits = fields ^ (fields.wrapping_add(CARRY_IF_NAN) & TOP_EXPONENT_BIT);
        f16::from_bits(bits.cast_unsigned())
    }

    /// Widens bytes to f16, in a loop that the compiler vectorises.
    ///
    /// This is cheaper than widening at each load: the 16-bit integer operations handle twice as
    /// many elements at once as a vector of `f32` holds, and they are done once for all the tiles
    /// that read these bytes.
    #[inline(never)]
    pub(crate) fn widen_slice<S: Simd>(simd: S, from: &[Self], to: &mut [f16]) {
        simd.vectorize(
            #[inline(always)]
            move || {
                for (to, from) in to.iter_mut().zip(from) {
                    *to = from.to_f16();
                }
            },
        );
    }
}

// SAFETY: `Format::E4m3` is this type's representation, one byte per element.
unsafe impl Float for E4m3 {
    const FORMAT: Format = Format::E4m3;
    const ZERO: Self = Self(0);
    /// The format has no infinity, so this is its lowest value.
    const NEG_INFINITY: Self = Self(0xfe);

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f16().to_f32()
    }

    /// Rounds to nearest even, and saturates. `kernels/elements.h` takes the same steps.
    #[inline(always)]
    fn round_from(value: f32) -> Self {
        let clamped = (value.abs() * Self::UNIT).min(LARGEST);
        let bits = clamped.to_bits();
        // Round the mantissa to three bits, with ties to even, and change the exponent's bias from
        // 127 to 7.
        let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
        // One ULP of 2¹⁴ is 2⁻⁹, the spacing of this format's subnormal numbers. So adding 2¹⁴
        // rounds to that spacing, and leaves the subnormal's mantissa in the low bits.
        let subnormal = (clamped + 16384.0).to_bits();
        let magnitude = if clamped < SMALLEST_NORMAL { subnormal } else { normal } as u8;
        Self(if value.is_nan() { NAN } else { (value.to_bits() >> 24) as u8 & 0x80 | magnitude })
    }
}

/// Loads the first `count` lanes, and sets the others to zero. A hot loop uses [`E4m3::widen_slice`]
/// instead.
///
/// # Safety
/// `from` is valid for reading `count` bytes.
#[inline(always)]
pub(super) unsafe fn load<S: Simd>(simd: S, from: *const E4m3, count: usize) -> S::Vector {
    // SAFETY: the caller guarantees `count` readable bytes, which is what `gather` reads at a
    // stride of one.
    let lanes = unsafe { gather::<S, _>(from, 1, count, E4m3::ZERO) }.map(E4m3::to_f16);
    // SAFETY: `lanes` holds at least a whole vector.
    unsafe { simd.load(lanes.as_ptr()) }
}

/// Stores the first `count` lanes, in a loop that the compiler vectorises. Only an append to the
/// cache stores this type.
///
/// # Safety
/// `count <= S::LANES`, and `to` is valid for writing `count` bytes.
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(simd: S, to: *mut E4m3, count: usize, a: S::Vector) {
    let mut lanes = [0f32; MAX_LANES];
    // SAFETY: `lanes` holds at least a whole vector.
    unsafe { simd.store(lanes.as_mut_ptr(), a) };
    for (at, &lane) in lanes[..count].iter().enumerate() {
        // SAFETY: `at < count`, and the caller guarantees `count` writable bytes.
        unsafe { to.add(at).write(E4m3::round_from(lane)) };
    }
}
