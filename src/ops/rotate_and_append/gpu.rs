//! Plans the launch of `kernels/rotate_and_append.h`.
//!
//! Each token has its query heads, then its key heads, then its value heads. As in RoPE, each
//! thread takes one piece of one head's row.

use candle_core::Result;

use super::{Inputs, Outputs, RotateAndAppend};
use crate::backend::gpu::interface::{PACK, RotateAndAppendBuffers, RotateAndAppendParams};
use crate::backend::gpu::{CacheFormat, Format, Grid, Plan, Unit, View, is_dense_row, kernel};
use crate::layout::{Heads, Rows};
use crate::ops::rope::gpu::rotation;

const THREADS: usize = 128;

/// The variants of the kernel, each with the cache's format.
enum Form {
    /// The queries, keys, values and cache have one dtype, and every part of every row is made of
    /// aligned packs.
    Dense(Format),
    /// The fallback, which takes any strides and converts between dtypes.
    Strided(CacheFormat),
}

fn choose(layer: View<'_>, inputs: Inputs<View<'_>>) -> Result<Form> {
    let Inputs { q, k, v, cos, sin, .. } = inputs;
    let dtype = layer.dtype;
    let has_dense_heads = |view: &View<'_>| {
        view.dtype == dtype && Unit::widest(&Heads::new(view.layout), dtype) == Unit::Bytes16
    };
    let has_whole_packs = |view: &View<'_>| {
        let rows = Rows::new(view.layout);
        is_dense_row(&rows, view.dtype) && rows.len.is_multiple_of(PACK)
    };
    let is_dense = [q, k, v].iter().all(has_dense_heads)
        && [cos, sin, layer].iter().all(has_whole_packs)
        && Unit::widest(&Heads::halves(layer.layout)[0], dtype) == Unit::Bytes16;
    Ok(match is_dense {
        true => Form::Dense(Format::of(dtype)?),
        false => Form::Strided(CacheFormat::of(dtype)?),
    })
}

pub(super) fn plan(
    plan: &mut Plan,
    operator: &RotateAndAppend<'_>,
    outputs: Outputs<View<'_>>,
    inputs: Inputs<View<'_>>,
) -> Result<()> {
    let Outputs { rotated, layer } = outputs;
    let Inputs { q, k, v, cos, sin, step_table } = inputs;
    let (tokens, heads, head_dim) = q.layout.shape().dims3()?;
    let (_, _, kv_heads, page_size, _) = layer.layout.shape().dims5()?;
    let positions_at = operator.layout.positions_at.into();
    let rotation = rotation([cos, sin], operator.interleaved, head_dim, positions_at);
    let params = RotateAndAppendParams {
        rotation,
        q: (&Heads::new(q.layout)).into(),
        k: (&Heads::new(k.layout)).into(),
        v: (&Heads::new(v.layout)).into(),
        cache_start: layer.layout.start_offset() as u64,
        page_stride: layer.layout.stride()[0] as u64,
        key_scale: operator.scales.keys,
        value_scale: operator.scales.values,
        tokens: tokens as u64,
        heads: heads as u32,
        kv_heads: kv_heads as u32,
        page_size: page_size as u32,
        places_at: operator.layout.group(operator.group).places_at,
        q_format: q.format()?.code() as u32,
        k_format: k.format()?.code() as u32,
        v_format: v.format()?.code() as u32,
        converts: (k.dtype != layer.dtype || v.dtype != layer.dtype).into(),
    };
    let kernel = match choose(layer, inputs)? {
        Form::Dense(format) => kernel!("rotate_and_append_dense_" {format}),
        Form::Strided(format) => kernel!("rotate_and_append_strided_"(format)),
    };
    let grid = Grid::covering(tokens * (heads + 2 * kv_heads) * rotation.pieces as usize, THREADS);
    let buffers = RotateAndAppendBuffers {
        rotated: rotated.buffer,
        cache: layer.buffer,
        q: q.buffer,
        k: k.buffer,
        v: v.buffer,
        cos_table: cos.buffer,
        sin_table: sin.buffer,
        table: step_table.buffer,
    };
    plan.launch(kernel, grid, params, buffers)
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::Buffer::{AliasedOutput, Input, NewOutput};
    use crate::backend::gpu::Target;
    use crate::backend::gpu::testing::{assert_launches, view};
    use crate::ops::packing::Packing;
    use crate::ops::paged_layer::Scales;
    use crate::ops::step_table::StepTableLayout;

    #[test]
    fn a_fused_projection_in_the_caches_dtype_is_dense() -> Result<()> {
        let packing = Packing::of_sequences(&[(4, 3)]);
        let (layout, _) = StepTableLayout::new(&packing, &Target::METAL)?;
        let operator =
            RotateAndAppend { interleaved: false, layout: &layout, group: 0, scales: Scales::ONE };
        for (dtype, start, pairs, name) in [
            (DType::BF16, 0, 32, "rotate_and_append_dense_BF16"),
            (DType::BF16, 8, 16, "rotate_and_append_dense_BF16"),
            (DType::BF16, 4, 32, "rotate_and_append_strided_BF16"),
            (DType::BF16, 0, 12, "rotate_and_append_strided_BF16"),
            (DType::F32, 0, 32, "rotate_and_append_strided_BF16"),
        ] {
            let fused = Layout::contiguous_with_offset((3, 12, 64), start);
            let heads = [fused.narrow(1, 0, 8)?, fused.narrow(1, 8, 2)?, fused.narrow(1, 10, 2)?];
            let (layer, angles) =
                (Layout::contiguous((4, 2, 2, 32, 64)), Layout::contiguous((9, pairs)));
            let outputs = Outputs {
                rotated: view(NewOutput(0), dtype, &heads[0]),
                layer: view(AliasedOutput(1), DType::BF16, &layer),
            };
            let [q, k, v] = [0, 1, 2].map(|index| view(Input(index), dtype, &heads[index]));
            let [cos, sin] = [3, 4].map(|index| view(Input(index), DType::F32, &angles));
            let inputs =
                Inputs { q, k, v, cos, sin, step_table: view(Input(5), DType::U32, &angles) };
            assert_launches(&[name], true, |made| plan(made, &operator, outputs, inputs));
        }
        Ok(())
    }
}
