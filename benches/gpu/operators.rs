//! Single operators, at the sizes of Llama 3 8B. Inputs take turns, so that few calls find theirs in L2.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
use candle_decode::nn::Attention;
use candle_decode::{add_rms_norm, causal_softmax, rms_norm, silu_mul};

use crate::data::{check_rows, fill, normal};
use crate::table::Table;
use crate::timing::per_call;

const HIDDEN: usize = 4096;
const INNER: usize = 14_336;
const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 128;
const EPS: f32 = 1e-5;

pub fn rows(table: &mut Table) {
    for rows in [1, 64, 16_384] {
        table.row(&format!("rmsnorm {rows}x{HIDDEN}"), |table| norm(table, rows, false));
        table.row(&format!("add rmsnorm {rows}x{HIDDEN}"), |table| norm(table, rows, true));
    }
    for rows in [1, 64, 4096] {
        table.row(&format!("silu_and_mul {rows}x{INNER}"), |table| gated(table, rows));
    }
    table.row("causal_softmax 32x2048x2048", softmax);
    for (sequences, context) in
        [(1, 1024), (1, 8192), (1, 32_768), (8, 2048), (64, 1024), (64, 4096), (256, 512)]
    {
        let case = format!("decode {sequences}x{context}");
        table.row(&case, |table| attention(table, sequences, context - 1, 1));
    }
    for (new, past) in [(512, 0), (2048, 0), (8192, 0), (512, 7680)] {
        table.row(&format!("prefill {new} on {past}"), |table| attention(table, 1, past, new));
    }
}

/// How many sets of inputs of this many bf16 elements take about 256 MiB.
fn sets_of(table: &Table, elements: usize) -> usize {
    table.size((128usize << 20).div_ceil(elements).clamp(2, 256))
}

fn exact(tensor: &Tensor) -> candle_core::Result<Tensor> {
    tensor.to_dtype(DType::F32)
}

fn norm(table: &Table, rows: usize, adds: bool) -> Result<f64> {
    let (rows, inputs) = (table.size(rows), 1 + usize::from(adds));
    let sets = sets_of(table, inputs * rows * HIDDEN);
    let all = normal((sets, inputs, rows, HIDDEN), 1.0, &table.device)?;
    let weight = normal(HIDDEN, 1.0, &table.device)?;
    let call = |set| match adds {
        true => Ok(add_rms_norm(&all.get(set)?.get(0)?, &all.get(set)?.get(1)?, &weight, EPS)?.1),
        false => rms_norm(&all.get(set)?.get(0)?, &weight, EPS),
    };
    let sum =
        (1..inputs).try_fold(all.get(0)?.get(0)?, |sum, input| sum + all.get(0)?.get(input)?)?;
    check_rows(&call(0)?, &candle_nn::ops::rms_norm(&exact(&sum)?, &exact(&weight)?, EPS)?)?;
    per_call(table, sets, |set| Ok(call(set).map(drop)?))
}

fn gated(table: &Table, rows: usize) -> Result<f64> {
    let rows = table.size(rows);
    let sets = sets_of(table, 2 * rows * INNER);
    let all = normal((sets, rows, 2 * INNER), 1.0, &table.device)?;
    let half = |set, index: usize| all.get(set)?.narrow(1, index * INNER, INNER);
    let call = |set| silu_mul(&half(set, 0)?, &half(set, 1)?);
    check_rows(&call(0)?, &(exact(&half(0, 0)?)?.silu()? * exact(&half(0, 1)?)?)?)?;
    per_call(table, sets, |set| Ok(call(set).map(drop)?))
}

fn softmax(table: &Table) -> Result<f64> {
    let rows = table.size(2048);
    let scores = normal((table.size(HEADS), rows, 2048), 1.0, &table.device)?;
    // The last row sees every column.
    let last = |tensor: &Tensor| tensor.narrow(1, rows - 1, 1)?.contiguous();
    check_rows(
        &last(&causal_softmax(&scores)?)?,
        &candle_nn::ops::softmax_last_dim(&exact(&last(&scores)?)?)?,
    )?;
    per_call(table, 1, |_| Ok(causal_softmax(&scores).map(drop)?))
}

/// Each set of inputs is a layer of one cache.
fn attention(table: &Table, sequences: usize, past: usize, new: usize) -> Result<f64> {
    let [sequences, past, new] = [sequences, past, new].map(|size| table.size(size));
    let layers = sets_of(table, 2 * sequences * (past + new) * KV_HEADS * HEAD_DIM);
    let capacity = Capacity::tokens(sequences * (past + new).next_multiple_of(32));
    let config =
        CacheConfig::new(vec![LayerShape::new(KV_HEADS, HEAD_DIM); layers], DType::BF16, capacity);
    let mut cache = KvCache::new(&config, &table.device)?;
    let rows = normal((past + sequences * new, KV_HEADS, HEAD_DIM), 1.0, &table.device)?;
    let ids = fill(&mut cache, layers, sequences, &rows.narrow(0, 0, past)?)?;

    let mut step = cache.begin_step(&Vec::from_iter(ids.into_iter().map(|id| (id, new))))?;
    let appended = rows.narrow(0, past, sequences * new)?;
    (0..layers).try_for_each(|layer| step.append(layer, &appended, &appended))?;
    let q = normal((sequences * new, HEADS, HEAD_DIM), 1.0, &table.device)?;
    let plain = Attention::new(0).tensor_cores(false).attend(&q, &step)?;
    check_rows(&Attention::new(0).attend(&q, &step)?, &plain)?;
    per_call(table, layers, |layer| Ok(Attention::new(layer).attend(&q, &step).map(drop)?))
}
