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

#[derive(Debug)]
pub(in crate::backend) struct Handover {
    stream: Arc<CudaStream>,
    event: CudaEvent,
}

impl Handover {
    /// There is none for a device whose threads share a stream.
    pub(in crate::backend) fn new(device: &Device) -> Result<Option<Self>> {
        let Device::Cuda(device) = device else { return Ok(None) };
        let stream = device.cuda_stream();
        if stream.cu_stream().addr() != CU_STREAM_PER_THREAD {
            return Ok(None);
        }
        Ok(Some(Self { event: stream.context().new_event(None).w()?, stream }))
    }

    /// A capture runs nothing, and an event that it recorded could not be waited for outside it.
    pub(in crate::backend) fn mark(&self) {
        let marked = self.stream.capture_status().and_then(|status| match status {
            CU_STREAM_CAPTURE_STATUS_NONE => self.event.record(&self.stream),
            _ => Ok(()),
        });
        // As with an error in a drop, the device's next call returns it.
        self.stream.context().record_err(marked);
    }

    pub(in crate::backend) fn wait(&self) -> Result<()> {
        self.stream.wait(&self.event).w()
    }
}
