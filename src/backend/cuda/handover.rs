//! The event by which one thread's stream waits for another's.
//!
//! Synchronising the context would be simpler, but it would spoil a capture on any third thread.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{Device, Result};

/// The handle that means the calling thread's own stream.
const CU_STREAM_PER_THREAD: usize = 2;

/// An event that marks the end of the last thread's work on a device with per-thread streams.
#[derive(Debug)]
pub(in crate::backend) struct Handover {
    stream: Arc<CudaStream>,
    event: CudaEvent,
}

impl Handover {
    /// Returns `None` for a device whose threads share one stream or queue, which already orders
    /// their work.
    pub(in crate::backend) fn new(device: &Device) -> Result<Option<Self>> {
        let Device::Cuda(device) = device else { return Ok(None) };
        let stream = device.cuda_stream();
        if stream.cu_stream().addr() != CU_STREAM_PER_THREAD {
            return Ok(None);
        }
        Ok(Some(Self { event: stream.context().new_event(None).w()?, stream }))
    }

    /// Records the event after the work that this thread has queued so far.
    ///
    /// During a capture this does nothing: a capture runs no work, and an event that it recorded
    /// could not be waited for outside it.
    pub(in crate::backend) fn mark(&self) {
        let marked = self.stream.capture_status().and_then(|status| match status {
            CU_STREAM_CAPTURE_STATUS_NONE => self.event.record(&self.stream),
            _ => Ok(()),
        });
        // An error is stored, as cudarc does in a drop, and the device's next call returns it.
        self.stream.context().record_err(marked);
    }

    /// Makes this thread's stream wait for the last mark. The host does not wait.
    pub(in crate::backend) fn wait(&self) -> Result<()> {
        self.stream.wait(&self.event).w()
    }
}
