//! The operators that only move bits, on the caller's own tensors.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{Draft, keep_accepted, scatter};

use crate::choices::Choices;
use crate::support::data::{offsets, storage_bytes};
use crate::tensors::Tensors;

fn small(c: &mut Choices) -> usize {
    c.pick(&[1, 2, 3, 1, 2, 3, 1, 0])
}

pub fn scatter_rows(c: &mut Choices) -> Result<()> {
    let (mut tensors, dtype) = (Tensors::default(), c.any_dtype());
    let (batch, heads, slots) = (small(c), small(c), c.within(1..=9));
    let (tokens, k_dim) = (c.within(0..=slots), c.length(70));
    let v_dim = if c.one_in(4) { c.length(70) } else { k_dim };
    let mut view = |slots, dim| tensors.view(c, &[batch, heads, slots, dim], dtype);
    let (caches, new) =
        ([view(slots, k_dim)?, view(slots, v_dim)?], [view(tokens, k_dim)?, view(tokens, v_dim)?]);
    let room = slots - tokens;
    let past = c.list(batch..=batch, |c| c.within(0..=room) + usize::from(c.one_in(24)));
    let lengths = Tensor::from_iter(past.iter().map(|&past| past as i64), &Device::Cpu)?
        .to_dtype(c.pick(&[DType::I64, DType::U32]))?;

    let is_valid =
        tensors.are_writable(&[&caches[0], &caches[1]]) && past.iter().all(|&past| past <= room);
    let mut snapshot = tensors.snapshot()?;
    for (cache, new) in caches.iter().zip(&new).filter(|_| is_valid) {
        let source = storage_bytes(new)?;
        for (sequence, &past) in past.iter().enumerate() {
            let to = offsets(&cache.narrow(0, sequence, 1)?.narrow(2, past, tokens)?);
            let pairs = to.into_iter().zip(offsets(&new.narrow(0, sequence, 1)?));
            pairs.for_each(|(to, from)| snapshot.behind(cache).copy(to, &source, from));
        }
    }
    let outcome = scatter(&caches[0], &caches[1], &new[0], &new[1], &lengths);
    assert_eq!(outcome.is_ok(), is_valid, "{outcome:?}");
    snapshot.assert()
}

pub fn keep_drafts(c: &mut Choices) -> Result<()> {
    let (mut tensors, batch, slots) = (Tensors::default(), small(c), c.within(1..=12));
    let mut layers = Vec::new();
    for _ in 0..c.within(1..=3) {
        let (dims, dtype) = ([batch, 2, small(c), slots, c.length(40)], c.any_dtype());
        layers.push(tensors.view(c, &dims, dtype)?);
    }
    let mut is_valid = tensors.are_writable(&layers.iter().collect::<Vec<_>>());
    let choices = c.list(batch..=batch, |c| {
        let length = slots - c.within(0..=slots);
        let drafted = length - c.within(0..=length);
        let mut accepted = c.distinct(drafted);
        if c.one_in(24) {
            accepted.push(c.pick(&[drafted, usize::MAX, *accepted.first().unwrap_or(&drafted)]));
            is_valid = false;
        }
        (length, drafted, accepted)
    });
    let drafts: Vec<_> = (choices.iter())
        .map(|&(length, drafted, ref accepted)| Draft { length, drafted, accepted })
        .collect();

    let mut snapshot = tensors.snapshot()?;
    for layer in layers.iter().filter(|_| is_valid) {
        for (sequence, draft) in drafts.iter().enumerate() {
            let (rows, base) = (layer.narrow(0, sequence, 1)?, draft.length - draft.drafted);
            for (place, index) in draft.accepted.iter().enumerate() {
                let to = offsets(&rows.narrow(3, base + place, 1)?);
                let pairs = to.into_iter().zip(offsets(&rows.narrow(3, base + index, 1)?));
                pairs.for_each(|(to, from)| snapshot.behind(layer).copy_within(to, from));
            }
        }
    }
    let outcome = keep_accepted(&layers, &drafts);
    assert_eq!(outcome.is_ok(), is_valid, "{outcome:?}");
    snapshot.assert()
}
