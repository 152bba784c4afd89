//! The cache's tensors: one `[pages, 2, heads, page_size, head_dim]` per layer.

use candle_core::{Device, Result, Tensor};

use super::config::Geometry;
use super::workspace::SharedWorkspace;
use super::{CacheConfig, LayerShape};
use crate::backend::cpu::{fits_in_memory, with_float, zeroed};
use crate::backend::runs_on_host;
use crate::error::Check;
use crate::ops::gather::gather;
use crate::ops::keep_accepted::{self, Moves};

/// A processor's prefetcher runs to the end of such a page of memory. Where a head's rows in a page of
/// the cache end there too, it fetches nothing that goes unread. Loads do not straddle lines either.
const ALIGNMENT: usize = 4096;

#[derive(Debug)]
pub(super) struct Storage {
    /// This comes first, so that it has waited for other threads before the layers are freed.
    pub(super) workspace: SharedWorkspace,
    pub(super) layers: Vec<Tensor>,
    /// The K and V views of each layer, made once so that appending makes none.
    halves: Vec<[Tensor; 2]>,
}

impl Storage {
    pub(super) fn new(config: &CacheConfig, geometry: Geometry, device: &Device) -> Result<Self> {
        let Geometry { pages, page_size, bytes, .. } = geometry;
        let refusal = |cause: &dyn std::fmt::Display| {
            let found = format_args!("takes {bytes} bytes");
            Check("KvCache::new").refusal(
                "config",
                found,
                format_args!("a size that can be allocated ({cause})"),
            )
        };
        // A system that overcommits would grant the layers one by one, and kill the process when
        // they fill. It does refuse a single request for more than it has.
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
        let allocate = |&LayerShape { heads, head_dim }: &LayerShape| {
            let dims = [pages, 2, heads, page_size, head_dim];
            #[cfg(feature = "metal")]
            if let Device::Metal(device) = device {
                return crate::backend::metal::zeros(&dims, config.dtype, device)
                    .map_err(|error| refusal(&error));
            }
            if !device.is_cpu() {
                return Tensor::zeros(&dims, config.dtype, device).map_err(|error| refusal(&error));
            }
            // `Tensor::zeros` aborts when host memory is short.
            with_float!(config.dtype, T => {
                let (len, padding) = (dims.iter().product(), ALIGNMENT / size_of::<T>());
                let zeros = zeroed::<T>(len + padding).ok_or_else(|| refusal(&"out of memory"))?;

                let skipped = zeros.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<T>();
                Tensor::from_vec(zeros, len + padding, device)?.narrow(0, skipped, len)?.reshape(&dims)
            })
        };
        let layers = config.layers.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let half = |layer: &Tensor, index| layer.narrow(1, index, 1)?.squeeze(1);
        let halves = layers.iter().map(|layer| Ok([half(layer, 0)?, half(layer, 1)?]));
        let halves = halves.collect::<Result<_>>()?;
        Ok(Self { workspace: SharedWorkspace::new(device)?, layers, halves })
    }

    pub(super) fn device(&self) -> &Device {
        self.layers[0].device()
    }

    /// Drops the table of the step before.
    pub(super) fn forget_table(&mut self) -> Result<()> {
        let mut workspace = self.workspace.enter()?;
        workspace.table = None;
        // A pass that panicked in a capture has left them frozen.
        workspace.arrivals.is_frozen = false;
        Ok(())
    }

    /// Makes `moves` in every layer.
    ///
    /// # Safety
    /// The places are in this cache, and no sequence writes one that another uses.
    pub(super) unsafe fn make_moves(&mut self, moves: &Moves) -> Result<()> {
        if moves.all().is_empty() {
            return Ok(());
        }
        let _in_order = self.workspace.enter()?;
        // SAFETY: the caller's promise, and each layer is a whole tensor of its own.
        unsafe { keep_accepted::apply(&self.layers, moves) }
    }

    /// A layer's keys and values, each `[pages, heads, page_size, head_dim]`.
    pub(super) fn halves(&self, check: Check, layer: usize) -> Result<&[Tensor; 2]> {
        let layers = self.halves.len();
        check.value(layer < layers, "layer", layer, format_args!("an index below {layers}"))?;
        Ok(&self.halves[layer])
    }

    /// The first `length` keys and values in `pages`: views if one page holds them, and else copies.
    pub(super) fn read(
        &self,
        check: Check,
        layer: usize,
        pages: &[u32],
        length: usize,
    ) -> Result<(Tensor, Tensor)> {
        let [keys, values] = self.halves(check, layer)?;
        let page_size = keys.dim(2)?;
        let on_gpu = (!runs_on_host(self.device())).then(|| self.workspace.enter()).transpose()?;
        if on_gpu.is_some() && pages.len() > 1 {
            let page_count = keys.dim(0)?;
            assert!(length <= pages.len() * page_size);
            assert!(pages.iter().all(|&page| (page as usize) < page_count));
            // SAFETY: asserted just above.
            let both = unsafe { gather(&self.layers[layer], pages, length) }?;
            return Ok((both.get(0)?, both.get(1)?));
        }
        let join = |half: &Tensor| {
            let pages = if pages.is_empty() { &[0] } else { pages };
            let pieces = pages.iter().enumerate().map(|(index, &page)| {
                let filled = page_size.min(length - index * page_size);
                half.narrow(0, page as usize, 1)?.squeeze(0)?.narrow(1, 0, filled)
            });
            Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, 1)
        };
        Ok((join(keys)?, join(values)?))
    }
}
