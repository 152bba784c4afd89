//! Copies an input that writing an output would change.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor};

use super::copy_runs::copy_heads;
use crate::backend::{check_host_storage, overlaps};
use crate::layout::same_elements;

/// `input`, or a copy of it if writing `outputs` could change it.
pub(super) fn apart_from<'a>(input: &'a Tensor, outputs: &[&Tensor]) -> Result<Cow<'a, Tensor>> {
    if !outputs.iter().any(|output| overlaps(input, output)) {
        return Ok(Cow::Borrowed(input));
    }
    // An output that its storage holds bounds the copy, for which candle would abort if it were vast.
    outputs.iter().try_for_each(|output| check_host_storage(output))?;
    contiguous_copy(input).map(Cow::Owned)
}

/// A detached copy of a tensor whose size the caller has bounded.
pub(super) fn contiguous_copy(input: &Tensor) -> Result<Tensor> {
    let (dims, device) = (input.dims(), input.device());
    let snapshot = match input.dtype() {
        // candle makes this dtype only from bytes.
        dtype @ DType::F8E8M0 => {
            Tensor::from_raw_buffer(&vec![0; input.elem_count()], dtype, dims, device)
        }
        dtype => Tensor::zeros(dims, dtype, device),
    }?;
    if snapshot.elem_count() > 0 {
        // SAFETY: the snapshot is new, and like the input.
        unsafe { copy(&snapshot, &input.detach()) }?;
    }
    Ok(snapshot)
}

/// [`apart_from`] for a kernel that can work in place: the very same view needs no copy.
pub(super) fn apart_or_same<'a>(input: &'a Tensor, output: &Tensor) -> Result<Cow<'a, Tensor>> {
    if same_elements(input.layout(), output.layout()) {
        return Ok(Cow::Borrowed(input));
    }
    apart_from(input, &[output])
}

/// Not candle's copy, which on a GPU has 32-bit offsets and lacks several dtypes.
///
/// # Safety
/// As [`copy_heads`], for any rank.
unsafe fn copy(to: &Tensor, from: &Tensor) -> Result<()> {
    // SAFETY: the caller's promise, which holds for matching parts of both too.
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
