//! The GPU that a plan is made for.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each variant is made only by its own back end")]
pub(crate) enum BackEnd {
    /// `capability` is the compute capability without its dot, such as 86 for `sm_86`.
    Cuda {
        capability: u32,
    },
    Metal,
}

/// The properties of a GPU. The choice of a kernel and of its grid may depend on no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) back_end: BackEnd,
    pub(crate) multiprocessors: usize,
    /// The maximum shared memory that a block can ask for, in bytes.
    pub(crate) shared_bytes: usize,
}

impl Target {
    /// The target for every Metal GPU. Metal does not report the number of cores, so this assumes
    /// that of the largest GPU. The number only bounds the sizes of grids.
    #[allow(dead_code, reason = "only Metal and the tests use it")]
    pub(crate) const METAL: Self =
        Self { back_end: BackEnd::Metal, multiprocessors: 80, shared_bytes: 32 << 10 };

    /// Whether the GPU can run code that was built for compute_80.
    pub(crate) fn runs_sm80(&self) -> bool {
        matches!(self.back_end, BackEnd::Cuda { capability: 80.. })
    }

    /// Whether candle has a matrix product in bf16 for the GPU.
    pub(crate) fn has_bf16_matmul(&self) -> bool {
        self.back_end == BackEnd::Metal || self.runs_sm80()
    }
}

/// Targets for tests of plans, which need no GPU.
#[cfg(test)]
impl Target {
    const fn cuda(capability: u32, multiprocessors: usize, shared_kib: usize) -> Self {
        Self {
            back_end: BackEnd::Cuda { capability },
            multiprocessors,
            shared_bytes: shared_kib << 10,
        }
    }

    pub(crate) const SM_75: Self = Self::cuda(75, 40, 64);
    pub(crate) const SM_80: Self = Self::cuda(80, 108, 163);
    pub(crate) const SM_86: Self = Self::cuda(86, 72, 99);
    pub(crate) const SM_89: Self = Self::cuda(89, 58, 99);
    pub(crate) const SM_90: Self = Self::cuda(90, 132, 227);

    /// Each target, and whether it should run code for compute_80.
    pub(crate) const ALL: [(Self, bool); 6] = [
        (Self::SM_75, false),
        (Self::SM_80, true),
        (Self::SM_86, true),
        (Self::SM_89, true),
        (Self::SM_90, true),
        (Self::METAL, false),
    ];
}
