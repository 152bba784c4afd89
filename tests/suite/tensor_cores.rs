//! Attention on CUDA's tensor cores: the plain kernel's cases, and the promises that differ from its own.
//!
//! Every unused slot holds NaN. On the stand-in driver, each case also asserts which kernels it ran.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_decode::kv_cache::Capacity;
use candle_decode::nn::Attention;
use proptest::prelude::*;
use proptest::sample::select;

use crate::attention::{any_share, sinks, tree};
use crate::support::attention::{AttentionCase, Share, spoiled_cache};
use crate::support::data::{assert_rows_close, normal, tensor, values};
use crate::support::driver::{assert_attends_with, launched};
use crate::support::rows::bits;
use crate::support::views::View;
use crate::support::{assert_refused, for_all};

const HALVES: [DType; 2] = [DType::BF16, DType::F16];
const HEAD_DIMS: [usize; 5] = [64, 80, 96, 128, 256];

/// Twice the worst error of a row that was measured on a card.
fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::BF16 { 2.0 * 4.6e-3 } else { 2.0 * 5.1e-4 }
}

fn case(dtype: DType, shape: [usize; 3], shares: Vec<Share>) -> AttentionCase {
    let plain = AttentionCase::plain(shape, shares);
    AttentionCase { cache_dtype: dtype, query_dtype: dtype, tensor_cores: true, ..plain }
}

/// The result of `work`, whose attention must be these forms on tensor cores, and no other kernel.
fn on_tensor_cores<R>(
    forms: &[&str],
    dtype: DType,
    head_dim: usize,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let (result, kernels) = launched(work)?;
    if let Some(mut kernels) = kernels {
        kernels.retain(|kernel| kernel.contains("attention"));
        let name = |form| format!("tensor_attention_{form}_{dtype:?}_{head_dim} sm_80");
        assert_eq!(kernels, Vec::from_iter(forms.iter().map(name)));
    }
    Ok(result)
}

/// The queries and their result.
fn run(case: &AttentionCase, device: &Device) -> Result<(Tensor, Tensor)> {
    let has = |tokens: std::ops::Range<usize>| {
        case.shares.iter().any(|share| tokens.contains(&share.new_tokens()))
    };
    let forms = [has(9..usize::MAX).then_some("wide"), has(1..9).then_some("narrow")];
    let forms: Vec<_> = forms.into_iter().flatten().collect();
    on_tensor_cores(&forms, case.cache_dtype, case.head_dim, || case.run(device))
}

fn check(case: &AttentionCase) -> Result<()> {
    let (q, found) = run(case, &Device::new_cuda(0)?)?;
    assert_rows_close(&found, &case.expected(&q)?, tolerance(case.cache_dtype))
}

#[test]
fn any_views_pages_and_settings_match_f64() -> Result<()> {
    let shape = (1..3usize, select(vec![1, 2, 3, 4, 7, 9, 16]), select(&HEAD_DIMS[..]));
    let settings = (
        select(vec![None, Some(0.0), Some(0.11)]),
        select(vec![None, None, Some(1), Some(2), Some(31), Some(65)]),
        select(vec![None, None, Some(1.5), Some(50.0), Some(1e6)]),
    );
    let shares = prop::collection::vec(any_share(), 1..4)
        .prop_filter("a token", |shares| shares.iter().any(|share| share.new_tokens() > 0));
    let pages = select(vec![16, 32, 32, 48, 4096]);
    let cases = (shape, pages, select(&HALVES[..]), View::any(3), settings, shares);
    for_all(60, cases, |(shape, page_size, dtype, view, (scale, window, cap), shares)| {
        let page_size = Some(page_size);
        check(&AttentionCase {
            page_size,
            view,
            scale,
            window,
            cap,
            ..case(dtype, shape.into(), shares)
        })
    })
}

fn mixed_step() -> Vec<Share> {
    let branching = Share { past: 509, undrafted: 1, tree: tree([0, 0, 1, 2, 0, 3]) };
    vec![Share::plain(200, 1), Share::plain(100, 70), Share::plain(5, 0), branching]
}

#[test]
fn a_mixed_step_with_heads_of_64() -> Result<()> {
    check(&case(DType::BF16, [1, 3, 64], mixed_step()))
}

#[test]
fn every_head_size_in_both_dtypes() -> Result<()> {
    for head_dim in HEAD_DIMS {
        HALVES
            .into_iter()
            .try_for_each(|dtype| check(&case(dtype, [2, 2, head_dim], mixed_step())))?;
    }
    Ok(())
}

#[test]
fn an_fp8_cache_with_every_head_size() -> Result<()> {
    let device = Device::new_cuda(0)?;
    for head_dim in [64, 128, 256] {
        for (dtype, cap) in [(DType::BF16, None), (DType::F16, Some(1.5))] {
            let case = case(dtype, [2, 2, head_dim], mixed_step());
            let case = AttentionCase { cache_dtype: DType::F8E4M3, cap, ..case };
            let ((q, found), kernels) = launched(|| case.run(&device))?;
            let name = |form| format!("tensor_attention_{form}_{dtype:?}_F8E4M3_{head_dim}");
            assert_attends_with(kernels, &[&name("narrow"), &name("wide")]);
            assert_rows_close(&found, &case.expected(&q)?, tolerance(dtype))?;
        }
    }
    Ok(())
}

#[test]
fn sinks_join_whole_and_split_rows() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let sinks = Some(sinks(DType::BF16, &device)?);
    let case = AttentionCase { sinks, ..case(DType::BF16, [2, 3, 64], mixed_step()) };
    let (q, found) = run(&case, &device)?;
    assert_rows_close(&found, &case.expected(&q)?, tolerance(DType::BF16))
}

#[test]
fn long_rows_are_split_and_merged() -> Result<()> {
    // The last has more than 16 splits of 512, so they double.
    let shares = [(511, 1), (512, 1), (1020, 8), (1020, 9), (8200, 2)];
    let shares = Vec::from(shares.map(|(past, new)| Share::plain(past, new)));
    for window in [None, Some(3), Some(600)] {
        check(&AttentionCase { window, ..case(DType::F16, [1, 3, 64], shares.clone()) })?;
    }
    check(&case(DType::BF16, [1, 50, 64], vec![Share::plain(1100, 1)]))
}

#[test]
fn chunks_on_a_long_past_are_split_and_merged() -> Result<()> {
    let shares = vec![Share::plain(2048, 9), Share::plain(2050, 131), Share::plain(2047, 20)];
    for window in [None, Some(1050)] {
        check(&AttentionCase { window, ..case(DType::F16, [1, 2, 64], shares.clone()) })?;
    }
    Ok(())
}

#[test]
fn a_tree_of_more_drafts_than_an_item_holds() -> Result<()> {
    let tree = tree((0..150).map(|draft| draft - draft * 7 % 5 % (draft + 1)));
    let drafts = case(DType::F16, [1, 2, 64], vec![Share { past: 20, undrafted: 1, tree }]);
    check(&drafts)?;
    check(&AttentionCase { window: Some(9), ..drafts })
}

#[test]
fn a_decode_step_with_more_pieces_than_blocks() -> Result<()> {
    let shares = (0..68).map(|index| Share::plain(index % 3, 1)).collect();
    check(&case(DType::BF16, [32, 1, 64], shares))
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch_pages_and_view() -> Result<()> {
    let device = Device::new_cuda(0)?;
    for share in
        [Share::plain(1030, 1), Share::plain(600, 5), Share::plain(90, 40), Share::plain(2100, 12)]
    {
        let alone = case(DType::BF16, [1, 4, 64], vec![share.clone()]);
        let expected = bits(&run(&alone, &device)?.1)?;
        for page_size in [16, 48] {
            let shares = vec![share.clone(), Share::plain(3, 140), Share::plain(700, 8)];
            let batch = AttentionCase { shares, page_size: Some(page_size), ..alone.clone() };
            assert!(bits(&run(&batch, &device)?.1.narrow(0, 0, share.new_tokens())?)? == expected);
        }
    }

    let mut cache = spoiled_cache([2, 64], DType::F16, Capacity::tokens(32), &device)?;
    let (id, x) = (cache.add_sequence()?, normal((20, 4, 65), DType::F16, 1, &device)?);
    let mut step = cache.begin_step(&[(id, 20)])?;
    let misaligned = x.narrow(2, 1, 64)?;
    step.append(0, &misaligned.narrow(1, 0, 2)?, &misaligned.narrow(1, 2, 2)?)?;
    let attend =
        |q| on_tensor_cores(&["wide"], DType::F16, 64, || Attention::new(0).attend(q, &step));
    let aligned = misaligned.contiguous()?;
    assert!(bits(&attend(&misaligned)?)? == bits(&attend(&aligned)?)?);
    let tracked = Var::from_tensor(&x)?.narrow(2, 1, 64)?;
    assert_refused(attend(&tracked)?.backward(), &["attention"]);
    Ok(())
}

#[test]
fn chunks_of_a_prefill_and_shards_of_its_heads_have_its_bits() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let qkv = normal((200, 10, 64), DType::BF16, 2, &device)?;
    let prefill = |first: usize, kv_heads: usize, chunks: &[usize]| {
        let mut cache = spoiled_cache([kv_heads, 64], DType::BF16, Capacity::tokens(200), &device)?;
        let (id, mut results) = (cache.add_sequence()?, Vec::new());
        for &new in chunks {
            let qkv = qkv.narrow(0, cache.length(id)?, new)?;
            let q = qkv.narrow(1, 3 * first, 3 * kv_heads)?;
            let (k, v) = (qkv.narrow(1, 6 + first, kv_heads)?, qkv.narrow(1, 8 + first, kv_heads)?);
            let mut step = cache.begin_step(&[(id, new)])?;
            let forward = || Attention::new(0).forward(&q, &k, &v, &mut step);
            results.push(on_tensor_cores(&["wide"], DType::BF16, 64, forward)?);
            step.commit()?;
        }
        Tensor::cat(&results, 0)
    };
    let whole = prefill(0, 2, &[200])?;
    assert!(bits(&prefill(0, 2, &[9, 61, 130])?)? == bits(&whole)?);
    assert!(bits(&prefill(1, 1, &[200])?)? == bits(&whole.narrow(1, 3, 3)?)?);
    Ok(())
}

#[test]
fn the_counters_are_ready_for_the_next_call() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let mut cache = spoiled_cache([1, 64], DType::F16, Capacity::tokens(1600), &device)?;
    let (id, past) = (cache.add_sequence()?, normal((1550, 1, 64), DType::F16, 1, &device)?);
    let mut step = cache.begin_step(&[(id, 1550)])?;
    step.append(0, &past, &past)?;
    step.commit()?;
    let (new, q) = (past.narrow(0, 0, 1)?, normal((1, 40, 64), DType::F16, 2, &device)?);
    let mut step = cache.begin_step(&[(id, 1)])?;
    step.append(0, &new, &new)?;
    // The calls merge four, two and three splits, and the last needs more counters.
    for (heads, window) in [(2, None), (2, Some(100)), (2, None), (40, Some(600))] {
        let (q, layer) = (q.narrow(1, 0, heads)?, Attention::new(0).sliding_window(window));
        let found = on_tensor_cores(&["narrow"], DType::F16, 64, || layer.attend(&q, &step))?;
        let plain = layer.tensor_cores(false).attend(&q, &step)?;
        assert_rows_close(&found, &values(&plain)?, tolerance(DType::F16))?;
    }
    Ok(())
}

/// Attends over sequences of four tokens, whose heads have one key or value and then zeros. Each query is 1,
/// and the scale too. Gives the first column of the result.
fn first_columns(layer: Attention, dtype: DType, k: &[f32], v: &[f32]) -> Result<Vec<f32>> {
    let device = Device::new_cuda(0)?;
    let mut cache = spoiled_cache([1, 64], dtype, Capacity::tokens(8 * k.len()), &device)?;
    let shares = k.chunks(4).map(|_| Ok((cache.add_sequence()?, 4))).collect::<Result<Vec<_>>>()?;
    let heads = |column: &[f32]| {
        let rows = column
            .iter()
            .flat_map(|&first| (0..64).map(move |at| if at == 0 { first } else { 0.0 }));
        tensor(&rows.collect::<Vec<_>>(), (k.len(), 1, 64), dtype, &device)
    };
    let (q, k, v) = (heads(&vec![1.0; k.len()])?, heads(k)?, heads(v)?);
    let mut step = cache.begin_step(&shares)?;
    let forward = || layer.scale(1.0).forward(&q, &k, &v, &mut step);
    let found = on_tensor_cores(&["narrow"], dtype, 64, forward)?;
    Ok(values(&found)?.into_iter().step_by(64).map(|value| value as f32).collect())
}

#[test]
fn softmax_weights_are_rounded_to_16_bits() -> Result<()> {
    // A weight of e^(-2⁻¹³) rounds to 1 in both dtypes, so two opposite values cancel exactly.
    for dtype in HALVES {
        let (k, v) = ([0.0, -2f32.powi(-13), 0.0, 0.0], [1024.0, -1024.0, 0.0, 0.0]);
        assert_eq!(first_columns(Attention::new(0), dtype, &k, &v)?[1], 0.0);
    }
    Ok(())
}

#[test]
fn scores_are_safe_up_to_1e8_and_can_overflow_past_it() -> Result<()> {
    let v = [2.0, 4.0, 6.0, 8.0];
    let with_scores =
        |size: f32| first_columns(Attention::new(0), DType::BF16, &[-size, -size, size, 0.0], &v);
    for size in [1e2, 1e5, 3e7, 1e8] {
        assert_eq!(with_scores(size)?, [2.0, 3.0, 6.0, 6.0], "{size}");
    }
    assert_ne!(with_scores(1e30)?, [2.0, 3.0, 6.0, 6.0]);
    Ok(())
}

#[test]
fn infinite_and_nan_scores_reach_only_the_rows_that_see_them() -> Result<()> {
    const NAN: f32 = f32::NAN;
    const INFINITY: f32 = f32::INFINITY;
    let plain = || Attention::new(0);
    for (layer, k, expected) in [
        (plain(), [-INFINITY, -INFINITY, 0.0, 0.0], [0.0, 0.0, 6.0, 7.0]),
        (plain(), [0.0, 0.0, NAN, 0.0], [2.0, 3.0, NAN, NAN]),
        (plain(), [0.0, INFINITY, 0.0, 0.0], [2.0, NAN, NAN, NAN]),
        (plain().soft_cap(5.0), [INFINITY, 1e30, NAN, 0.0], [2.0, 3.0, NAN, NAN]),
        (plain().sliding_window(2), [NAN, 0.0, 0.0, 0.0], [NAN, NAN, 5.0, 7.0]),
    ] {
        let found = first_columns(layer, DType::BF16, &k, &[2.0, 4.0, 6.0, 8.0])?;
        assert_eq!(format!("{found:?}"), format!("{expected:?}"));
    }
    Ok(())
}

#[test]
fn a_nan_value_reaches_other_rows_of_its_sequence_and_no_other_sequence() -> Result<()> {
    for (dtype, spoiler) in HALVES.into_iter().zip([f32::NAN, f32::INFINITY]) {
        let v = [2.0, 4.0, 6.0, 8.0, 2.0, 4.0, 6.0, spoiler, 2.0, 4.0, 6.0, 8.0];
        let found = first_columns(Attention::new(0), dtype, &[0.0; 12], &v)?;
        assert!(found[4..7].iter().all(|value| value.is_nan()), "{found:?}");
        assert_eq!([&found[..4], &found[8..]], [[2.0, 3.0, 4.0, 5.0]; 2]);
    }
    Ok(())
}

#[test]
fn other_layers_and_the_setting_keep_the_plain_kernel() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let served = case(DType::BF16, [1, 2, 64], vec![Share::plain(20, 3)]);
    for case in [
        AttentionCase { tensor_cores: false, ..served.clone() },
        AttentionCase { query_dtype: DType::F16, ..served.clone() },
        AttentionCase { page_size: Some(24), ..served.clone() },
        AttentionCase { head_dim: 56, ..served.clone() },
    ] {
        let ((), kernels) = launched(|| case.check(&device))?;
        assert_attends_with(kernels, &["attention_BF16_64"]);
    }
    Ok(())
}
