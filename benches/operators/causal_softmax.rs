use candle_core::{DType, Result, Tensor};
use candle_nn::ops::softmax_last_dim;

use crate::table::{Table, assert_close, bytes};

pub fn rows(table: &mut Table) -> Result<()> {
    for dims @ [_, rows, columns] in
        [[32, 20, 512], [8, 512, 512]].into_iter().chain(table.on_gpu([64, 256, 4096]))
    {
        let hidden = |at: usize| at % columns > columns - rows + at / columns;
        let mask = (0..rows * columns).map(|at| if hidden(at) { f32::NEG_INFINITY } else { 0.0 });
        let exact_mask = Tensor::from_iter(mask, &table.device)?.reshape((rows, columns))?;
        for dtype in [DType::F32, DType::BF16] {
            let (x, mask) = (table.normal(&dims, dtype)?, exact_mask.to_dtype(dtype)?);
            let ours = || candle_decode::causal_softmax(&x);
            assert_close(
                &ours()?,
                &softmax_last_dim(&x.to_dtype(DType::F32)?.broadcast_add(&exact_mask)?)?,
                4e-3,
            )?;
            let case = format!("`causal_softmax` {dims:?} {}", dtype.as_str());
            table.row(&case, bytes(&x), ours, || softmax_last_dim(&x.broadcast_add(&mask)?));
        }
    }
    Ok(())
}
