use candle_core::{DType, Result, Tensor};
use candle_decode::kv_cache::{Draft, keep_accepted};

use crate::table::{Table, assert_close};

pub fn rows(table: &mut Table) -> Result<()> {
    let accepted =
        [[2, 9, 30, 55], [1, 4, 17, 62], [3, 11, 26, 40], [5, 8, 21, 47], [1, 13, 33, 58]];
    let drafts =
        (0..5).map(|i| Draft { length: 120 + 20 * i, drafted: 63, accepted: &accepted[i] });
    let drafts: Vec<_> = drafts.collect();
    let layer = table.normal((5, 2, 8, 200, 128), DType::F16)?;
    let layers = || (0..32).map(|_| layer.force_contiguous()).collect::<Result<Vec<_>>>();
    let (ours_layers, stock_layers) = (layers()?, layers()?);

    let ours = || keep_accepted(&ours_layers, &drafts);
    let stock = || {
        for (sequence, draft) in drafts.iter().enumerate() {
            let base = draft.length - draft.drafted;
            let slots = Tensor::from_iter(
                draft.accepted.iter().map(|i| (base + i) as u32),
                layer.device(),
            )?;
            for layer in &stock_layers {
                let own = layer.narrow(0, sequence, 1)?;
                own.slice_set(&own.index_select(&slots, 3)?, 3, base)?;
            }
        }
        Ok(())
    };
    ours().and_then(|()| stock())?;
    assert_close(&ours_layers[31], &stock_layers[31], 0.0)?;
    let moved = 32 * 5 * 2 * 8 * 4 * 128 * DType::F16.size_in_bytes();
    table.row("`keep_accepted` 4 of 63, 32 layers [5, 2, 8, 200, 128] f16", moved, ours, stock);
    Ok(())
}
