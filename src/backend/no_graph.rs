//! Takes the place of `cuda/graph.rs` in a build without CUDA, where no step is ever captured.
//!
//! The items are documented in that file. Here the types have no values, so their methods cannot be
//! reached.

use candle_core::{Device, Error, Result, Tensor};

pub(crate) enum KeptUploads {}

impl KeptUploads {
    pub(crate) fn new(_: &Device) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }
}

/// Callers end the real type's effect with an explicit `drop`, so this type implements `Drop` too.
impl Drop for KeptUploads {
    fn drop(&mut self) {}
}

pub(crate) enum Graph {}

impl Graph {
    pub(crate) unsafe fn capture(
        _: &Device,
        uploads: &KeptUploads,
        _: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        match *uploads {}
    }

    pub(crate) unsafe fn launch(&self) -> Result<()> {
        match *self {}
    }
}

pub(crate) fn discard_stored_error(_: &Device) {}

pub(crate) fn upload_into(_: &Tensor, _: &[u32]) -> Result<()> {
    Err(Error::NotCompiledWithCudaSupport)
}
