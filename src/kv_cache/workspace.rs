//! What a cache keeps on its GPU beside the pages, and the order among the threads that use it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{Device, Result};

use crate::backend;
use crate::ops::attention::Arrivals;
use crate::ops::step_table::StepTable;

#[derive(Debug)]
pub(super) struct Workspace {
    device: Device,
    last_thread: ThreadId,
    /// The table of the current step, once something has needed it.
    pub(super) table: Option<StepTable>,
    pub(super) arrivals: Arrivals,
}

impl Workspace {
    /// Under `Device::new_cuda` each thread has a stream of its own, and nothing orders them. A kernel that
    /// overtook the upload of its table would write to wild addresses, so a thread that takes over waits.
    fn take_over(&mut self) -> Result<()> {
        let thread = thread::current().id();
        if self.last_thread != thread {
            backend::wait_for_other_threads(&self.device)?;
            self.last_thread = thread;
        }
        Ok(())
    }
}

/// Memory is freed in the order of the freeing thread's stream, so that thread has to take over too.
impl Drop for Workspace {
    fn drop(&mut self) {
        // A device that has failed runs nothing more.
        _ = self.take_over();
    }
}

/// A cache's launches are made while this is held, so they run one after another.
#[derive(Debug)]
pub(super) struct SharedWorkspace(Mutex<Workspace>);

impl SharedWorkspace {
    pub(super) fn new(device: &Device) -> Self {
        Self(Mutex::new(Workspace {
            device: device.clone(),
            last_thread: thread::current().id(),
            table: None,
            arrivals: Arrivals::default(),
        }))
    }

    /// Orders the calling thread's next launches after all earlier ones on this cache.
    pub(super) fn enter(&self) -> Result<MutexGuard<'_, Workspace>> {
        let mut workspace = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        workspace.take_over()?;
        Ok(workspace)
    }
}
