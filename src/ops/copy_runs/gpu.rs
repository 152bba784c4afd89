//! Plans the one launch of `kernels/scatter.h` that writes both keys and values.
//!
//! The first blocks write the keys, and the others the values. Each thread takes one *piece* of a
//! head's row, for up to `TOKENS_PER_THREAD` tokens of a run. A piece is a unit of up to 16 bytes
//! if the bits are copied, and a pack if they are converted.

use candle_core::Result;

use super::{Caches, CopyRuns, Inputs};
use crate::backend::gpu::interface::{
    CachePlace, PACK, ScatterBuffers, ScatterHalf, ScatterParams, TOKENS_PER_THREAD,
};
use crate::backend::gpu::{Buffer, CacheFormat, Grid, Plan, Unit, View, kernel};
use crate::layout::Heads;

const THREADS: usize = 256;

type Half<'a> = super::Half<View<'a>, View<'a>>;

#[derive(Clone, Copy)]
enum Form {
    /// The new rows have the caches' dtype, so their bits are copied in units of this size.
    Copying(Unit),
    /// The caches have this format, and the new keys or values have another.
    Converting(CacheFormat),
}

fn choose(k: Half<'_>, v: Half<'_>) -> Result<Form> {
    if k.new.dtype != k.cache.dtype || v.new.dtype != v.cache.dtype {
        return Ok(Form::Converting(CacheFormat::of(k.cache.dtype)?));
    }
    let widest = |view: &View<'_>| Unit::widest(&Heads::new(view.layout), view.dtype);
    let views = [k.cache, k.new, v.cache, v.new];
    Ok(Form::Copying(views.iter().map(widest).fold(Unit::Bytes16, Unit::min)))
}

/// Describes the keys or the values to the kernel.
fn describe(form: Form, Half { cache, new, scale }: Half<'_>) -> Result<ScatterHalf> {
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

pub(super) fn plan<'a>(
    plan: &mut Plan,
    scatter: &CopyRuns<'_>,
    caches: Caches<View<'a>>,
    inputs: Inputs<View<'a>>,
) -> Result<()> {
    // A lone half takes the kernel's place for the keys. It also fills the parameters of the values,
    // but the grid has no blocks for them.
    let mut halves = scatter.halves(caches, inputs);
    let Some(k) = halves.next() else { return Ok(()) };
    let second = halves.next();
    let v = second.unwrap_or(k);
    let form = choose(k, v)?;
    let keys = describe(form, k)?;
    let values = describe(form, v)?;

    let [runs, heads, tokens, _] = Heads::new(k.new.layout).dims;
    let rows = runs * heads * tokens.div_ceil(TOKENS_PER_THREAD);
    let blocks_of = |half: ScatterHalf| (rows * half.pieces as usize).div_ceil(THREADS);
    let key_blocks = blocks_of(keys);
    let blocks = key_blocks + second.map_or(0, |_| blocks_of(values));
    // Without a step table, the places are uploaded. The upload's offset counts 64-bit words, and
    // the kernel counts `u32`s.
    let (table, places_at) = match inputs.step_table.zip(scatter.places_at) {
        Some((table, at)) => (table.buffer, at.into()),
        None => {
            (Buffer::Table, 2 * plan.upload(scatter.places.iter().map(|&at| CachePlace::from(at))))
        }
    };
    let [key_blocks, runs, heads, tokens] = [key_blocks, runs, heads, tokens].map(|n| n as u64);
    let kernel = match form {
        Form::Copying(unit) => kernel!("scatter_"[unit]),
        Form::Converting(format) => kernel!("scatter_"(format)),
    };
    plan.launch(
        kernel,
        Grid { blocks, threads: THREADS },
        ScatterParams { keys, values, key_blocks, runs, heads, tokens, places_at },
        ScatterBuffers {
            k_cache: k.cache.buffer,
            v_cache: v.cache.buffer,
            k: k.new.buffer,
            v: v.new.buffer,
            table,
        },
    )
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};
    use crate::layout::Place;
    use crate::ops::paged_layer::Scales;

    #[test]
    fn equal_dtypes_are_copied_and_others_converted() {
        let (cache, new) = (Layout::contiguous((4, 2, 32, 12)), Layout::contiguous((1, 2, 12)));
        let scatter = CopyRuns {
            places: &[Place { page: 1, slot: 5 }],
            places_at: None,
            scales: Scales::ONE,
        };
        for (cache_dtype, new_dtype, name) in [
            (DType::F32, DType::F32, "scatter_16"),
            (DType::F8E4M3, DType::F8E4M3, "scatter_4"),
            (DType::F16, DType::F32, "scatter_F16"),
            (DType::F8E4M3, DType::BF16, "scatter_F8E4M3"),
        ] {
            let caches =
                Caches { k: Some(view(Buffer::AliasedOutput(0), cache_dtype, &cache)), v: None };
            let inputs = Inputs {
                k: Some(view(Buffer::Input(0), new_dtype, &new)),
                v: None,
                step_table: None,
            };
            assert_launches(&[name], false, |made| plan(made, &scatter, caches, inputs));
        }
    }
}
