//! Dot products of bytes, for quantized weights.
//!
//! Processors with the same [`InstructionSet`] differ in their instructions for these, so the dot
//! products have tokens of their own. All of them are exact, and so give the same results.
//!
//! A *code* is a quantized weight of up to 8 bits, and a *quad* is the four codes that one output
//! has for four adjacent inputs. Each 32-bit lane holds a quad of a different output, and all lanes
//! are multiplied by the same four activations:
//!
//! ```text
//!            lane 0: output 0   lane 1: output 1
//! codes    [ c0  c1  c2  c3   | c0  c1  c2  c3   | ... ]
//! x        [ x0  x1  x2  x3   | x0  x1  x2  x3   | ... ]
//! ```

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod scalar;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use super::Simd;
use super::dispatch::InstructionSet;

/// The number of inputs in a block, which is the length of one dot product.
pub(crate) const BLOCK: usize = 32;
/// The number of quads that one output has in a block.
pub(crate) const QUADS: usize = BLOCK / 4;

/// The vector of floats that has as many lanes as `D`'s integers.
pub(crate) type Floats<D> = <<D as IntegerDot>::Simd as Simd>::Vector;

/// Operations on vectors of 32-bit integers. A value of such a type proves that the processor has
/// their instructions.
pub(crate) trait IntegerDot: Copy + Send + Sync {
    type Simd: Simd;
    type Ints: Copy;
    /// Whether [`Self::add_products`] reads codes of 8 bits as signed.
    const SIGNED_CODES: bool = false;

    fn simd(self) -> Self::Simd;

    /// Runs `body` in a function that is compiled for these instructions and those of
    /// [`Self::Simd`].
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: i32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Shifts each lane left by `bits`, which is below 32.
    fn shift_left(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Shifts each lane right by `bits`, which is below 32, and fills it with zeros.
    fn shift_right(self, a: Self::Ints, bits: u32) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Floats<Self>;
    /// The floats that have the bits of `a`.
    fn as_floats(self, a: Self::Ints) -> Floats<Self>;
    /// Replaces each byte of `codes`, which is below 16, by that entry of `table`.
    fn look_up(self, table: &[u8; 16], codes: Self::Ints) -> Self::Ints;

    /// Loads four bytes into each lane, from the start of `bytes`.
    fn load_quads(self, bytes: &[u8]) -> Self::Ints;
    /// Loads one signed byte into each lane, from the start of `bytes`.
    fn load_signed_bytes(self, bytes: &[u8]) -> Self::Ints;

    /// The maximum number of quads in one call of [`Self::add_products`], for codes of this many
    /// bits. It is a power of two.
    #[inline(always)]
    fn max_quads(_bits: u32) -> usize {
        1
    }

    /// For each quad in the range `quads`, multiplies each lane's four codes with the matching four
    /// elements of `x`, and adds the products to that lane of `sums`.
    ///
    /// Codes have `bits` bits, and are unsigned except as [`Self::SIGNED_CODES`] says. No element
    /// of `x` may be -128.
    fn add_products(
        self,
        sums: Self::Ints,
        codes: &[Self::Ints; QUADS],
        bits: u32,
        x: &[i8; BLOCK],
        quads: Range<usize>,
    ) -> Self::Ints;
}

/// Code that is generic over the dot product.
pub(crate) trait IntegerKernel {
    type Output;
    fn run<D: IntegerDot>(self, dot: D) -> Self::Output;
}

/// The instructions that multiply bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DotInstructions {
    Avx512Vnni,
    Avx512,
    AvxVnni,
    Avx2,
    NeonDotprod,
    Neon,
    Scalar,
}

impl DotInstructions {
    /// Lists the dot-product instructions that belong to `set` and that the processor has, fastest
    /// first.
    pub(crate) fn within(set: InstructionSet) -> impl Iterator<Item = Self> {
        struct Lanes;
        impl IntegerKernel for Lanes {
            type Output = usize;
            fn run<D: IntegerDot>(self, _: D) -> usize {
                D::Simd::LANES
            }
        }
        let candidates: &[Self] = match set {
            InstructionSet::Avx512 => &[Self::Avx512Vnni, Self::Avx512],
            InstructionSet::Avx2 => &[Self::AvxVnni, Self::Avx2],
            InstructionSet::Neon => &[Self::NeonDotprod, Self::Neon],
            InstructionSet::Scalar => &[Self::Scalar],
        };
        candidates.iter().copied().filter(|&dot| dot == Self::Scalar || dot.run(Lanes) > 1)
    }

    /// The fastest dot-product instructions of the set that is active on this thread.
    pub(crate) fn active() -> Self {
        Self::within(InstructionSet::active()).next().unwrap_or(Self::Scalar)
    }

    /// Runs `kernel` on these instructions, or on scalars if the processor lacks them.
    #[inline]
    pub(crate) fn run<K: IntegerKernel>(self, kernel: K) -> K::Output {
        #[allow(unused_macros, reason = "other processors have only scalars")]
        macro_rules! try_tokens {
            ($($name:ident => $token:ty),*) => {$(
                if self == Self::$name && let Some(dot) = <$token>::detect() {
                    return kernel.run(dot);
                }
            )*};
        }
        #[cfg(target_arch = "x86_64")]
        try_tokens! {
            Avx512Vnni => x86::Avx512Vnni, Avx512 => x86::Avx512Pairs,
            AvxVnni => x86::AvxVnni, Avx2 => x86::Avx2Pairs
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        try_tokens! { NeonDotprod => neon::NeonDotprod, Neon => neon::NeonWidening }
        kernel.run(scalar::ScalarDot)
    }
}

/// The four elements of `x` that quad `index` is multiplied by, as the bits of one lane.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
#[inline(always)]
fn quad(x: &[i8; BLOCK], index: usize) -> i32 {
    let (quads, _) = x.as_chunks::<4>();
    bytemuck::cast(quads[index])
}
