//! Picks the instruction set at run time.

use std::cell::Cell;

use super::Simd;

/// A family of vector instructions that the CPU kernels can run on.
///
/// The widest one that the processor has is picked at run time, so most programs never name this
/// type. It is here to log that choice, and to test or time the narrower sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// AVX-512 F, BW, DQ and VL on x86-64.
    Avx512,
    /// AVX2 with FMA and F16C on x86-64.
    Avx2,
    /// NEON on 64-bit Arm.
    Neon,
    /// No vector instructions.
    Scalar,
}

thread_local! {
    /// The set that `InstructionSet::scope` has made active on this thread, if any.
    static CHOSEN: Cell<Option<InstructionSet>> = const { Cell::new(None) };
}

/// Code that is generic over the instruction set, which a closure cannot be.
pub(crate) trait Kernel {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

impl InstructionSet {
    /// The sets that this processor has, widest first.
    ///
    /// ```
    /// use candle_decode::InstructionSet;
    ///
    /// assert_eq!(InstructionSet::available().last(), Some(InstructionSet::Scalar));
    /// ```
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Avx512, Self::Avx2, Self::Neon, Self::Scalar];
        all.into_iter().filter(|set| set.is_available())
    }

    /// The set that operators use when this thread calls them.
    ///
    /// ```
    /// use candle_decode::InstructionSet;
    ///
    /// assert_eq!(Some(InstructionSet::active()), InstructionSet::available().next());
    /// ```
    pub fn active() -> Self {
        let chosen = CHOSEN.get().or_else(|| Self::available().next());
        chosen.unwrap_or(Self::Scalar)
    }

    /// Runs `body` with this set active on the calling thread, or returns `None` if the processor
    /// lacks it. Work that an operator hands to other threads uses the set too.
    ///
    /// ```
    /// use candle_decode::InstructionSet;
    ///
    /// let inside = InstructionSet::Scalar.scope(InstructionSet::active);
    /// assert_eq!(inside, Some(InstructionSet::Scalar));
    /// ```
    pub fn scope<R>(self, body: impl FnOnce() -> R) -> Option<R> {
        struct Restore(Option<InstructionSet>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CHOSEN.set(self.0);
            }
        }
        self.is_available().then(|| {
            let _restore = Restore(CHOSEN.replace(Some(self)));
            body()
        })
    }

    fn is_available(self) -> bool {
        // `run` falls back to scalars if the processor lacks a set, so a kernel that sees more than
        // one lane proves that the set is available.
        struct Lanes;
        impl Kernel for Lanes {
            type Output = usize;
            fn run<S: Simd>(self, _: S) -> usize {
                S::LANES
            }
        }
        self == Self::Scalar || self.run(Lanes) > 1
    }

    /// Runs `kernel` on this set, or on scalars if the processor lacks it.
    #[inline]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Avx512
            && let Some(simd) = super::avx512::Avx512::detect()
        {
            return kernel.run(simd);
        }
        #[cfg(target_arch = "x86_64")]
        if self == Self::Avx2
            && let Some(simd) = super::avx2::Avx2::detect()
        {
            return kernel.run(simd);
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if self == Self::Neon
            && let Some(simd) = super::neon::Neon::detect()
        {
            return kernel.run(simd);
        }
        kernel.run(super::scalar::Scalar)
    }
}
