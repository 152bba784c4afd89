//! The graphs of one cache on one thread, and the memory at whose addresses they read and write.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Result, Tensor, TensorId};

use super::evidence::{Evidence, Inputs};
use super::{EagerReason, Pass};
use crate::backend::graph::{Graph, KeptUploads, discard_stored_error, upload_into};
use crate::backend::{ThreadOrder, moving_scratch};
use crate::kv_cache::{Effects, Step};

/// A megabyte, which holds 512 sequences with 150,000 pages between them.
const MIN_TABLE_WORDS: usize = 1 << 18;

pub(super) enum Outcome {
    Replayed,
    RanThePass,
    /// The pass ran, and this size will never be replayed.
    GaveUp(EagerReason),
}

struct Recording {
    graph: Graph,
    /// The graph's last node copies the logits to this view.
    logits: Tensor,
    effects: Effects,
    /// A graph that was captured with a made-up step has none until its first check. That step's inputs say
    /// nothing about the host values that the pass saw.
    evidence: Option<Evidence>,
}

pub(super) struct Recordings {
    /// candle keeps the uploads that a graph uses for each thread, and frees them when it ends.
    thread: ThreadOrder,
    /// While a step of this cache exists, so do the pages whose addresses the graphs hold.
    cache: TensorId,
    by_sequences: BTreeMap<usize, Recording>,
    /// Every graph reads its step from here.
    table: Option<Tensor>,
    /// New graphs write their logits to the start of this. Earlier ones may keep a smaller one.
    logits: Option<Tensor>,
    have_replayed: bool,
}

/// The pass, with the IDs that the step's table holds.
fn run_pass(pass: &mut Pass<'_>, step: &mut Step<'_>) -> Result<Tensor> {
    pass(&step.uploaded_ids()?, step)
}

fn have_the_same_bits(a: &Tensor, b: &Tensor) -> Result<bool> {
    let bytes = |tensor: &Tensor| {
        let mut bytes = Vec::new();
        tensor.write_bytes(&mut bytes).map(|()| bytes)
    };
    Ok((a.dims(), a.dtype()) == (b.dims(), b.dtype()) && bytes(a)? == bytes(b)?)
}

impl Recording {
    /// A copy of the logits.
    ///
    /// # Safety
    /// As [`Recordings::run`], and the table holds a step of this recording's size that its effects allow.
    unsafe fn replay(&self) -> Result<Tensor> {
        // SAFETY: the caller's promise covers the pass's memory, the cache and the table. This holds the rest.
        unsafe { self.graph.launch() }?;
        self.logits.force_contiguous()
    }
}

impl Recordings {
    pub(super) fn new(step: &Step<'_>) -> Result<Self> {
        Ok(Self {
            thread: ThreadOrder::new(step.device())?,
            cache: step.cache_id(),
            by_sequences: BTreeMap::new(),
            table: None,
            logits: None,
            have_replayed: false,
        })
    }

    pub(super) fn serve(&self, step: &Step<'_>) -> bool {
        self.cache == step.cache_id() && self.thread.is_on_its_thread()
    }

    pub(super) fn have_replayed(&self) -> bool {
        self.have_replayed
    }

    pub(super) fn len(&self) -> usize {
        self.by_sequences.len()
    }

    pub(super) fn has(&self, sequences: usize) -> bool {
        self.by_sequences.contains_key(&sequences)
    }

    /// The logits of a fresh decode step, by a capture, a check or a replay. `tokens` has an ID for each of
    /// its tokens, and `is_real` is false if the step is made up.
    ///
    /// # Safety
    /// These recordings [serve](Self::serve) the step. The pass is the same at every call, and keeps the
    /// promises of [`GraphRunner::new`](super::GraphRunner::new).
    pub(super) unsafe fn run(
        &mut self,
        pass: &mut Pass<'_>,
        tokens: &[u32],
        step: &mut Step<'_>,
        is_real: bool,
    ) -> Result<(Tensor, Outcome)> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.upload_and_run(pass, tokens, step, is_real) };
        self.thread.mark();
        outcome
    }

    /// # Safety
    /// As [`Self::run`].
    unsafe fn upload_and_run(
        &mut self,
        pass: &mut Pass<'_>,
        tokens: &[u32],
        step: &mut Step<'_>,
        is_real: bool,
    ) -> Result<(Tensor, Outcome)> {
        let device = step.device().clone();
        // SAFETY: the table is private. Only a step of this cache overwrites it, and there is one at a time.
        unsafe { step.upload_table(tokens, |words| self.upload(words, &device)) }?;
        let Some(recording) = self.by_sequences.get_mut(&tokens.len()) else {
            // SAFETY: the caller's promise.
            return unsafe { self.capture(pass, tokens, step, is_real) };
        };
        if !recording.effects.allows(step) {
            // The pass gives its own refusal.
            return Ok((run_pass(pass, step)?, Outcome::RanThePass));
        }
        // SAFETY: the caller's promise, and the table now holds this step.
        let replayed = unsafe { recording.replay() };
        if recording.evidence.as_ref().is_some_and(|known| known.covers(Inputs::of(tokens, step))) {
            let logits = replayed?;
            step.note_replay(&recording.effects)?;
            self.have_replayed = true;
            return Ok((logits, Outcome::Replayed));
        }

        // The pass runs last, so that its keys and values are those that stay in the cache.
        let logits = run_pass(pass, step)?;
        let reason = match replayed.and_then(|replayed| have_the_same_bits(&replayed, &logits)) {
            Ok(true) => {
                let inputs = Inputs::of(tokens, step);
                recording
                    .evidence
                    .get_or_insert_with(|| Evidence::captured_with(inputs))
                    .add(inputs);
                return Ok((logits, Outcome::RanThePass));
            }
            Ok(false) => EagerReason::ReplayDiffered,
            Err(error) => EagerReason::failed(&error),
        };
        self.by_sequences.remove(&tokens.len());
        Ok((logits, Outcome::GaveUp(reason)))
    }

    /// Returns the table. If it has to grow, every graph goes, since each has the old one's address.
    fn upload(&mut self, words: &[u32], device: &Device) -> Result<Tensor> {
        let table = match &self.table {
            Some(table) if table.elem_count() >= words.len() => table,
            _ => {
                let room = (2 * words.len()).max(MIN_TABLE_WORDS);
                let table = Tensor::zeros(room, DType::U32, device)?;
                self.by_sequences.clear();
                self.table.insert(table)
            }
        };
        upload_into(table, words)?;
        Ok(table.clone())
    }

    /// A contiguous view with the shape and dtype of `logits`, for a new graph to write.
    fn room_for(&mut self, logits: &Tensor) -> Result<Tensor> {
        let (len, dtype) = (logits.elem_count(), logits.dtype());
        let room = match self.logits.take() {
            Some(room) if room.elem_count() >= len && room.dtype() == dtype => room,
            _ => Tensor::zeros(len.next_power_of_two(), dtype, logits.device())?,
        };
        self.logits.insert(room).narrow(0, 0, len)?.reshape(logits.shape())
    }

    /// Runs the pass for the step's logits, which also loads its kernels and uploads, and then captures it.
    ///
    /// # Safety
    /// As [`Self::run`].
    unsafe fn capture(
        &mut self,
        pass: &mut Pass<'_>,
        tokens: &[u32],
        step: &mut Step<'_>,
        is_real: bool,
    ) -> Result<(Tensor, Outcome)> {
        let device = step.device().clone();
        let uploads = KeptUploads::new(&device)?;
        let scratch_uses = moving_scratch::uses();
        let logits = run_pass(pass, step)?;
        let obstacle = |effects: &Effects| match effects.host_call() {
            Some(call) => Some(EagerReason::HostCall { call }),
            None => (moving_scratch::uses() > scratch_uses).then_some(EagerReason::QuantizedLinear),
        };
        if let Some(reason) = obstacle(&step.effects()) {
            return Ok((logits, Outcome::GaveUp(reason)));
        }

        let captured = self.room_for(&logits).and_then(|room| {
            let store = |logits: &Tensor| {
                room.flatten_all()?.slice_set(&logits.flatten_all()?.contiguous()?, 0, 0)
            };
            store(&logits)?;
            // SAFETY: the caller's promise.
            let graph = step.without_growing(|step| unsafe {
                Graph::capture(&device, &uploads, || store(&run_pass(pass, step)?))
            })?;
            let evidence = is_real.then(|| Evidence::captured_with(Inputs::of(tokens, step)));
            Ok(Recording { graph, logits: room, effects: step.effects(), evidence })
        });
        drop(uploads);
        let reason = match captured {
            Ok(recording) => match obstacle(&recording.effects) {
                Some(reason) => reason,
                None => {
                    self.by_sequences.insert(tokens.len(), recording);
                    return Ok((logits, Outcome::RanThePass));
                }
            },
            Err(error) => EagerReason::failed(&error),
        };
        // A pass that stashes its latest tensor now holds one of the graph's, which never came to exist.
        // Dropping that is an error, so the pass drops it here and not in a later step.
        _ = run_pass(pass, step);
        discard_stored_error(&device);
        Ok((logits, Outcome::GaveUp(reason)))
    }
}
