//! Device memory that an operator keeps between calls.

#[cfg(feature = "cuda")]
use std::sync::{Mutex, PoisonError};

#[cfg(feature = "cuda")]
use super::cuda::Temporaries;

/// Holds the upload table and scratch memory of a call on CUDA, for the next call to reuse. On
/// other back ends it stays empty: Metal pools its buffers, and each CPU thread keeps its own
/// scratch.
#[derive(Default)]
pub(crate) struct Spare {
    #[cfg(feature = "cuda")]
    temporaries: Mutex<Option<Temporaries>>,
}

impl Spare {
    /// Moves the memory to `other`. Do this only while no launch uses it.
    pub(crate) fn move_to(&self, other: &Self) {
        #[cfg(feature = "cuda")]
        other.replace(self.replace(None));
        #[cfg(not(feature = "cuda"))]
        let _ = other;
    }

    /// Stores `new`, and returns the buffers that were held before.
    #[cfg(feature = "cuda")]
    pub(super) fn replace(&self, new: Option<Temporaries>) -> Option<Temporaries> {
        std::mem::replace(&mut self.temporaries.lock().unwrap_or_else(PoisonError::into_inner), new)
    }
}
