use candle_core::{DType, Result};

use crate::table::{Table, assert_close, bytes};

pub fn rows(table: &mut Table) -> Result<()> {
    for dims in [[1, 4096], [16, 2048], [512, 4096]].into_iter().chain(table.on_gpu([16_384, 4096]))
    {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let (x, weight) = (table.normal(&dims, dtype)?, table.normal(dims[1], dtype)?);
            let ours = || candle_decode::rms_norm(&x, &weight, 1e-5);
            let exact = candle_nn::ops::rms_norm(
                &x.to_dtype(DType::F32)?,
                &weight.to_dtype(DType::F32)?,
                1e-5,
            )?;
            assert_close(&ours()?, &exact, 4e-3)?;
            let case = format!("`rms_norm` {dims:?} {}", dtype.as_str());
            table.row(&case, bytes(&x), ours, || candle_nn::ops::rms_norm(&x, &weight, 1e-5));
        }
    }
    Ok(())
}
