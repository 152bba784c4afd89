//! Keeps inputs *apart* from outputs, which means that the two do not overlap in memory.
//!
//! Kernels write their outputs while they still read their inputs, so an input that overlaps an
//! output is copied before the call.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};

use super::copy_runs::copy_heads;
use crate::backend::{check_host_storage, overlaps};
use crate::layout::same_elements;

/// Returns `input`, or a copy of it if writing `outputs` could change it.
pub(super) fn apart_from<'a>(input: &'a Tensor, outputs: &[&Tensor]) -> Result<Cow<'a, Tensor>> {
    if !outputs.iter().any(|output| overlaps(input, output)) {
        return Ok(Cow::Borrowed(input));
    }
    // candle aborts if it cannot allocate the copy. Checking that the outputs really lie inside
    // their storage puts a bound on the copy's size.
    outputs.iter().try_for_each(|output| check_host_storage(output))?;
    contiguous_copy(input).map(Cow::Owned)
}

/// Returns a contiguous, detached copy of `input`. The caller must have bounded its size, because
/// candle aborts if the host's memory is short.
pub(super) fn contiguous_copy(input: &Tensor) -> Result<Tensor> {
    let dims = input.dims();
    let device = input.device();
    let snapshot = match input.dtype() {
        // candle makes this dtype only from bytes.
        dtype @ DType::F8E8M0 => {
            Tensor::from_raw_buffer(&vec![0; input.elem_count()], dtype, dims, device)
        }
        dtype => Tensor::zeros(dims, dtype, device),
    }?;
    if snapshot.elem_count() > 0 {
        // SAFETY: the snapshot has the input's shape, dtype and device, and is not empty. It is
        // new, so it is writable and does not overlap the input.
        unsafe { copy(&snapshot, &input.detach()) }?;
    }
    Ok(snapshot)
}

/// Like [`apart_from`], but for a kernel that can work in place. If `input` and `output` have the
/// same layout, they are either the same view or in different storages, so no copy is needed.
pub(super) fn apart_or_same<'a>(input: &'a Tensor, output: &Tensor) -> Result<Cow<'a, Tensor>> {
    if same_elements(input.layout(), output.layout()) {
        return Ok(Cow::Borrowed(input));
    }
    apart_from(input, &[output])
}

/// Copies `from` into `to`, as one or more copies of rank 4.
///
/// candle's own copy is not used, because on a GPU it has 32-bit offsets and lacks several dtypes.
///
/// # Safety
/// The views meet the conditions of [`copy_heads`], except that they may have any rank.
unsafe fn copy(to: &Tensor, from: &Tensor) -> Result<()> {
    // SAFETY: the caller guarantees that the views are alike, not empty and apart, and that `to` is
    // writable. Adding a dimension to both, or taking the same slice of both, keeps all of that
    // true.
    unsafe {
        match from.rank() {
            ..4 => copy(&to.unsqueeze(0)?, &from.unsqueeze(0)?),
            4 => copy_heads(to, from),
            _ => (0..from.dim(0)?).try_for_each(|index| {
                let part = |tensor: &Tensor| tensor.narrow(0, index, 1)?.squeeze(0);
                copy(&part(to)?, &part(from)?)
            }),
        }
    }
}
