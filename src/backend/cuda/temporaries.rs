//! A plan's upload table and scratch memory on the device, which an operator may keep for its next
//! call.

use candle_core::cuda::DeviceId;
use candle_core::cuda::cudarc::driver::{CudaSlice, DeviceRepr};
use candle_core::{CudaDevice, Result};

use crate::backend::gpu::Plan;

/// Scratch memory above this size is freed after its call. Such a call does enough work to hide the
/// cost of allocating it again.
const MAX_KEPT_BYTES: usize = 256 << 20;

/// The temporary buffers of one call. They are allocated and freed in stream order, so they outlive
/// the launches even if they are dropped as soon as those are queued.
#[derive(Debug)]
pub(in crate::backend) struct Temporaries {
    device: DeviceId,
    pub(super) table: Option<CudaSlice<u64>>,
    pub(super) scratch: Option<CudaSlice<u8>>,
}

impl Temporaries {
    /// Provides the plan's buffers, and fills its upload table. The buffers of an earlier call are
    /// reused if they are on this device and large enough.
    pub(super) fn for_plan(
        device: &CudaDevice,
        plan: &Plan,
        earlier: Option<Self>,
    ) -> Result<Self> {
        let earlier = earlier.filter(|earlier| earlier.device == device.id());
        let (table, scratch) = earlier.map_or((None, None), |own| (own.table, own.scratch));
        let mut table = with_room(device, table, plan.table.len())?;
        if let Some(table) = &mut table {
            device.memcpy_htod(&plan.table, table)?;
        }
        let scratch = with_room(device, scratch, plan.scratch_bytes)?;
        Ok(Self { device: device.id(), table, scratch })
    }

    pub(super) fn is_worth_keeping(&self) -> bool {
        self.scratch.as_ref().is_none_or(|scratch| scratch.len() <= MAX_KEPT_BYTES)
    }
}

/// Returns a buffer of at least `len` elements, which is `earlier` if that is large enough. Returns
/// `None` if `len` is 0.
fn with_room<T: DeviceRepr>(
    device: &CudaDevice,
    earlier: Option<CudaSlice<T>>,
    len: usize,
) -> Result<Option<CudaSlice<T>>> {
    let room = match earlier {
        _ if len == 0 => return Ok(None),
        Some(buffer) if buffer.len() >= len => return Ok(Some(buffer)),
        // A sampler's upload table grows with its requests' histories, so a buffer that has been
        // outgrown is replaced by one with room to spare.
        Some(_) => len + len / 2,
        None => len,
    };
    // SAFETY: nothing reads the memory while it is uninitialised. The upload table is filled next,
    // and a plan's kernels write scratch memory before they read it.
    unsafe { device.alloc(room) }.map(Some)
}
