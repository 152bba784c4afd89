//! What a recording of a forward pass needs from a step: see [`crate::graph`].

use candle_core::{Device, Result, Tensor, TensorId};

use super::Step;
use super::workspace::Trace;
use crate::backend;
use crate::ops::attention::Arrivals;
use crate::ops::step_table::{StepTable, TableLayout};

/// What a pass did with its step, which a replay has to stand in for.
#[derive(Debug)]
pub(crate) struct Effects {
    trace: Trace,
    appended: Vec<bool>,
    /// The graph has the address of these counters, and the cache may replace its own by larger ones.
    _arrivals: Arrivals,
}

impl Effects {
    /// A call that the pass made, whose result a replay could not make anew.
    pub(crate) fn host_call(&self) -> Option<&'static str> {
        self.trace.host_call
    }

    /// Whether the pass would accept the step's positions.
    pub(crate) fn allows(&self, step: &Step<'_>) -> bool {
        let positions = step.host_positions().iter();
        let highest = positions.fold(0, |highest, &position| highest.max(position as usize));
        self.trace.rope_positions.is_none_or(|rows| highest < rows)
    }
}

impl Step<'_> {
    pub(crate) fn device(&self) -> &Device {
        self.cache.storage.device()
    }

    /// No two caches ever have the same.
    pub(crate) fn cache_id(&self) -> TensorId {
        self.cache.storage.id()
    }

    pub(crate) fn host_positions(&self) -> &[u32] {
        &self.packing.positions
    }

    /// Whether every sequence brings one token, and nothing has been appended yet.
    pub(crate) fn is_fresh_decode(&self) -> bool {
        self.packing.tokens() > 0 && self.packing.is_decode() && !self.appended.contains(&true)
    }

    /// Makes a decode step's table, with an ID for each token, and has `upload` put it on the device.
    ///
    /// # Safety
    /// `upload` returns a whole U32 tensor on the step's device that starts with the words. Nothing changes
    /// them for as long as this is the step's table.
    pub(crate) unsafe fn upload_table(
        &mut self,
        ids: &[u32],
        upload: impl FnOnce(&[u32]) -> Result<Tensor>,
    ) -> Result<()> {
        let Some(target) = backend::target(self.device())? else { return Ok(()) };
        let (mut layout, mut words) = TableLayout::new(&self.packing, &target)?;
        layout.work.make_room_for_replays();
        words[layout.ids_at as usize..][..self.packing.tokens()].copy_from_slice(ids);
        let mut workspace = self.cache.storage.workspace.enter()?;
        workspace.trace = Trace::default();
        workspace.table = Some(StepTable { target, layout, words: upload(&words)? });
        Ok(())
    }

    /// A copy of the IDs that [`Step::upload_table`] was given.
    pub(crate) fn uploaded_ids(&self) -> Result<Tensor> {
        self.copy_of(|layout| layout.ids_at, self.packing.tokens(), &[])
    }

    /// Runs `work`, in which the cache may not allocate anything that it keeps. Inside a capture, that
    /// memory would belong to the graph.
    pub(crate) fn without_growing<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        self.cache.storage.workspace.get_mut().arrivals.is_frozen = true;
        let result = work(self);
        self.cache.storage.workspace.get_mut().arrivals.is_frozen = false;
        result
    }

    /// What has been done with the step since its table was uploaded.
    pub(crate) fn effects(&mut self) -> Effects {
        let workspace = self.cache.storage.workspace.get_mut();
        let (trace, _arrivals) = (workspace.trace, workspace.arrivals.clone());
        Effects { trace, appended: self.appended.clone(), _arrivals }
    }

    /// Notes that a replay has appended what the recorded pass did.
    pub(crate) fn note_replay(&mut self, effects: &Effects) -> Result<()> {
        // Leaving the workspace marks the replay for a thread that takes the cache over.
        drop(self.cache.storage.workspace.enter()?);
        self.appended.clone_from(&effects.appended);
        Ok(())
    }
}
