//! The one launch of `kernels/scatter.h` that writes both keys and values.

use candle_core::Result;

use crate::backend::gpu::Buffer::{Input, Output, Table};
use crate::backend::gpu::interface::{
    CachePlace, PACK, ScatterHalf, ScatterParams, TOKENS_PER_THREAD,
};
use crate::backend::gpu::{Plan, View, format, strides_in_units, widest_unit};
use crate::layout::{Heads, Place};

const THREADS: usize = 256;

/// There are one or two caches, and as many inputs of new rows. One more input, if there is one, holds
/// the places.
pub(super) fn plan(caches: &[View<'_>], inputs: &[View<'_>], places: &[Place]) -> Result<Plan> {
    let (new, last) = (&inputs[..caches.len()], caches.len() - 1);
    let [runs, heads, tokens, _] = Heads::new(new[0].layout).dims;
    let converts = new.iter().zip(caches).any(|(new, cache)| new.dtype != cache.dtype);
    let units =
        caches.iter().chain(new).map(|view| widest_unit(&Heads::new(view.layout), view.dtype));
    let unit = units.fold(usize::MAX, usize::min);

    let strides = |view: &View<'_>| {
        let unit = if converts { view.dtype.size_in_bytes() } else { unit };
        strides_in_units(&Heads::new(view.layout), view.dtype, unit)
    };
    let [keys, values] = [0, last].map(|half| {
        let (cache, new) = (&caches[half], &new[half]);
        let [.., head_dim] = Heads::new(new.layout).dims;
        let pieces = match converts {
            true => head_dim.div_ceil(PACK),
            false => head_dim * new.dtype.size_in_bytes() / unit,
        };
        ScatterHalf {
            from: strides(new),
            to: strides(cache),
            pieces: pieces as u64,
            head_dim: head_dim as u64,
            format: format(new.dtype),
        }
    });
    let rows = runs * heads * tokens.div_ceil(TOKENS_PER_THREAD);
    let blocks = [keys, values].map(|half| (rows * half.pieces as usize).div_ceil(THREADS));
    let [key_blocks, runs, heads, tokens] =
        [blocks[0], runs, heads, tokens].map(|size| size as u64);

    let mut plan = Plan::default();
    let places = if inputs.len() > caches.len() {
        Input(caches.len())
    } else {
        plan.upload(places.iter().map(|&place| CachePlace::from(place)));
        Table
    };
    plan.launch(
        if converts { format!("{:?}", caches[0].dtype) } else { unit.to_string() },
        (blocks[..=last].iter().sum(), THREADS),
        ScatterParams { keys, values, key_blocks, runs, heads, tokens },
        [Output(0), Output(last), Input(0), Input(last), places],
    )?;
    Ok(plan)
}
