//! What is looked up once for each CUDA device: its [`Target`], and the kernels that it has loaded.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, Weak};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::{
    CUdevice_attribute, CUfunction, CUfunction_attribute,
};
use candle_core::cuda::{DeviceId, WrapErr};
use candle_core::{CudaDevice, Error, Result};

use super::ptx;
use crate::backend::gpu::plan::Launch;
use crate::backend::gpu::{BackEnd, Target};

/// The driver's handle of a loaded kernel. candle's device owns the kernel's module, so the handle
/// is valid for as long as that device lives.
struct Function(CUfunction);

// SAFETY: the driver lets any thread launch a function, and cudarc's own handle is `Send` too.
unsafe impl Send for Function {}
// SAFETY: the handle never changes, and the driver lets several threads launch it at once.
unsafe impl Sync for Function {}

/// The cached properties and kernels of one of candle's CUDA devices.
pub(super) struct Card {
    /// The key of this card. candle never gives two devices the same ID.
    id: DeviceId,
    /// The device's stream. The weak reference tells when the device has been dropped, without
    /// keeping its context alive.
    stream: Weak<CudaStream>,
    pub(super) target: Target,
    /// The kernels that have been loaded, indexed by `Entry::index`.
    functions: Vec<OnceLock<Function>>,
    /// Held while a kernel is being loaded.
    loading: Mutex<()>,
}

impl Card {
    /// Returns the card of `device`, and makes it on first use.
    pub(super) fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        static CARDS: RwLock<Vec<Arc<Card>>> = RwLock::new(Vec::new());
        let find = |cards: &[Arc<Self>]| cards.iter().find(|card| card.id == device.id()).cloned();
        if let Some(card) = find(&CARDS.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(card);
        }
        let mut cards = CARDS.write().unwrap_or_else(PoisonError::into_inner);
        cards.retain(|card| card.stream.strong_count() > 0);
        if let Some(card) = find(&cards) {
            return Ok(card);
        }
        let card = Arc::new(Self::new(device)?);
        cards.push(card.clone());
        Ok(card)
    }

    fn new(device: &CudaDevice) -> Result<Self> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as SHARED_BYTES,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS,
        };
        let stream = device.cuda_stream();
        let context = stream.context();
        let (major, minor) = context.compute_capability().w()?;
        let target = Target {
            back_end: BackEnd::Cuda { capability: (10 * major + minor) as u32 },
            multiprocessors: context.attribute(MULTIPROCESSORS).w()? as usize,
            shared_bytes: context.attribute(SHARED_BYTES).w()? as usize,
        };
        let functions = (0..ptx::KERNELS).map(|_| OnceLock::new()).collect();
        let stream = Arc::downgrade(&stream);
        Ok(Self { id: device.id(), stream, target, functions, loading: Mutex::new(()) })
    }

    /// Returns the launch's kernel, which the driver compiles on first use. `device` must be the
    /// device of this card.
    pub(super) fn function(&self, device: &CudaDevice, launch: &Launch) -> Result<CUfunction> {
        let kernel = launch.kernel;
        let name = kernel.name;
        let loaded = &self.functions[kernel.index];
        if let Some(function) = loaded.get() {
            return Ok(function.0);
        }
        let failed = |cause: &dyn std::fmt::Display| {
            Error::Msg(format!("{}: CUDA cannot load the kernel {name}: {cause}", kernel.module))
        };
        let text = ptx::text(kernel, launch.build).ok_or_else(|| failed(&"it was not built"))?;
        // The address of the PTX keeps two copies of this crate in one program from giving their
        // modules the same name.
        let module = format!("candle_decode_{name}_{:p}", text.as_ptr());
        // Without the lock, two threads could each load the module, and candle would drop the first
        // thread's copy.
        let _loading = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        let function = device.get_or_load_custom_func(name, &module, text);
        let function = function.map_err(|error| failed(&error))?;
        if kernel.shared_bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let opted_in = function.set_attribute(limit, kernel.shared_bytes as i32);
            opted_in.map_err(|error| failed(&error))?;
        }
        Ok(loaded.get_or_init(|| Function(function.cu_function())).0)
    }
}
