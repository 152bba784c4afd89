//! Orders the GPU work of threads that use the same memory one after another.

use std::thread::{self, ThreadId};

use candle_core::{Device, Result};

#[cfg(feature = "cuda")]
use super::cuda::Handover;

/// Makes the GPU work of a thread wait for that of the thread that last used some memory.
///
/// Under `Device::new_cuda` each thread has a stream of its own, and nothing orders those streams.
/// So each thread marks the end of its work, and the stream of a thread that takes over waits for
/// that mark. Every other device has one queue for all threads, and needs no marks.
///
/// Memory is freed in the order of the freeing thread's stream, so dropping this value takes over
/// too. Declare it before the fields that hold the memory, so that it is dropped first.
#[derive(Debug)]
pub(crate) struct ThreadOrder {
    last_thread: ThreadId,
    #[cfg(feature = "cuda")]
    handover: Option<Handover>,
}

impl ThreadOrder {
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables, reason = "only CUDA needs an order"))]
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            last_thread: thread::current().id(),
            #[cfg(feature = "cuda")]
            handover: Handover::new(device)?,
        })
    }

    /// Whether this thread is the last that took over, or made this value if none has.
    pub(crate) fn is_on_its_thread(&self) -> bool {
        self.last_thread == thread::current().id()
    }

    /// Makes this thread's next GPU work wait for all work that has been marked.
    pub(crate) fn take_over(&mut self) -> Result<()> {
        if !self.is_on_its_thread() {
            #[cfg(feature = "cuda")]
            self.handover.as_ref().map_or(Ok(()), Handover::wait)?;
            self.last_thread = thread::current().id();
        }
        Ok(())
    }

    /// Marks the work that this thread has started so far.
    pub(crate) fn mark(&self) {
        #[cfg(feature = "cuda")]
        self.handover.as_ref().inspect(|handover| handover.mark());
    }
}

impl Drop for ThreadOrder {
    fn drop(&mut self) {
        // An error can be ignored, because a device that has failed runs nothing more.
        _ = self.take_over();
    }
}
