//! The launch of `kernels/keep_accepted.h`: one for all layers, if the device lets a kernel follow
//! bare addresses, and else one per layer.

use candle_core::Result;

use super::Moves;
use crate::backend::gpu::Buffer::{AllOutputs, Output, Table};
use crate::backend::gpu::interface::{CacheLayer, KeepAcceptedParams, SlotMove};
use crate::backend::gpu::{Plan, View, strides_in_units, widest_unit};
use crate::layout::Heads;

const THREADS: usize = 128;

pub(super) fn plan(views: &[View<'_>], moves: &Moves) -> Result<Plan> {
    let layers = views.iter().map(|view| {
        let halves = Heads::halves(view.layout);
        let [_, heads, _, head_dim] = halves[0].dims;
        let unit = widest_unit(&halves[0], view.dtype).min(widest_unit(&halves[1], view.dtype));
        let [mut keys, values] = halves.map(|half| strides_in_units(&half, view.dtype, unit));
        let to_values = values.start - keys.start;
        keys.start += view.address.unwrap_or(0) / unit as u64;
        CacheLayer {
            keys,
            to_values,
            heads: heads as u64,
            units: (head_dim * view.dtype.size_in_bytes() / unit) as u64,
            unit_bytes: unit as u64,
        }
    });
    let layers: Vec<_> = layers.collect();
    let widest = layers.iter().map(|layer| 2 * layer.heads * layer.units).fold(0, u64::max);

    let mut plan = Plan::default();
    plan.upload(layers);
    let params = KeepAcceptedParams {
        first_layer: 0,
        sequences: moves.sequences() as u64,
        blocks_per_sequence: widest.div_ceil(THREADS as u64),
        ends_at: plan.upload(moves.ends().iter().map(|&end| end as u64)),
        moves_at: plan.upload(moves.all().iter().map(|step| SlotMove {
            to: step.to.into(),
            from: step.from.into(),
            swap: step.swap.into(),
        })),
    };
    let blocks = (params.sequences * params.blocks_per_sequence) as usize;
    if views[0].address.is_some() {
        plan.launch("moves", (views.len() * blocks, THREADS), params, [AllOutputs, Table])?;
    } else {
        for layer in 0..views.len() {
            let params = KeepAcceptedParams { first_layer: layer as u64, ..params };
            plan.launch("moves", (blocks, THREADS), params, [Output(layer), Table])?;
        }
    }
    Ok(plan)
}
