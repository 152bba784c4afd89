//! A plan's table and scratch on the device, which an operator may keep for its next call.

use candle_core::cuda::DeviceId;
use candle_core::cuda::cudarc::driver::{CudaSlice, DeviceRepr};
use candle_core::{CudaDevice, Result};

use crate::backend::gpu::Plan;

/// Larger scratch is freed after its call, which did enough work to hide that.
const MAX_KEPT_BYTES: usize = 256 << 20;

/// These are allocated and freed in stream order, so they outlive the launches.
#[derive(Debug)]
pub(in crate::backend) struct Temporaries {
    device: DeviceId,
    pub(super) table: Option<CudaSlice<u64>>,
    pub(super) scratch: Option<CudaSlice<u8>>,
}

impl Temporaries {
    /// Uploads the plan's table. Those of an earlier call serve again if they are large enough.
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

/// A buffer of at least `len` elements, unless that is 0.
fn with_room<T: DeviceRepr>(
    device: &CudaDevice,
    earlier: Option<CudaSlice<T>>,
    len: usize,
) -> Result<Option<CudaSlice<T>>> {
    let room = match earlier {
        _ if len == 0 => return Ok(None),
        Some(buffer) if buffer.len() >= len => return Ok(Some(buffer)),
        // A sampler's table grows with its requests' histories, so it gets room to spare.
        Some(_) => len + len / 2,
        None => len,
    };
    // SAFETY: the table is uploaded next, and a plan's kernels write scratch before they read it.
    unsafe { device.alloc(room) }.map(Some)
}
