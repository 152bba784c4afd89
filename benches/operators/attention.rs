//! 32 query heads over 8 key heads of 128, as in Llama 3 8B.

use candle_core::{DType, Result, Tensor};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape, SequenceId};
use candle_decode::nn::Attention;
use candle_nn::attention::{AttnMask, flash_attn};

use crate::table::{Table, assert_close, bytes};

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 128;
const SCALE: f32 = 0.088_388_35;

pub fn rows(table: &mut Table) -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        attend(table, "decode of 8 at 2048, dense", [8, 2047, 1], Capacity::dense(8, 2048), dtype)?;
        attend(
            table,
            "decode of 8 at 2048, paged",
            [8, 2047, 1],
            Capacity::tokens(8 * 2048),
            dtype,
        )?;
        pages_beside_dense(table, dtype)?;
        attend(table, "prefill of 2048", [1, 0, 2048], Capacity::tokens(2048), dtype)?;
    }
    begin_and_commit(table)
}

/// Sequences that took turns to grow by a page, so that their pages alternate. They hold the same rows.
fn filled(
    sequences: usize,
    [k, v]: [&Tensor; 2],
    capacity: Capacity,
) -> Result<(KvCache, Vec<SequenceId>)> {
    let (past, heads, head_dim) = k.dims3()?;
    let mut cache = KvCache::new(
        &CacheConfig::new([LayerShape::new(heads, head_dim)], k.dtype(), capacity),
        k.device(),
    )?;
    let ids = (0..sequences).map(|_| Ok(cache.add_sequence()?)).collect::<Result<Vec<_>>>()?;
    for start in (0..past).step_by(32) {
        for &id in &ids {
            let new = 32.min(past - start);
            let mut step = cache.begin_step(&[(id, new)])?;
            step.append(0, &k.narrow(0, start, new)?, &v.narrow(0, start, new)?)?;
            step.commit()?;
        }
    }
    Ok((cache, ids))
}

fn attend(
    table: &mut Table,
    case: &str,
    [sequences, past, new]: [usize; 3],
    capacity: Capacity,
    dtype: DType,
) -> Result<()> {
    let case = format!("`Attention` {case} {}", dtype.as_str());
    if !table.wants(&case) {
        return Ok(());
    }
    let (length, group) = (past + new, HEADS / KV_HEADS);
    let k = table.normal((length, KV_HEADS, HEAD_DIM), dtype)?;
    let (v, q) = (k.sqr()?, table.normal((sequences * new, HEADS, HEAD_DIM), dtype)?.sin()?);
    let (mut cache, ids) =
        filled(sequences, [&k.narrow(0, 0, past)?, &v.narrow(0, 0, past)?], capacity)?;
    let mut step = cache.begin_step(&ids.iter().map(|&id| (id, new)).collect::<Vec<_>>())?;
    let appended = |all: &Tensor| Tensor::cat(&vec![all.narrow(0, past, new)?; sequences], 0);
    step.append(0, &appended(&k)?, &appended(&v)?)?;
    let ours = || Attention::new(0).attend(&q, &step);

    // Stock candle gets its best layouts ready-made, and query heads as rows so that no key is repeated.
    let (keys, values) =
        (Tensor::stack(&vec![&k; sequences], 0)?, Tensor::stack(&vec![&v; sequences], 0)?);
    let queries = q.reshape((sequences, new, HEADS, HEAD_DIM))?;
    let by_head = [&queries, &keys, &values].map(|tensor| tensor.transpose(1, 2)?.contiguous());
    let by_head = by_head.into_iter().collect::<Result<Vec<_>>>()?;
    let mask = Tensor::tril2(new, DType::F32, &table.device)?
        .log()?
        .repeat((group, 1))?
        .to_dtype(dtype)?;
    let unfused = |[q, k, v, mask]: [&Tensor; 4]| {
        let scores = (q.reshape((sequences, KV_HEADS, (), HEAD_DIM))? * f64::from(SCALE))?
            .matmul(&k.t()?)?;
        let scores = if new > 1 { scores.broadcast_add(mask)? } else { scores };
        candle_nn::ops::softmax_last_dim(&scores)?.matmul(v)?.reshape(q.shape())
    };
    let operands = [&by_head[0], &by_head[1], &by_head[2], &mask];
    let [a, b, c, d] = operands.map(|operand| operand.to_dtype(DType::F32));
    assert_close(
        &ours()?,
        &unfused([&a?, &b?, &c?, &d?])?.transpose(1, 2)?.reshape(q.shape())?,
        4e-3,
    )?;
    table.row_of_reads(&case, 2 * bytes(&keys), ours, || unfused(operands));

    // It is for the CPU, and in batches takes no bf16.
    if table.device.is_cpu() && dtype == DType::F32 {
        let fused = || {
            flash_attn::<f32>(
                &queries,
                &keys,
                &values,
                SCALE,
                AttnMask::causal_with_offset(past),
                None,
                None,
            )
        };
        assert_close(&ours()?, &fused()?.transpose(1, 2)?.reshape(q.shape())?, 1e-3)?;
        table.row_of_reads(&format!("{case}, beside `flash_attn`"), 2 * bytes(&keys), ours, fused);
    }
    Ok(())
}

/// The two take turns here, which separate rows do not.
fn pages_beside_dense(table: &mut Table, dtype: DType) -> Result<()> {
    let case =
        format!("`Attention` decode of 8 at 2048, paged {}, beside our dense", dtype.as_str());
    if !table.wants(&case) {
        return Ok(());
    }
    let (past, q) = (
        table.normal((2047, KV_HEADS, HEAD_DIM), dtype)?,
        table.normal((8, HEADS, HEAD_DIM), dtype)?,
    );
    let (mut paged, mut dense) = (
        filled(8, [&past, &past], Capacity::tokens(8 * 2048))?,
        filled(8, [&past, &past], Capacity::dense(8, 2048))?,
    );
    let [paged, dense] = [&mut paged, &mut dense].map(|(cache, ids)| {
        let mut step = cache.begin_step(&ids.iter().map(|&id| (id, 1)).collect::<Vec<_>>())?;
        step.append(0, &past.narrow(0, 0, 8)?, &past.narrow(0, 8, 8)?).map(|()| step)
    });
    let (paged, dense, layer) = (paged?, dense?, Attention::new(0));
    assert_close(&layer.attend(&q, &paged)?, &layer.attend(&q, &dense)?, 0.0)?;
    table.row_of_reads(
        &case,
        16 * bytes(&past),
        || layer.attend(&q, &paged),
        || layer.attend(&q, &dense),
    );
    Ok(())
}

/// The peer here is our own attention for that step, in the smallest layer that models have.
fn begin_and_commit(table: &mut Table) -> Result<()> {
    let case =
        "Begin and commit for 256 sequences of 4096, beside its attention in one head of 64 bf16";
    if !table.wants(case) {
        return Ok(());
    }
    let (past, new) =
        (table.normal((4095, 1, 64), DType::BF16)?, table.normal((256, 1, 64), DType::BF16)?);
    let fill = || filled(256, [&past, &past], Capacity::tokens(256 * 4096));
    let ((mut cache, ids), (mut twin, twins)) = (fill()?, fill()?);
    let one_each = |ids: &[SequenceId]| ids.iter().map(|&id| (id, 1)).collect::<Vec<_>>();
    let (shares, mut attending) = (one_each(&ids), twin.begin_step(&one_each(&twins))?);
    attending.append(0, &new, &new)?;
    let whole_step = || {
        let mut step = cache.begin_step(&shares)?;
        step.append(0, &new, &new)?;
        step.commit()?;
        ids.iter().try_for_each(|&id| cache.truncate(id, 4095))
    };
    table.row(case, 2 * bytes(&new), whole_step, || Attention::new(0).attend(&new, &attending));
    Ok(())
}
