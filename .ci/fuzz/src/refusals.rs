//! Arguments that are close to valid, or absurd: a call returns, and if it fails it changes nothing.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Module, Result, Storage, Tensor};
use candle_decode::kv_cache::{
    CacheConfig, Capacity, Draft, KvCache, LayerShape, keep_accepted, scatter,
};
use candle_decode::nn::{Attention, Linear};
use candle_decode::sampler::{Draw, Proposal, Sampler, random_sample};
use candle_decode::{
    Rope, add_rms_norm, causal_softmax, causal_softmax_into, gelu_mul, rms_norm, rms_norm_into,
};

use crate::choices::Choices;
use crate::support::data::values;
use crate::support::sampling::plain;
use crate::tensors::Tensors;

const VAST: usize = 1 << 40;

/// A tensor of `dims` in F32, or one that is wrong in one way. Vast dimensions are broadcast.
fn suspect(c: &mut Choices, tensors: &mut Tensors, dims: &[usize]) -> Result<Tensor> {
    let (mut dims, mut dtype) = (dims.to_vec(), DType::F32);
    let axis = c.within(0..=dims.len() - 1);
    match c.within(0..=15) {
        10 => dims[axis] = c.extreme_size(),
        11 => drop(dims.remove(axis)),
        12 => dims.insert(axis, c.within(0..=2)),
        13 => dtype = c.any_dtype(),
        14 if dims.iter().all(|&dim| dim < VAST) => {
            let count = dims.iter().product::<usize>().saturating_sub(c.within(1..=40));
            let short = Storage::Cpu(CpuStorage::F32(vec![0.5; count]));
            return Ok(Tensor::from_storage(short, dims, BackpropOp::none(), false));
        }
        _ => {}
    }
    let held: Vec<_> = dims.iter().map(|&dim| if dim < VAST { dim } else { 1 }).collect();
    tensors.view(c, &held, dtype)?.broadcast_as(dims)
}

fn any_params(c: &mut Choices) -> candle_decode::sampler::SamplingParams {
    let settings = c.list(0..=3, |c| (c.within(0..=10), c.extreme_float(), c.extreme_size()));
    settings.into_iter().fold(plain(), |params, (setting, value, size)| match setting {
        0 => params.temperature(value),
        1 => params.top_k(size),
        2 => params.top_p(value),
        3 => params.min_p(value),
        4 => params.repetition_penalty(value),
        5 => params.frequency_penalty(value),
        6 => params.presence_penalty(value),
        7 => params.logit_bias([(size as u32, value)]),
        8 => params.banned_tokens([size as u32]),
        9 => params.logprobs(size),
        _ => params.vocabulary(size),
    })
}

/// `probabilities` holds any values at all.
fn verify(c: &mut Choices, logits: &Tensor, probabilities: &Tensor) -> Result<()> {
    let mut sampler = Sampler::new(any_params(c), c.seed())?.with_prompt(&[0, 2, u32::MAX]);
    let (tree, width) = (c.tree(3), logits.dims().last().map_or(0, |&width| width.min(40)));
    let tokens = c.list(tree.len()..=tree.len() + 1, |c| c.within(0..=width) as u32);
    let rows = c.list(tree.len()..=tree.len() + 1, Choices::extreme_size);
    let masks = c.list(0..=8, |c| c.pick(&[u32::MAX, 0, 5, 1 << 31]));
    let planted = c.list(width..=width, Choices::extreme_float);
    let planted = Tensor::new(planted, &Device::Cpu)?;
    let (own_rows, own_logits) =
        (planted.broadcast_left(tree.len())?, planted.broadcast_left(tree.len() + 1)?);
    let bare = Proposal::new(&tree, &tokens);
    let proposal = c.pick(&[
        bare,
        bare.masks(&masks),
        bare.probabilities(probabilities),
        bare.probabilities(&own_rows),
        bare.probabilities_in(probabilities, &rows),
    ]);
    let logits = c.pick(&[logits, &own_logits]);
    let outcome = sampler.verify(proposal, logits);
    assert_eq!(outcome.is_err(), sampler.output().is_empty());
    assert!(sampler.output().iter().all(|&token| Some(&(token as usize)) < logits.dims().last()));
    outcome.map(drop)
}

pub fn operators(c: &mut Choices) -> Result<()> {
    let (mut tensors, operator) = (Tensors::default(), c.within(0..=11));
    let [a, b, d] = [(); 3].map(|()| c.extreme_size());
    let shapes: &[&[usize]] = match operator {
        0..3 => &[&[a, d], &[a, d], &[d]],
        3..6 => &[&[a, b, d], &[a, b, d]],
        6 => &[&[2, a, d], &[3, d / 2], &[3, d / 2]],
        // The work of a vast number of inputs is real, and would never end.
        7 => &[&[a, d.min(33)], &[b, d.min(33)], &[b]],
        8 => &[&[2, a, b, d], &[2, a, b, d], &[2, a, 1, d], &[2, a, 1, d]],
        9 => &[&[1, 2, a, b, d], &[1, 2, a, b, d]],
        _ => &[&[a.min(4), d], &[b, d]],
    };
    let t = shapes.iter().map(|dims| suspect(c, &mut tensors, dims)).collect::<Result<Vec<_>>>()?;
    let (snapshot, eps) = (tensors.snapshot()?, c.extreme_float());
    let sizes = c.list(4..=4, Choices::extreme_size);
    let outcome = match operator {
        0 => rms_norm(&t[0], &t[2], eps).map(drop),
        1 => rms_norm_into(&t[1], &t[0], &t[2], eps),
        2 => add_rms_norm(&t[0], &t[1], &t[2], eps).map(drop),
        3 => causal_softmax(&t[0]).map(drop),
        4 => causal_softmax_into(&t[1], &t[0]),
        5 => gelu_mul(&t[0], &t[1]).map(drop),
        6 => Rope::interleaved(&t[1], &t[2])
            .and_then(|rope| rope.apply(&t[0], &[sizes[0] as u32, sizes[1] as u32]))
            .map(drop),
        // F64 goes to candle's matrix product, which aborts on vast shapes.
        7 if t[1].dtype() == DType::F64 => Ok(()),
        7 => Linear::new(t[1].clone(), c.one_in(2).then(|| t[2].clone())).forward(&t[0]).map(drop),
        8 => {
            let past = Tensor::new(&[sizes[0] as i64, sizes[1] as i64], &Device::Cpu)?;
            scatter(&t[0], &t[1], &t[2], &t[3], &past)
        }
        9 => keep_accepted(
            &t,
            &[Draft { length: sizes[0], drafted: sizes[1], accepted: &sizes[2..] }],
        ),
        10 => {
            let [uniform, top_p] = [(); 2].map(|()| c.extreme_float());
            let draw = Draw { uniform, top_p, top_k: sizes[0], temperature: eps };
            random_sample(&t[0], &vec![draw; a.min(4)]).map(drop)
        }
        _ => verify(c, &t[0], &t[1]),
    };
    let writes = matches!(operator, 1 | 4 | 8 | 9);
    if writes && outcome.is_ok() { Ok(()) } else { snapshot.assert() }
}

pub fn cache(c: &mut Choices) -> Result<()> {
    let [heads, head_dim, size, page_size] = [(); 4].map(|()| c.extreme_size());
    let capacity = c.pick(&[
        Capacity::tokens(8),
        Capacity::tokens(size).page_size(page_size),
        Capacity::bytes(size.saturating_mul(1024)).page_size(page_size),
        Capacity::dense(size, page_size),
    ]);
    let config = CacheConfig::new([LayerShape::new(heads, head_dim)], c.any_dtype(), capacity);
    let Ok(mut cache) = KvCache::new(&config, &Device::Cpu) else { return Ok(()) };
    let id = cache.add_sequence()?;
    for _ in 0..c.within(1..=4) {
        let (before, tokens, tree) = (values(&cache.read(0, id)?.0)?, c.extreme_size(), c.tree(3));
        let free = cache.free_tokens();
        let mut tensors = Tensors::default();
        let mut operand = || suspect(c, &mut tensors, &[tokens, heads, head_dim]);
        let (q, k, v) = (operand()?, operand()?, operand()?);
        let attention = Attention::new(c.pick(&[0, 0, 0, 1, usize::MAX]))
            .scale(c.extreme_float())
            .sliding_window(c.one_in(2).then(|| c.extreme_size()))
            .soft_cap(c.one_in(2).then(|| c.extreme_float()));
        let scheduled = vec![(id, tokens, &tree); c.pick(&[1, 1, 1, 2])];
        let outcome = cache.begin_draft_step(&scheduled).and_then(|mut step| {
            attention.forward(&q, &k, &v, &mut step)?;
            Ok(step.commit()?)
        });
        if outcome.is_err() {
            assert_eq!((values(&cache.read(0, id)?.0)?, cache.free_tokens()), (before, free));
        }
        let (length, accepted) = (cache.length(id)?, c.list(0..=2, Choices::extreme_size));
        let draft = Draft { length, drafted: c.extreme_size(), accepted: &accepted };
        if cache.keep_accepted(&[(id, draft)]).is_err() {
            assert_eq!(cache.length(id)?, length);
        }
    }
    Ok(())
}
