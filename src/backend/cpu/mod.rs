//! The CPU back end: operands in host memory, threads, and the loop over rows.

mod copy;
mod memory;
mod scratch;

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use candle_core::utils::barrier_pool;
use candle_core::{DType, Error, Result};

pub(crate) use copy::{copy_elements, swap_elements};
pub(crate) use memory::{Input, InputRows, Output, zeroed};
pub(crate) use scratch::Scratch;

use crate::layout::Rows;
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::row::{Row, RowMut};
use crate::simd::{Float, Simd};

/// A call that does less work stays on the calling thread: it ends before another could help.
/// Work is counted in bytes that a copy would move in the same time.
const THREADED_WORK: usize = 96 << 10;

/// Calls `task` on disjoint ranges that cover `0..items`, on candle's threads if `work` is large.
///
/// `task` must not call back into candle: its pool deadlocks when nested, and a panic poisons it.
pub(crate) fn split(items: usize, work: usize, task: impl Fn(Range<usize>) + Sync) {
    if items < 2 || work < THREADED_WORK {
        return task(0..items);
    }
    let pool = barrier_pool();
    let threads = pool.n_workers() + 1;
    if work / threads >= 16 * THREADED_WORK {
        // Long enough for a late or slow thread to matter more than which cache holds the data.
        return pool.execute_chunked(items, task);
    }
    let shares = threads.min(items).min(2 * work / THREADED_WORK);
    pool.execute(|thread| {
        // The calling thread has the highest number, and should always take part.
        let share = threads - 1 - thread;
        if share < shares {
            task(share * items / shares..(share + 1) * items / shares);
        }
    });
}

/// How many threads [`share_out`] uses for this much work.
pub(crate) fn threads_for(work: usize) -> usize {
    if work < THREADED_WORK { 1 } else { barrier_pool().n_workers() + 1 }
}

/// Calls `task` on each item, on whichever thread is free first, which suits items of unequal cost.
///
/// `task` is bound as that of [`split`] is. If it fails, other items may be left undone.
pub(crate) fn share_out<I: ExactSizeIterator + Send>(
    mut items: I,
    work: usize,
    task: impl Fn(I::Item) -> Result<()> + Sync,
) -> Result<()> {
    if items.len() < 2 || threads_for(work) == 1 {
        return items.try_for_each(task);
    }
    let (items, failure) = (Mutex::new(items), OnceLock::new());
    barrier_pool().execute(|_| {
        if let Err(error) = std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(&task) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Evaluates `$body` with `$name` as the element type of a float dtype.
macro_rules! with_float {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            candle_core::DType::F32 => {
                type $name = f32;
                $body
            }
            candle_core::DType::F16 => {
                type $name = half::f16;
                $body
            }
            candle_core::DType::BF16 => {
                type $name = half::bf16;
                $body
            }
            other => Err($crate::backend::cpu::unexpected_dtype(other)),
        }
    };
}
pub(crate) use with_float;

/// Operators check dtypes first, so only a storage that contradicts its tensor gets here.
#[cold]
pub(crate) fn unexpected_dtype(dtype: DType) -> Error {
    Error::Msg(format!("candle-decode: a storage holds {dtype:?}, expected its tensor's dtype"))
}

/// Turns one row of an input into one row of an output, which may be the same memory.
pub(crate) trait RowKernel<T>: Sync {
    /// Stack space that a thread keeps from row to row.
    type Scratch;
    /// See [`THREADED_WORK`].
    const WORK_PER_ELEMENT: usize;

    fn scratch() -> Self::Scratch;

    /// Must be `#[inline(always)]`.
    fn row<S: Simd>(
        &self,
        simd: S,
        scratch: &mut Self::Scratch,
        index: usize,
        x: Row<'_, T>,
        out: RowMut<'_, T>,
    );
}

/// Runs `kernel` on every row of `x`, and the row of `out` with the same index and length.
pub(crate) fn map_rows<T: Float + candle_core::WithDType, K: RowKernel<T>>(
    kernel: &K,
    out: &Output<'_>,
    x: &Input<'_>,
) -> Result<()> {
    x.expect::<T>()?;
    out.expect::<T>()?;
    let (rows, out_rows) = (Rows::new(x.layout()), Rows::new(out.layout()));
    assert!(rows.len == out_rows.len && rows.count <= out_rows.count);
    let work = (rows.count * rows.len).saturating_mul(K::WORK_PER_ELEMENT);
    let set = InstructionSet::active();
    split(rows.count, work, |range| {
        set.run(MapRows {
            kernel,
            out,
            x,
            x_rows: &rows,
            out_rows: &out_rows,
            range,
            element: std::marker::PhantomData,
        });
    });
    Ok(())
}

struct MapRows<'a, T, K> {
    kernel: &'a K,
    out: &'a Output<'a>,
    x: &'a Input<'a>,
    x_rows: &'a Rows<'a>,
    out_rows: &'a Rows<'a>,
    range: Range<usize>,
    element: std::marker::PhantomData<T>,
}

impl<T: Float, K: RowKernel<T>> MapRows<'_, T, K> {
    /// `DENSE` makes both strides the constant 1.
    #[inline(always)]
    fn rows<S: Simd, const DENSE: bool>(self, simd: S) {
        let (x_rows, out_rows) = (*self.x_rows, *self.out_rows);
        let (x_stride, out_stride) = if DENSE { (1, 1) } else { (x_rows.stride, out_rows.stride) };
        let (x, out) = (self.x.base().cast::<T>(), self.out.base().cast::<T>());
        let mut scratch = K::scratch();
        for index in self.range {
            // SAFETY: both storages hold `T`, and both layouts lie inside them. `map_rows` checked that
            // the rows have one length, and `offset` checks the index. This thread alone has row
            // `index`, and an output's row shares memory only with that row of `x`.
            let (x, out) = unsafe {
                (
                    Row::from_raw(x.add(x_rows.offset(index)), x_rows.len, x_stride),
                    RowMut::from_raw(out.add(out_rows.offset(index)), x_rows.len, out_stride),
                )
            };
            self.kernel.row(simd, &mut scratch, index, x, out);
        }
    }
}

impl<T: Float, K: RowKernel<T>> Kernel for MapRows<'_, T, K> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        if self.x_rows.stride == 1 && self.out_rows.stride == 1 {
            simd.vectorize(
                #[inline(always)]
                || self.rows::<S, true>(simd),
            );
        } else {
            simd.vectorize(
                #[inline(always)]
                || self.rows::<S, false>(simd),
            );
        }
    }
}
