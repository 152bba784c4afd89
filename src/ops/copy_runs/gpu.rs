//! Plans the one launch of `kernels/scatter.h` that writes both keys and values.
//!
//! The first blocks write the keys, and the others the values. Each thread takes one *piece* of a
//! head's row, for up to `TOKENS_PER_THREAD` tokens of a run. A piece is a unit of up to 16 bytes
//! if the bits are copied, and a pack if they are converted.

use candle_core::Result;

use super::CopyRuns;
use crate::backend::gpu::interface::{
    CachePlace, PACK, ScatterHalf, ScatterParams, TOKENS_PER_THREAD,
};
use crate::backend::gpu::{Buffer, CacheFormat, Grid, Plan, Unit, View, kernel};
use crate::layout::Heads;

const THREADS: usize = 256;

#[derive(Clone, Copy)]
enum Form {
    /// The new rows have the caches' dtype, so their bits are copied in units of this size.
    Copying(Unit),
    /// The caches have this format, and the new keys or values have another.
    Converting(CacheFormat),
}

fn choose(caches: &[View<'_>], new: &[View<'_>]) -> Result<Form> {
    if new.iter().zip(caches).any(|(new, cache)| new.dtype != cache.dtype) {
        return Ok(Form::Converting(CacheFormat::of(caches[0].dtype)?));
    }
    let widest = |view: &View<'_>| Unit::widest(&Heads::new(view.layout), view.dtype);
    Ok(Form::Copying(caches.iter().chain(new).map(widest).fold(Unit::Bytes16, Unit::min)))
}

/// Describes the keys or the values to the kernel.
fn half(form: Form, cache: &View<'_>, new: &View<'_>, scale: f32) -> Result<ScatterHalf> {
    let (from, to) = (Heads::new(new.layout), Heads::new(cache.layout));
    let head_dim = from.dims[3];
    Ok(match form {
        Form::Copying(unit) => ScatterHalf {
            from: unit.strides(&from, new.dtype),
            to: unit.strides(&to, cache.dtype),
            pieces: (head_dim * new.dtype.size_in_bytes() / unit.bytes()) as u64,
            ..ScatterHalf::default()
        },
        Form::Converting(_) => ScatterHalf {
            from: (&from).into(),
            to: (&to).into(),
            pieces: head_dim.div_ceil(PACK) as u64,
            head_dim: head_dim as u64,
            format: new.format()?.code() as u32,
            scale,
        },
    })
}

/// Plans the launch for one or two `caches`. `inputs` has the new rows of each cache, followed by
/// the step table if `scatter.places_at` is set.
pub(super) fn plan(
    plan: &mut Plan,
    scatter: &CopyRuns<'_>,
    caches: &[View<'_>],
    inputs: &[View<'_>],
) -> Result<()> {
    let new = &inputs[..caches.len()];
    // A lone cache also fills the parameters of the values, but the grid has no blocks for them.
    let last = caches.len() - 1;
    let form = choose(caches, new)?;
    let keys = half(form, &caches[0], &new[0], scatter.scales[0])?;
    let values = half(form, &caches[last], &new[last], scatter.scales[last])?;

    let [runs, heads, tokens, _] = Heads::new(new[0].layout).dims;
    let rows = runs * heads * tokens.div_ceil(TOKENS_PER_THREAD);
    let blocks = [keys, values].map(|half| (rows * half.pieces as usize).div_ceil(THREADS));
    // Without a step table, the places are uploaded. The upload's offset counts 64-bit words, and
    // the kernel counts `u32`s.
    let (table, places_at) = match scatter.places_at {
        Some(at) => (inputs[caches.len()].buffer, at.into()),
        None => {
            (Buffer::Table, 2 * plan.upload(scatter.places.iter().map(|&at| CachePlace::from(at))))
        }
    };
    let [key_blocks, runs, heads, tokens] = [blocks[0], runs, heads, tokens].map(|n| n as u64);
    let kernel = match form {
        Form::Copying(unit) => kernel!("scatter_"[unit]),
        Form::Converting(format) => kernel!("scatter_"(format)),
    };
    plan.launch(
        kernel,
        Grid { blocks: blocks[..=last].iter().sum(), threads: THREADS },
        ScatterParams { keys, values, key_blocks, runs, heads, tokens, places_at },
        [caches[0].buffer, caches[last].buffer, new[0].buffer, new[last].buffer, table],
    )
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};
    use crate::layout::Place;

    #[test]
    fn equal_dtypes_are_copied_and_others_converted() {
        let (cache, new) = (Layout::contiguous((4, 2, 32, 12)), Layout::contiguous((1, 2, 12)));
        let scatter =
            CopyRuns { places: &[Place { page: 1, slot: 5 }], places_at: None, scales: &[1.0] };
        for (cache_dtype, new_dtype, name) in [
            (DType::F32, DType::F32, "scatter_16"),
            (DType::F8E4M3, DType::F8E4M3, "scatter_4"),
            (DType::F16, DType::F32, "scatter_F16"),
            (DType::F8E4M3, DType::BF16, "scatter_F8E4M3"),
        ] {
            let caches = [view(Buffer::AliasedOutput(0), cache_dtype, &cache)];
            let inputs = [view(Buffer::Input(0), new_dtype, &new)];
            assert_launches(&[name], false, |made| plan(made, &scatter, &caches, &inputs));
        }
    }
}
