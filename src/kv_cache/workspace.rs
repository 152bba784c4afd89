//! What a cache keeps on its GPU beside the pages, and the order among the threads that use it.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result};

use crate::backend::ThreadOrder;
use crate::ops::attention::Arrivals;
use crate::ops::step_table::StepTable;

/// What the calls of a step have depended on, beside its table.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trace {
    /// The first call whose result the host made from the step's lengths or pages.
    pub(super) host_call: Option<&'static str>,
    /// The positions of the shortest RoPE tables that were used.
    pub(super) rope_positions: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Workspace {
    /// A kernel that overtook the upload of its table would write to wild addresses.
    threads: ThreadOrder,
    /// The table of the current step, once something has needed it.
    pub(super) table: Option<StepTable>,
    pub(super) trace: Trace,
    pub(super) arrivals: Arrivals,
}

/// A workspace that one thread holds for its launches.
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

/// A cache's launches are made while this is held, so they run one after another.
#[derive(Debug)]
pub(super) struct SharedWorkspace(Mutex<Workspace>);

impl SharedWorkspace {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self(Mutex::new(Workspace {
            threads: ThreadOrder::new(device)?,
            table: None,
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

    /// For what launches nothing.
    pub(super) fn get_mut(&mut self) -> &mut Workspace {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_host_call(&self, call: &'static str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).trace.host_call.get_or_insert(call);
    }
}
