//! What a cache keeps on its GPU beside the pages, and the order among the threads that use it.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result};

use crate::backend::ThreadOrder;
use crate::ops::attention::Arrivals;
use crate::ops::step_table::StepTable;

/// What the calls of a step have depended on, beside the step table. This decides whether a graph
/// can replay them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trace {
    /// The name of the first call whose result the host computed from the step's lengths or pages.
    pub(super) host_call: Option<&'static str>,
    /// The number of positions in the shortest RoPE tables that were used.
    pub(super) rope_positions: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Workspace {
    /// Orders the launches of different threads. A kernel that overtook the upload of its step
    /// table would write to wild addresses.
    threads: ThreadOrder,
    /// The current step's step table, once a call has needed it.
    pub(super) step_table: Option<StepTable>,
    pub(super) trace: Trace,
    /// The counters that the attention launches keep from call to call.
    pub(super) arrivals: Arrivals,
}

/// A workspace that one thread holds for its launches. Dropping it marks those launches, so that
/// the next thread's are ordered after them.
pub(super) struct Entered<'a>(MutexGuard<'a, Workspace>);

impl Deref for Entered<'_> {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.0
    }
}

impl DerefMut for Entered<'_> {
    fn deref_mut(&mut self) -> &mut Workspace {
        &mut self.0
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.threads.mark();
    }
}

/// The workspace behind its lock. A cache makes its launches while it holds the lock, so they run
/// one after another.
#[derive(Debug)]
pub(super) struct SharedWorkspace(Mutex<Workspace>);

impl SharedWorkspace {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self(Mutex::new(Workspace {
            threads: ThreadOrder::new(device)?,
            step_table: None,
            trace: Trace::default(),
            arrivals: Arrivals::default(),
        })))
    }

    /// Orders the calling thread's next launches after all earlier ones on this cache.
    pub(super) fn enter(&self) -> Result<Entered<'_>> {
        let mut workspace = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        workspace.threads.take_over()?;
        Ok(Entered(workspace))
    }

    /// The workspace, without ordering any launches. This is for callers that launch nothing.
    pub(super) fn get_mut(&mut self) -> &mut Workspace {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that the host computed the result of `call`, unless an earlier call is recorded.
    pub(super) fn note_host_call(&self, call: &'static str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).trace.host_call.get_or_insert(call);
    }
}
