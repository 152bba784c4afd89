//! Compaction of a cache after speculative decoding.
//!
//! `moves` turns each sequence's accepted indices into copies and swaps of slots. The kernels then
//! make those moves in every layer.

mod cpu;
mod gpu;
mod moves;

use candle_core::{Result, Tensor};

pub(crate) use moves::Moves;

use crate::backend::cpu::Output;
use crate::backend::gpu::{Plan, View};
use crate::backend::{self, Many, Operator};
use crate::error::Check;
use crate::layout::Place;

const CHECK: Check = Check("keep_accepted");

/// The most layers that one GPU call takes, which is more than any model has. There is a limit
/// because locking each layer takes a few stack frames.
const LAYERS_PER_LAUNCH: usize = 256;

/// Which of a sequence's drafted tokens stay in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Draft<'a> {
    /// The tokens in the cache, drafted ones included.
    pub length: usize,
    /// How many of them, at the end, are drafts.
    pub drafted: usize,
    /// Indices into the drafts, in the order in which they are to stand.
    pub accepted: &'a [usize],
}

/// Moves each sequence's accepted draft tokens to the front of its drafts, in every layer.
///
/// Layers are `[B, 2, H, S, D]`, as any views in any dtype of whole bytes, with one [`Draft`] per
/// sequence. With `base = length - drafted`, slot `base + i` receives what slot `base + accepted[i]`
/// held before the call. `accepted` comes in any order, and all other slots keep their bits.
///
/// # Errors
/// If a shape or device does not fit, `length > S`, `drafted > length`, an index is repeated or out
/// of range, or layers overlap, repeat an element or track gradients. Nothing is written then.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_decode::kv_cache::{Draft, keep_accepted};
///
/// let layer = Tensor::arange(0u8, 8, &Device::Cpu)?.reshape((1, 2, 1, 4, 1))?;
/// keep_accepted(&[layer.clone()], &[Draft { length: 4, drafted: 3, accepted: &[2, 0] }])?;
/// assert_eq!(layer.flatten_all()?.to_vec1::<u8>()?, [0, 3, 1, 3, 4, 7, 5, 7]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn keep_accepted(layers: &[Tensor], drafts: &[Draft<'_>]) -> Result<()> {
    let mut capacity = usize::MAX;
    for (index, layer) in layers.iter().enumerate() {
        let name = format_args!("layers[{index}]");
        match *layer.dims() {
            [batch, 2, _, slots, _] if batch == drafts.len() => capacity = capacity.min(slots),
            _ => {
                let batch = drafts.len();
                let expected =
                    format_args!("[{batch}, 2, heads, slots, head_dim] for {batch} drafts");
                return Err(CHECK.wrong_shape(name, layer, expected));
            }
        }
        CHECK.whole_bytes(name, layer.dtype())?;
        CHECK.same_device(name, layer, &layers[0])?;
        CHECK.writable(name, layer)?;
        backend::check_host_storage(layer)?;
    }
    if let Some((first, second)) = backend::first_overlap(layers) {
        let found = format_args!("overlaps `layers[{first}]`");
        return Err(CHECK.refusal(format_args!("layers[{second}]"), found, "separate elements"));
    }

    let mut moves = Moves::default();
    for (page, draft) in drafts.iter().enumerate() {
        CHECK.value(
            draft.length <= capacity,
            format_args!("drafts[{page}].length"),
            draft.length,
            format_args!("at most the {capacity} slots of a layer"),
        )?;
        moves.push(CHECK, page, draft, |slot| Place { page, slot })?;
    }
    // SAFETY: the checks above cover the layers' shapes, dtypes and device, and show that they are
    // writable and apart. Each draft's moves stay in its own page and below its length, which fits
    // every layer.
    unsafe { apply([(layers, &moves)]) }
}

/// Makes each group's moves in every one of its layers.
///
/// Moves cannot be undone, or made twice. So a GPU gets all groups in one call, which it runs whole
/// or not at all.
///
/// # Safety
/// The layers are `[pages, 2, H, page_size, D]` in dtypes of whole bytes. They are writable and on
/// one device, and those of one group do not overlap. Every layer holds every place of its group's
/// moves. No sequence writes memory that another uses, in its own group or any other.
pub(crate) unsafe fn apply<'a>(
    groups: impl IntoIterator<Item = (&'a [Tensor], &'a Moves)>,
) -> Result<()> {
    let mut layers = Vec::new();
    let mut moves = Vec::new();
    for (group, group_moves) in groups.into_iter().filter(|(_, moves)| !moves.all().is_empty()) {
        layers.extend(group.iter().filter(|layer| !layer.dims().contains(&0)));
        moves.resize(layers.len(), group_moves);
    }
    let on_host = layers.first().is_none_or(|layer| backend::runs_on_host(layer.device()));
    let layers_per_call = if on_host { 1 } else { LAYERS_PER_LAUNCH };
    for (layers, moves) in layers.chunks(layers_per_call).zip(moves.chunks(layers_per_call)) {
        // SAFETY: the caller guarantees that the layers are writable and hold every place, and that
        // the writes are apart, which is then true of any subset. Empty layers have been left out.
        unsafe { backend::write(&KeepAccepted { moves }, layers.to_vec(), ()) }?;
    }
    Ok(())
}

/// The compaction operator. Its outputs are the layers, and it has no inputs.
struct KeepAccepted<'a> {
    /// The moves to make in each layer. The layers of a group are adjacent, and share theirs.
    moves: &'a [&'a Moves],
}

// SAFETY: every layer holds the places of its moves, and a thread touches only its own unit of each
// place.
unsafe impl Operator for KeepAccepted<'_> {
    type Outputs = Many;
    type Inputs = ();

    fn name(&self) -> &'static str {
        CHECK.0
    }

    unsafe fn cpu(&self, layers: Vec<Output<'_>>, (): ()) -> Result<()> {
        // SAFETY: only `apply` makes this operator, and its caller guarantees that no sequence
        // writes a place that another uses.
        layers.iter().zip(self.moves).for_each(|(layer, moves)| unsafe { cpu::run(layer, moves) });
        Ok(())
    }

    fn gpu(&self, plan: &mut Plan, layers: Vec<View<'_>>, (): ()) -> Result<()> {
        gpu::plan(plan, &layers, self.moves)
    }
}
