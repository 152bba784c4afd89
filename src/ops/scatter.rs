//! Writes new keys and values into a cache.
//!
//! This file has the checks of the public `scatter`, and `write_runs`, which it shares with
//! `KvCache`. The kernels are in `copy_runs`.

use candle_core::{DType, Result, Tensor};

use super::apart::apart_from;
use super::copy_runs::{Caches, CopyRuns, Inputs};
use super::paged_layer::Scales;
use crate::backend;
use crate::error::Check;
use crate::layout::Place;

const CHECK: Check = Check("scatter");

/// Appends to caches in place: `cache[b, :, past[b]..past[b] + T] = new[b]`, for K and for V.
///
/// The caches are `[B, H, S, D]` and the new rows `[B, H, T, D]`, as any views. They may be the two
/// halves of one tensor, and V's `D` may differ from K's. Every dtype of whole bytes works, and
/// bits are kept. `k` and `v` count as detached: no gradient flows to them.
///
/// `past_lengths` is `[B]` in I64, I32 or U32, on the CPU or the caches' device. It is always
/// checked, so lengths on a GPU cost a read-back; [`KvCache`](crate::kv_cache::KvCache) needs none.
///
/// # Errors
/// If a shape, dtype or device does not fit, a sequence has no room, or the caches overlap, repeat
/// an element or track gradients. Nothing is written then.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let k_cache = Tensor::zeros((2, 1, 3, 1), DType::F32, &Device::Cpu)?;
/// let v_cache = k_cache.zeros_like()?;
/// let new = Tensor::new(&[7f32, 8.], &Device::Cpu)?.reshape((2, 1, 1, 1))?;
/// let past_lengths = Tensor::new(&[0u32, 2], &Device::Cpu)?;
/// candle_decode::kv_cache::scatter(&k_cache, &v_cache, &new, &new, &past_lengths)?;
/// assert_eq!(k_cache.flatten_all()?.to_vec1::<f32>()?, [7., 0., 0., 0., 0., 8.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn scatter(
    k_cache: &Tensor,
    v_cache: &Tensor,
    k: &Tensor,
    v: &Tensor,
    past_lengths: &Tensor,
) -> Result<()> {
    let &[batch, heads, capacity, k_dim] = k_cache.dims() else {
        return Err(CHECK.wrong_shape("k_cache", k_cache, "[batch, heads, slots, head_dim]"));
    };
    let v_dim = v_cache.dims().get(3).copied().unwrap_or(k_dim);
    CHECK.shape("v_cache", v_cache, &[batch, heads, capacity, v_dim])?;
    let &[_, _, tokens, _] = k.dims() else {
        return Err(CHECK.wrong_shape("k", k, format_args!("[{batch}, {heads}, tokens, {k_dim}]")));
    };
    CHECK.whole_bytes("k_cache", k_cache.dtype())?;
    CHECK.shape("k", k, &[batch, heads, tokens, k_dim])?;
    CHECK.shape("v", v, &[batch, heads, tokens, v_dim])?;
    for (name, tensor) in [("v_cache", v_cache), ("k", k), ("v", v)] {
        CHECK.dtype(name, tensor, k_cache.dtype())?;
        CHECK.same_device(name, tensor, k_cache)?;
        backend::check_host_storage(tensor)?;
    }
    CHECK.writable("k_cache", k_cache)?;
    CHECK.writable("v_cache", v_cache)?;
    if backend::first_overlap([k_cache, v_cache]).is_some() {
        return Err(CHECK.refusal("v_cache", "overlaps `k_cache`", "separate elements"));
    }

    CHECK.shape("past_lengths", past_lengths, &[batch])?;
    backend::check_host_storage(past_lengths)?;
    // A broadcast view can stand for more lengths than memory holds.
    let mut places = Vec::new();
    if places.try_reserve_exact(batch).is_err() {
        return Err(CHECK.wrong_shape("past_lengths", past_lengths, "a batch that fits in memory"));
    }
    if !past_lengths.device().is_cpu() {
        CHECK.same_device("past_lengths", past_lengths, k_cache)?;
    }
    for (page, past) in read_lengths(past_lengths)?.into_iter().enumerate() {
        let has_room = |slot: &usize| slot.checked_add(tokens).is_some_and(|end| end <= capacity);
        let slot = usize::try_from(past).ok().filter(has_room).ok_or_else(|| {
            CHECK.refusal(
                format_args!("past_lengths[{page}]"),
                format_args!("is {past}"),
                format_args!("0 or more, with room for {tokens} new tokens in {capacity} slots"),
            )
        })?;
        places.push(Place { page, slot });
    }
    // SAFETY: the checks above cover the shapes, dtypes and devices, and show that the caches are
    // writable and apart. Each run goes to its own page, and was found to fit there.
    unsafe { write_runs([k_cache, v_cache], [k, v], Scales::ONE, &places, None) }
}

/// Reads `past_lengths` to the host as `i64`, from any of the accepted dtypes.
fn read_lengths(lengths: &Tensor) -> Result<Vec<i64>> {
    match lengths.dtype() {
        DType::I64 | DType::I32 | DType::U32 if lengths.elem_count() == 0 => Ok(Vec::new()),
        DType::I64 => backend::read_back(lengths),
        DType::I32 => Ok(backend::read_back::<i32>(lengths)?.into_iter().map(i64::from).collect()),
        DType::U32 => Ok(backend::read_back::<u32>(lengths)?.into_iter().map(i64::from).collect()),
        other => Err(CHECK.wrong_dtype("past_lengths", other, "I64, I32 or U32")),
    }
}

/// Copies run `n` of the new keys and values to the slots that start at `places[n]`.
///
/// Floats are divided by `scales` on their way into FP8. `uploaded` is a step table that already
/// holds the places on the GPU, and their offset in it, in `u32`s. Without it, the call uploads the
/// places itself.
///
/// # Safety
/// - The caches are `[pages, H, page_size, D]` and writable, and do not overlap each other.
/// - The new rows are `[runs, H, T, D]`, or `[runs, H, D]` for runs of one token. They have the
///   cache's dtype or, if the cache holds floats or FP8, any float dtype.
/// - The runs fit their pages and do not overlap.
/// - All tensors are on one device.
pub(crate) unsafe fn write_runs(
    caches: [&Tensor; 2],
    new: [&Tensor; 2],
    scales: Scales,
    places: &[Place],
    uploaded: Option<(&Tensor, u32)>,
) -> Result<()> {
    let [k_cache, v_cache] = caches;
    let [k, v] = new;
    let (k, v) = (apart_from(k, &caches)?, apart_from(v, &caches)?);
    let [k, v] = [&*k, &*v].map(|new| Some(new).filter(|new| !new.dims().contains(&0)));
    let (step_table, places_at) = uploaded.unzip();
    let write = |k: Option<&Tensor>, v: Option<&Tensor>| {
        if k.or(v).is_none() {
            return Ok(());
        }
        let caches = Caches { k: k.and(Some(k_cache)), v: v.and(Some(v_cache)) };
        let inputs = Inputs { k, v, step_table };
        // SAFETY: the caller guarantees the shapes and dtypes, and that the runs fit their pages
        // without overlapping. Empty halves have been left out, and `apart_from` has copied any new
        // rows that overlapped a cache.
        unsafe { backend::write(&CopyRuns { places, places_at, scales }, caches, inputs) }
    };
    // The CPU writes keys and values in separate calls, and a GPU writes both in one launch.
    if backend::runs_on_host(k_cache.device()) {
        write(k, None)?;
        return write(None, v);
    }
    write(k, v)
}
