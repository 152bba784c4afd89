//! Captures the work of candle's stream in a CUDA graph, in a way that survives every error.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream, result};
use candle_core::{CpuStorage, CudaStorage, Device, Error, InplaceOp1, Layout, Result, Tensor};

/// While this lives, candle keeps the small uploads that its operators make on this thread, such as their
/// strides. A capture can make no upload, but can use those of an earlier run.
pub(crate) struct KeptUploads {
    /// candle does not export the type of its guard.
    _guard: Box<dyn std::any::Any>,
}

impl KeptUploads {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { _guard: Box::new(device.as_cuda_device()?.enable_cuda_graph_htod_cache()) })
    }
}

pub(crate) struct Graph {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
}

// SAFETY: the driver lets any thread use a graph, as long as only one does at a time. This is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `work` asks of the device, without running it. The stream works afterwards, even if
    /// `work` fails or panics.
    ///
    /// # Safety
    /// The device has no second stream, and no other thread uses this one meanwhile.
    pub(crate) unsafe fn capture(
        device: &Device,
        _: &KeptUploads,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        // SAFETY: the caller's promise.
        let mut capture = unsafe { Capture::begin(&stream) }?;
        let worked = work();
        let graph = capture.end();
        worked?;
        Ok(Self { graph: graph?, stream: stream.clone() })
    }

    /// # Safety
    /// All memory that the captured work touched is still there, and holds what that work expects. This is
    /// the thread that captured it.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        self.graph.launch().w()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // cudarc destroys a graph without making its context current.
        let context = self.stream.context();
        context.record_err(context.bind_to_thread());
    }
}

/// A capture that is under way.
struct Capture<'a> {
    stream: &'a Arc<CudaStream>,
    was_tracking_events: bool,
    has_ended: bool,
}

impl<'a> Capture<'a> {
    /// # Safety
    /// As [`Graph::capture`].
    unsafe fn begin(stream: &'a Arc<CudaStream>) -> Result<Self> {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // A capture may not wait for an event from outside it, as cudarc would for every tensor of a device
        // with a stream of its own.
        let was_tracking_events = stream.context().is_managing_stream_synchronization();
        if was_tracking_events {
            // SAFETY: by the caller's promise, all work meanwhile goes to this one stream, which orders it.
            unsafe { stream.context().disable_event_tracking() };
        }
        Ok(Self { stream, was_tracking_events, has_ended: false })
    }

    fn end(&mut self) -> Result<CudaGraph> {
        self.has_ended = true;
        let context = self.stream.context();
        // cudarc stores the error of a drop for its next call, which would then not end the capture.
        let stored = context.check_err().map_err(|error| {
            Error::Msg(format!("{error:?}, as when a pass drops a tensor that it did not make"))
        });
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.stream.end_capture(flags).w();
        if graph.is_err() {
            self.abandon();
        }
        if self.was_tracking_events {
            // SAFETY: this restores what `begin` found.
            unsafe { context.enable_event_tracking() };
        }
        stored?;
        graph?.ok_or_else(|| Error::msg("the capture gave no graph"))
    }

    /// Ends the capture past cudarc, which skips that if another thread has just stored an error.
    fn abandon(&self) {
        let stream = self.stream.cu_stream();
        // SAFETY: the stream is live, and nothing else has the graph.
        unsafe {
            if result::stream::is_capturing(stream)
                .is_ok_and(|status| status != CU_STREAM_CAPTURE_STATUS_NONE)
                && let Ok(graph) = result::stream::end_capture(stream)
            {
                _ = result::graph::destroy(graph);
            }
        }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = self.end();
        }
    }
}

/// Discards the error that cudarc has stored from a drop, so that it does not fail an unrelated call.
pub(crate) fn discard_stored_error(device: &Device) {
    if let Device::Cuda(device) = device {
        _ = device.cuda_stream().context().check_err();
    }
}

/// Overwrites the start of `buffer`, a whole U32 tensor, in the order of its stream.
pub(crate) fn upload_into(buffer: &Tensor, words: &[u32]) -> Result<()> {
    struct Upload<'a>(&'a [u32]);

    impl InplaceOp1 for Upload<'_> {
        fn name(&self) -> &'static str {
            "upload"
        }

        fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
            Err(Error::msg("upload: the buffer is on the CPU, expected CUDA"))
        }

        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
            let stream = storage.device.cuda_stream();
            stream.memcpy_htod(self.0, storage.as_cuda_slice_mut::<u32>()?).w()
        }
    }

    buffer.inplace_op1(&Upload(words))
}
