//! The cache's tensors: allocating them, moving tokens within them, and reading tokens back.
//!
//! Each layer is a view `[pages, 2, heads, page_size, head_dim]` of a buffer `[pages, elements]`.
//! One page of a buffer holds one or more layers of the group that has taken it:
//!
//! ```text
//! [ layer a: keys | layer a: values | layer b: keys | layer b: values | ... ]
//! ```

use std::ops::Range;

use candle_core::{DType, Device, Error, Result, Tensor, TensorId};

use super::CacheConfig;
use super::config::Geometry;
use super::groups::Groups;
use super::workspace::SharedWorkspace;
use crate::backend::cpu::{aligned_zeros, fits_in_memory};
use crate::backend::runs_on_host;
use crate::error::Check;
use crate::layout::HeldPages;
use crate::ops::gather::gather;
use crate::ops::keep_accepted::{self, Moves};
use crate::ops::paged_layer::{PagedLayer, Scales};

/// The alignment of the buffers on the CPU, which is one page of virtual memory. The hardware
/// prefetcher runs to the end of such a page. If a head's rows in a page of the cache end there
/// too, it prefetches nothing that goes unread. Aligned loads do not straddle cache lines either.
const ALIGNMENT: usize = 4096;

#[derive(Debug)]
pub(super) struct Storage {
    /// This field comes first because dropping it waits for other threads' launches, which must end
    /// before the layers are freed.
    pub(super) workspace: SharedWorkspace,
    pub(super) layers: Vec<PagedLayer>,
    /// The tensors of each group's layers.
    groups: Vec<Vec<Tensor>>,
}

fn zeros(len: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    match device {
        #[cfg(feature = "metal")]
        Device::Metal(device) => crate::backend::metal::zeros(&[len], dtype, device),
        // `Tensor::zeros` aborts when host memory is short.
        Device::Cpu => aligned_zeros(len, dtype, ALIGNMENT),
        _ => Tensor::zeros(len, dtype, device),
    }
}

/// Views a layer of shape `dims` in a buffer `[pages, elements]`. The layer begins at element
/// `start` of each page.
fn view_of(buffer: &Tensor, start: usize, dims: [usize; 5]) -> Result<Tensor> {
    let [_, _, heads, page_size, head_dim] = dims;
    let own = buffer.narrow(1, start, 2 * heads * page_size * head_dim)?;
    if own.dims() == buffer.dims() {
        return own.reshape(&dims);
    }
    // `reshape` would copy a view with gaps. `unfold` does not copy, but it computes sizes in f32,
    // which is inexact for very large pages. So the resulting shape is checked.
    let mut sizes = [head_dim, page_size, heads].into_iter();
    let view = sizes.try_fold(own, |view, size| view.unfold(1, size, size))?;
    let view = view.permute([0, 1, 4, 3, 2])?;
    if view.dims() != dims {
        return Err(Error::msg("pages this large cannot hold layers of different shapes"));
    }
    Ok(view)
}

impl Storage {
    pub(super) fn new(
        config: &CacheConfig,
        geometry: Geometry,
        groups: &Groups,
        device: &Device,
    ) -> Result<Self> {
        let Geometry { page_size, bytes, .. } = geometry;
        let pages = geometry.pages * groups.windows.len();
        let refusal = |cause: &dyn std::fmt::Display| {
            let found = format_args!("takes {bytes} bytes");
            Check("KvCache::new").refusal(
                "config",
                found,
                format_args!("a size that can be allocated ({cause})"),
            )
        };
        // A system that overcommits memory would grant the buffers one by one, and kill the process
        // when they fill. It does refuse a single request for more than it has, so the total is
        // tried first.
        if device.is_cpu() && !fits_in_memory::<u8>(bytes) {
            return Err(refusal(&"out of memory"));
        }
        #[cfg(feature = "metal")]
        if let Device::Metal(device) = device
            && let free = crate::backend::metal::free_bytes(device)
            && bytes > free
        {
            return Err(refusal(&format_args!("the GPU has {free} left")));
        }
        let buffers = groups.widths.iter().map(|width| {
            let elements = 2 * page_size * width;
            zeros(pages * elements, config.dtype, device)?.reshape((pages, elements))
        });
        let buffers = buffers.collect::<Result<Vec<_>>>().map_err(|error| refusal(&error))?;

        let mut layers = Vec::new();
        let mut by_group = vec![Vec::new(); groups.windows.len()];
        for (shape, home) in config.layers.iter().zip(&groups.homes) {
            let dims = [pages, 2, shape.heads, page_size, shape.head_dim];
            let tensor = view_of(&buffers[home.buffer], 2 * page_size * home.offset, dims)
                .map_err(|error| refusal(&error))?;
            let scales = if config.dtype == DType::F8E4M3 { shape.scales } else { Scales::ONE };
            by_group[home.group].push(tensor.clone());
            layers.push(PagedLayer::new(tensor, home.group, shape.window, scales)?);
        }
        Ok(Self { workspace: SharedWorkspace::new(device)?, layers, groups: by_group })
    }

    /// An ID of this cache, which no other cache ever has.
    pub(super) fn id(&self) -> TensorId {
        self.layers[0].tensor.id()
    }

    pub(super) fn device(&self) -> &Device {
        self.layers[0].tensor.device()
    }

    /// Drops the previous step's step table.
    pub(super) fn forget_step_table(&mut self) -> Result<()> {
        let mut workspace = self.workspace.enter()?;
        workspace.step_table = None;
        // A pass that panicked during a graph capture would have left the counters frozen.
        workspace.arrivals.is_frozen = false;
        Ok(())
    }

    /// Makes each group's moves in its layers.
    ///
    /// # Safety
    /// Every place in `moves` must lie in this cache, and no sequence may write a place that
    /// another uses.
    pub(super) unsafe fn make_moves(&mut self, moves: &[Moves]) -> Result<()> {
        if moves.iter().all(|moves| moves.all().is_empty()) {
            return Ok(());
        }
        let _in_order = self.workspace.enter()?;
        let mut groups = self.groups.iter().zip(moves);
        // SAFETY: the layers are this cache's own writable views on one device, and those of one
        // group share no element. The caller guarantees that the places lie in them, and that no
        // sequence writes a place that another uses.
        groups.try_for_each(|(layers, moves)| unsafe { keep_accepted::apply(layers, moves) })
    }

    pub(super) fn layer(&self, check: Check, layer: usize) -> Result<&PagedLayer> {
        let layers = self.layers.len();
        check.value(layer < layers, "layer", layer, format_args!("an index below {layers}"))?;
        Ok(&self.layers[layer])
    }

    /// The keys and values in `slots` of a sequence, where `slots` ends at the sequence's length.
    /// They are views if they need no conversion and one page holds them, and copies otherwise.
    pub(super) fn read(
        &self,
        check: Check,
        layer: usize,
        held: HeldPages<'_>,
        slots: Range<usize>,
    ) -> Result<(Tensor, Tensor)> {
        let own = self.layer(check, layer)?;
        let (_, _, heads, page_size, head_dim) = own.tensor.dims5()?;
        let expected = format_args!("at most the sequence's length, {}", slots.end);
        check.value(slots.start <= slots.end, "start", slots.start, expected)?;
        let first_held = held.first * page_size;
        if slots.start < first_held {
            let found = format_args!("{layer} has freed the pages before token {first_held}");
            let expected =
                format_args!("a call of `read_from` that starts at {first_held} or later");
            return Err(check.refusal("layer", found, expected));
        }

        let _in_order =
            (!runs_on_host(self.device())).then(|| self.workspace.enter()).transpose()?;
        let is_fp8 = own.tensor.dtype() == DType::F8E4M3;
        let pages = &held.pages[slots.start / page_size - held.first..];
        let first_slot = slots.start % page_size;
        let both = if is_fp8 && slots.is_empty() {
            // Metal has no empty buffers.
            Tensor::zeros((2, heads, 1, head_dim), DType::F32, self.device())?.narrow(2, 0, 0)?
        } else if is_fp8 || pages.len() > 1 {
            gather(own, pages, first_slot..first_slot + slots.len())?
        } else {
            let page = pages.first().map_or(0, |&page| page as usize);
            own.tensor.narrow(0, page, 1)?.squeeze(0)?.narrow(2, first_slot, slots.len())?
        };
        let half = |index| both.narrow(0, index, 1)?.squeeze(0);
        Ok((half(0)?, half(1)?))
    }
}
