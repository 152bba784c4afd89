//! The operators of a decoder layer, beside attention and the plain norm.

use candle_core::{DType, Module, Result, Tensor};
use candle_decode::Rope;

use crate::table::{Table, assert_close, bytes};

const TOKENS: usize = 16;
const WIDTH: usize = 4096;

pub fn rows(table: &mut Table) -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        add_rms_norm(table, dtype)?;
        rope(table, dtype)?;
        gated(table, dtype)?;
        [1, TOKENS, 256].into_iter().try_for_each(|rows| linear(table, rows, dtype))?;
    }
    [1, TOKENS, 256].into_iter().try_for_each(|rows| linear_by_columns(table, rows))
}

fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(DType::F32)
}

fn add_rms_norm(table: &mut Table, dtype: DType) -> Result<()> {
    let (x, weight) = (table.normal((TOKENS, WIDTH), dtype)?, table.normal(WIDTH, dtype)?);
    let residual = x.sqr()?;
    let ours = || candle_decode::add_rms_norm(&x, &residual, &weight, 1e-5);
    let stock = || {
        let sum = (&x + &residual)?;
        Ok((candle_nn::ops::rms_norm(&sum, &weight, 1e-5)?, sum))
    };
    assert_close(
        &ours()?.1,
        &candle_nn::ops::rms_norm(&exact(&stock()?.1)?, &exact(&weight)?, 1e-5)?,
        4e-3,
    )?;
    table.row(&format!("`add_rms_norm` [16, 4096] {}", dtype.as_str()), 2 * bytes(&x), ours, stock);
    Ok(())
}

/// Each token has its own position, so stock candle gathers the tables' rows.
fn rope(table: &mut Table, dtype: DType) -> Result<()> {
    let (x, angles) =
        (table.normal((TOKENS, WIDTH / 128, 128), dtype)?, table.normal((4096, 64), dtype)?);
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let positions: Vec<u32> = (0..TOKENS as u32).map(|sequence| 250 * sequence + 7).collect();
    let (rope, indices) = (Rope::halves(&cos, &sin)?, Tensor::new(&positions[..], &table.device)?);
    let stock = |x: &Tensor, cos: &Tensor, sin: &Tensor| {
        let (cos, sin) = (cos.index_select(&indices, 0)?, sin.index_select(&indices, 0)?);
        candle_nn::rotary_emb::rope_thd(&x.unsqueeze(0)?, &cos, &sin)?.squeeze(0)
    };
    assert_close(
        &rope.apply(&x, &positions)?,
        &stock(&exact(&x)?, &exact(&cos)?, &exact(&sin)?)?,
        4e-3,
    )?;
    let case = format!("`Rope` [16, 32, 128] {}", dtype.as_str());
    table.row(&case, bytes(&x), || rope.apply(&x, &positions), || stock(&x, &cos, &sin));
    Ok(())
}

fn gated(table: &mut Table, dtype: DType) -> Result<()> {
    let gate = table.normal((TOKENS, WIDTH), dtype)?;
    let up = gate.cos()?;
    type Ours = fn(&Tensor, &Tensor) -> Result<Tensor>;
    type Stock = fn(&Tensor) -> Result<Tensor>;
    let forms: [(_, Ours, Stock); 2] = [
        ("silu_mul", candle_decode::silu_mul, Tensor::silu),
        ("gelu_mul", candle_decode::gelu_mul, Tensor::gelu),
    ];
    for (name, ours, stock) in forms {
        assert_close(&ours(&gate, &up)?, &(stock(&exact(&gate)?)? * exact(&up)?)?, 4e-3)?;
        let case = format!("`{name}` [16, 4096] {}", dtype.as_str());
        table.row(&case, 3 * bytes(&gate) / 2, || ours(&gate, &up), || stock(&gate)? * &up);
    }
    Ok(())
}

/// On a GPU the layer is candle's own product.
fn linear(table: &mut Table, rows: usize, dtype: DType) -> Result<()> {
    let case = format!("`Linear` [{rows}, 4096] by [4096, 4096] {}", dtype.as_str());
    if !table.device.is_cpu() || !table.wants(&case) {
        return Ok(());
    }
    let (x, weight) =
        (table.normal((rows, WIDTH), dtype)?.abs()?, table.normal((WIDTH, WIDTH), dtype)?.abs()?);
    let ours = candle_decode::nn::Linear::new(weight.clone(), None);
    assert_close(&ours.forward(&x)?, &exact(&x)?.matmul(&exact(&weight)?.t()?)?, 4e-3)?;
    let stock = candle_nn::Linear::new(weight.clone(), None);
    table.row_of_reads(&case, bytes(&weight), || ours.forward(&x), || stock.forward(&x));
    Ok(())
}

/// GPT-2 stores its weights so.
fn linear_by_columns(table: &mut Table, rows: usize) -> Result<()> {
    let case = format!("`Linear` [{rows}, 768] by [3072, 768] f32, stored by columns");
    if !table.device.is_cpu() || !table.wants(&case) {
        return Ok(());
    }
    let x = table.normal((rows, 768), DType::F32)?.abs()?;
    let weight = table.normal((768, 3072), DType::F32)?.abs()?.t()?;
    let ours = candle_decode::nn::Linear::new(weight.clone(), None);
    let stock = candle_nn::Linear::new(weight.clone(), None);
    assert_close(&ours.forward(&x)?, &stock.forward(&x)?, 1e-5)?;
    table.row_of_reads(&case, bytes(&weight), || ours.forward(&x), || stock.forward(&x));
    Ok(())
}
