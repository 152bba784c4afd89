//! Working memory that a thread keeps from call to call.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use candle_core::{Error, Result};

/// A larger buffer is freed after its call, which did enough work to hide that.
const MOST_KEPT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

thread_local! {
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Floats that start on a cache line, and hold whatever their last user left.
pub(crate) struct Scratch {
    lines: Vec<CacheLine>,
    len: usize,
}

impl Scratch {
    pub(crate) fn new(operator: &str, len: usize) -> Result<Self> {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let (mut lines, needed) = (spare.ok().flatten().unwrap_or_default(), len.div_ceil(16));
        if lines.len() < needed {
            lines.clear();
            lines.try_reserve_exact(needed).map_err(|_| {
                Error::Msg(format!("{operator}: cannot allocate {len} floats of working memory"))
            })?;
            lines.resize(needed, CacheLine([0.0; 16]));
        }
        Ok(Self { lines, len })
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
        if size_of_val(&self.lines[..]) <= MOST_KEPT_BYTES {
            // This fails only while the thread ends.
            _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.lines)));
        }
    }
}
