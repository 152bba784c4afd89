//! Working memory that a thread keeps from call to call, so that a warm call allocates only its result.

use std::any::Any;
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use candle_core::{Error, Result};

/// A [`Scratch`] above this size is freed after its call. Such a call does enough work to hide the
/// cost of allocating it again.
const MAX_KEPT_BYTES: usize = 1 << 20;

thread_local! {
    /// The buffers that this thread is not using, with the most recently returned one last.
    static STORE: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// A value on loan from the thread's store, to which it returns when dropped.
///
/// The value is as its last user left it, or the default if the store has none of its type.
pub(crate) struct Kept<T: Any>(Option<Box<T>>);

impl<T: Any + Default> Kept<T> {
    pub(crate) fn take() -> Self {
        let stored = STORE.try_with(|store| {
            let mut store = store.borrow_mut();
            let index = store.iter().rposition(|value| value.is::<T>())?;
            store.remove(index).downcast().ok()
        });
        // A thread that is shutting down has no store left, and makes do with a new value.
        Self(Some(stored.ok().flatten().unwrap_or_default()))
    }
}

impl<T: Any> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Any> DerefMut for Kept<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Any> Drop for Kept<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            // The store is gone only while the thread ends, and the value is then freed.
            _ = STORE.try_with(|store| store.borrow_mut().push(value));
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// A buffer of floats that starts on a cache line. It is not cleared, so it holds whatever its last
/// user left.
pub(crate) struct Scratch {
    /// The memory. It is moved out of `home` while it is in use, which spares kernels an
    /// indirection.
    lines: Vec<CacheLine>,
    /// The entry of the thread's store to which `lines` returns on drop.
    home: Kept<Vec<CacheLine>>,
    /// The number of floats that were asked for. `lines` may hold more.
    len: usize,
}

impl Scratch {
    /// Takes a buffer of `len` floats. If memory is short, the error names `operator`.
    pub(crate) fn new(operator: &str, len: usize) -> Result<Self> {
        let mut home = Kept::<Vec<CacheLine>>::take();
        let mut lines = std::mem::take(&mut *home);
        let needed = len.div_ceil(16);
        if lines.len() < needed {
            lines.clear();
            lines.try_reserve_exact(needed).map_err(|_| {
                Error::Msg(format!("{operator}: cannot allocate {len} floats of working memory"))
            })?;
            lines.resize(needed, CacheLine([0.0; 16]));
        }
        Ok(Self { lines, home, len })
    }
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if size_of_val(&self.lines[..]) <= MAX_KEPT_BYTES {
            *self.home = std::mem::take(&mut self.lines);
        }
    }
}
