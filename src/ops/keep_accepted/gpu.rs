//! Plans the launches of `kernels/keep_accepted.h`. If the device lets a kernel follow raw
//! addresses, one launch serves all layers. Otherwise each layer has its own.
//!
//! Each thread owns one unit of up to 16 bytes in the rows of one layer, sequence, half and head,
//! and makes that sequence's moves there in order.
//!
//! ```text
//! upload table: [ for each group: where each sequence's moves end, the moves | a CacheLayer for each layer ]
//! ```

use candle_core::Result;

use super::Moves;
use crate::backend::gpu::interface::{
    CacheLayer, KeepAcceptedBuffers, KeepAcceptedParams, MoveLists, SlotMove,
};
use crate::backend::gpu::{Buffer, Grid, Plan, Unit, View, kernel};
use crate::layout::Heads;

const THREADS: usize = 128;

enum Form<'a> {
    /// One launch reaches every layer from the buffer of this layer, which has the lowest address.
    AllLayersFrom(&'a View<'a>),
    /// The layers' addresses are not known, so each launch is given one layer's buffer.
    LayerByLayer,
}

fn choose<'a>(layers: &'a [View<'a>]) -> Form<'a> {
    let lowest = layers.iter().min_by_key(|layer| layer.address);
    lowest.filter(|layer| layer.address.is_some()).map_or(Form::LayerByLayer, Form::AllLayersFrom)
}

/// Describes a layer to the kernel. `offset` is the distance in bytes from the buffer that the
/// kernel is given to the layer's own buffer.
fn describe(layer: &View<'_>, offset: u64, moves: MoveLists) -> CacheLayer {
    let halves = Heads::halves(layer.layout);
    let [_, heads, _, head_dim] = halves[0].dims;
    let unit = Unit::widest(&halves[0], layer.dtype).min(Unit::widest(&halves[1], layer.dtype));
    let [mut keys, values] = halves.map(|half| unit.strides(&half, layer.dtype));
    let to_values = values.start - keys.start;
    keys.start += offset / unit.bytes() as u64;
    CacheLayer {
        keys,
        to_values,
        heads: heads as u64,
        units: (head_dim * layer.dtype.size_in_bytes() / unit.bytes()) as u64,
        unit_bytes: unit.bytes() as u64,
        moves,
    }
}

fn upload_moves(plan: &mut Plan, moves: &Moves) -> MoveLists {
    MoveLists {
        sequences: moves.sequences() as u64,
        ends_at: plan.upload(moves.ends().iter().map(|&end| end as u64)),
        moves_at: plan.upload(moves.all().iter().map(|slot_move| SlotMove {
            to: slot_move.to.into(),
            from: slot_move.from.into(),
            swap: slot_move.swap.into(),
        })),
    }
}

/// Plans the launches that make `moves[i]` in the layer `views[i]`.
pub(super) fn plan(plan: &mut Plan, views: &[View<'_>], moves: &[&Moves]) -> Result<()> {
    let form = choose(views);
    let offset_of = |layer: &View<'_>| match form {
        Form::AllLayersFrom(base) => layer.address.zip(base.address).map_or(0, |(a, b)| a - b),
        Form::LayerByLayer => 0,
    };
    let mut lists = Vec::new();
    for group in moves.chunk_by(|a, b| std::ptr::eq(*a, *b)) {
        lists.extend(std::iter::repeat_n(upload_moves(plan, group[0]), group.len()));
    }
    let layers = views.iter().zip(lists);
    let layers: Vec<_> =
        layers.map(|(layer, lists)| describe(layer, offset_of(layer), lists)).collect();
    let max_units_per_slot =
        layers.iter().map(|layer| 2 * layer.heads * layer.units).fold(0, u64::max);

    let params = KeepAcceptedParams {
        first_layer: 0,
        sequences: layers.iter().map(|layer| layer.moves.sequences).fold(0, u64::max),
        blocks_per_sequence: max_units_per_slot.div_ceil(THREADS as u64),
        layers_at: plan.upload(layers),
    };
    let kernel = kernel!("keep_accepted_moves");
    let blocks_per_layer = (params.sequences * params.blocks_per_sequence) as usize;
    let grid = |layers: usize| Grid { blocks: layers * blocks_per_layer, threads: THREADS };
    let buffers =
        |layer: &View<'_>| KeepAcceptedBuffers { memory: layer.buffer, table: Buffer::Table };
    match form {
        Form::AllLayersFrom(base) => plan.launch(kernel, grid(views.len()), params, buffers(base)),
        Form::LayerByLayer => (0..).zip(views).try_for_each(|(first_layer, layer)| {
            let params = KeepAcceptedParams { first_layer, ..params };
            plan.launch(kernel, grid(1), params, buffers(layer))
        }),
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Layout};

    use super::*;
    use crate::backend::gpu::testing::{assert_launches, view};

    #[test]
    fn addresses_make_one_launch_of_all_layers() {
        let (layout, mut moves) = (Layout::contiguous((2, 2, 1, 4, 8)), Moves::default());
        moves.push_copy(1, 0, 3);
        for (addresses, launches) in [([Some(4096), Some(256)], 1), ([None; 2], 2)] {
            let layer = |index| view(Buffer::AliasedOutput(index), DType::F16, &layout);
            let layers = [0, 1].map(|index| View { address: addresses[index], ..layer(index) });
            let names = vec!["keep_accepted_moves"; launches];
            assert_launches(&names, false, |made| plan(made, &layers, &[&moves; 2]));
        }
    }
}
