//! Captures the work of candle's stream in a CUDA graph. The stream stays usable after any error.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream, result};
use candle_core::{CpuStorage, CudaStorage, Device, Error, InplaceOp1, Layout, Result, Tensor};

/// While this value lives, candle keeps the small uploads that its operators make on this thread,
/// such as their strides. A capture cannot upload anything, but it can use the kept uploads of an
/// earlier pass.
pub(crate) struct KeptUploads {
    /// candle's guard, which is boxed because candle does not export its type.
    _guard: Box<dyn std::any::Any>,
}

impl KeptUploads {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { _guard: Box::new(device.as_cuda_device()?.enable_cuda_graph_htod_cache()) })
    }
}

/// An instantiated CUDA graph, and the stream from which it was captured.
pub(crate) struct Graph {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
}

// SAFETY: the driver lets any thread use a graph, as long as only one does at a time. That holds
// because `Graph` is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `work` asks of the device, without running it. The stream is usable afterwards,
    /// even if `work` fails or panics.
    ///
    /// # Safety
    /// The device has no second stream, and no other thread uses this one meanwhile.
    pub(crate) unsafe fn capture(
        device: &Device,
        _: &KeptUploads,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        // SAFETY: the caller guarantees that this is the device's only stream, and that no other
        // thread uses it during the capture.
        let mut capture = unsafe { Capture::begin(&stream) }?;
        let work_result = work();
        let graph = capture.end();
        work_result?;
        Ok(Self { graph: graph?, stream: stream.clone() })
    }

    /// Queues the captured work on the stream.
    ///
    /// # Safety
    /// All memory that the captured work touched is still allocated, and holds what that work
    /// expects. The calling thread is the one that captured the graph.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        self.graph.launch().w()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // cudarc destroys a graph without making its context current, so that is done here.
        let context = self.stream.context();
        context.record_err(context.bind_to_thread());
    }
}

/// A capture that is under way. Dropping it ends the capture, so that a panic does not leave the
/// stream capturing.
struct Capture<'a> {
    stream: &'a Arc<CudaStream>,
    was_tracking_events: bool,
    has_ended: bool,
}

impl<'a> Capture<'a> {
    /// # Safety
    /// The conditions are those of [`Graph::capture`].
    unsafe fn begin(stream: &'a Arc<CudaStream>) -> Result<Self> {
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // A capture may not wait for an event that was recorded outside it. On a device with a
        // stream of its own, cudarc would wait for such an event for every tensor, so its tracking
        // of events is turned off.
        let was_tracking_events = stream.context().is_managing_stream_synchronization();
        if was_tracking_events {
            // SAFETY: the caller guarantees that all work until the capture ends goes to this one
            // stream, which orders it without events.
            unsafe { stream.context().disable_event_tracking() };
        }
        Ok(Self { stream, was_tracking_events, has_ended: false })
    }

    fn end(&mut self) -> Result<CudaGraph> {
        self.has_ended = true;
        let context = self.stream.context();
        // cudarc stores an error that occurs in a drop, and returns it from its next call. It is
        // taken out first, or `end_capture` would return it without ending the capture.
        let stored = context.check_err().map_err(|error| {
            Error::Msg(format!("{error:?}, as when a pass drops a tensor that it did not make"))
        });
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.stream.end_capture(flags).w();
        if graph.is_err() {
            self.abandon();
        }
        if self.was_tracking_events {
            // SAFETY: tracking was on when `begin` turned it off, so this restores the earlier
            // state.
            unsafe { context.enable_event_tracking() };
        }
        stored?;
        graph?.ok_or_else(|| Error::msg("the capture gave no graph"))
    }

    /// Ends the capture by calling the driver directly, and destroys its graph. cudarc's own call
    /// does not end it if another thread has just stored an error.
    fn abandon(&self) {
        let stream = self.stream.cu_stream();
        // SAFETY: `self.stream` keeps the stream alive, and nothing else holds the graph that is
        // destroyed.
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

/// Copies `values` to the start of `buffer`, in the order of its stream. `buffer` is a U32 tensor
/// that covers its whole storage.
pub(crate) fn upload_into(buffer: &Tensor, values: &[u32]) -> Result<()> {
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

    buffer.inplace_op1(&Upload(values))
}
