//! Makes a tensor of bytes on a device a piece at a time, so that the host never holds all of it.

use candle_core::{Device, Error, Result, Tensor};

use super::cpu::zeroed;

/// Returns `len` bytes on `device`, at the start of a new storage that is aligned to 16 bytes.
/// `len` and `piece_len` are positive multiples of 16.
///
/// `fill(start, piece)` is called for each piece in order, with its offset and its bytes, which are
/// zeros. All pieces but the last have `piece_len` bytes. When this returns, any thread may use the
/// tensor.
pub(crate) fn upload(
    device: &Device,
    len: usize,
    piece_len: usize,
    mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let mut fill_in_place = |bytes: &mut [u8]| {
        let mut pieces = bytes.chunks_mut(piece_len).enumerate();
        pieces.try_for_each(|(index, piece)| fill(index * piece_len, piece))
    };
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => {
            use candle_core::op::BackpropOp;
            use candle_core::{CudaStorage, Storage};

            // SAFETY: the loop below writes every byte before the memory becomes a tensor.
            let mut memory = unsafe { cuda.alloc::<u8>(len) }?;
            let mut piece = host_zeros(piece_len.min(len))?;
            for start in (0..len).step_by(piece_len) {
                piece.clear();
                piece.resize(piece_len.min(len - start), 0);
                fill(start, &mut piece)?;
                cuda.memcpy_htod(&piece, &mut memory.slice_mut(start..start + piece.len()))?;
            }
            // Under `Device::new_cuda`, another thread's stream would not wait for these copies.
            device.synchronize()?;
            let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(memory, cuda.clone()));
            Ok(Tensor::from_storage(storage, len, BackpropOp::none(), false))
        }
        #[cfg(feature = "metal")]
        Device::Metal(metal) => super::metal::written_by_host(len, metal, fill_in_place),
        _ => {
            // Allocators align a block of 16 bytes or more to 16.
            let mut bytes = host_zeros(len)?;
            fill_in_place(&mut bytes)?;
            Tensor::from_vec(bytes, len, device)
        }
    }
}

fn host_zeros(len: usize) -> Result<Vec<u8>> {
    zeroed(len).ok_or_else(|| Error::Msg(format!("candle-decode: cannot allocate {len} bytes")))
}
