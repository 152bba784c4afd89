//! Copies runs into a cache on the CPU, with one task for each run and head.
//!
//! A task makes a single copy if its tokens are adjacent in both views, and otherwise one copy for
//! each token. Equal dtypes are copied as bytes, and different ones are converted through f32.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::Result;

use crate::backend::cpu::{Input, Output, copy_elements, parallel_for, with_float, with_stored};
use crate::layout::{Heads, Place};
use crate::simd::dispatch::{InstructionSet, Kernel};
use crate::simd::e4m3::E4m3;
use crate::simd::row::{Row, RowMut};
use crate::simd::{Float, Format, Simd};

/// Copies run `n` of `new` to the slots of `cache` that start at `places[n]`.
///
/// # Safety
/// The runs do not overlap each other in the cache, and the new rows do not overlap the cache.
pub(super) unsafe fn run(
    cache: &Output<'_>,
    new: &Input<'_>,
    places: &[Place],
    scale: f32,
) -> Result<()> {
    let (to, from) = (Heads::new(cache.layout()), Heads::new(new.layout()));
    let [runs, heads, tokens, head_dim] = from.dims;
    assert!(runs == places.len() && heads == to.dims[1] && head_dim == to.dims[3]);
    assert!(places.iter().all(|&place| to.holds(place, tokens)));

    let job = Job { cache, new, to, from, places };
    let tasks = runs * heads;
    let size = cache.dtype().size_in_bytes();
    let work = tasks * tokens * head_dim * size;
    if cache.dtype() == new.dtype() {
        parallel_for(tasks, work, |tasks| job.copy(tasks, size));
        return Ok(());
    }
    let set = InstructionSet::active();
    with_float!(new.dtype(), F => with_stored!(cache.dtype(), T => {
        parallel_for(tasks, work, |tasks| set.run(Convert::<F, T> { job: &job, tasks, scale, types: PhantomData }));
        Ok(())
    }))
}

/// What all tasks of one call have in common. `to` is the layout of `cache`, and `from` that of
/// `new`.
struct Job<'a> {
    cache: &'a Output<'a>,
    new: &'a Input<'a>,
    to: Heads,
    from: Heads,
    places: &'a [Place],
}

impl Job<'_> {
    /// Calls `visit(from, to, len)` with the offsets and length of each stretch of evenly spaced
    /// elements that `tasks` copy. Tasks are numbered as `[run, head]`.
    ///
    /// The visitors' unsafe code relies on three facts:
    /// - Every stretch lies inside both views, by the assertions in `run`.
    /// - No two tasks write the same element, because the caller of `run` keeps the runs from
    ///   overlapping, and the cache repeats no element.
    /// - No task reads what a task writes, because that caller also keeps the new rows apart from
    ///   the cache.
    #[inline(always)]
    fn for_each_stretch(&self, tasks: Range<usize>, mut visit: impl FnMut(usize, usize, usize)) {
        let [_, heads, tokens, head_dim] = self.from.dims;
        let has_adjacent_tokens = |view: &Heads| view.strides[2] == head_dim * view.strides[3];
        let (stretches, len) =
            match has_adjacent_tokens(&self.from) && has_adjacent_tokens(&self.to) {
                true => (1, tokens * head_dim),
                false => (tokens, head_dim),
            };
        let (mut run, mut head) = (tasks.start / heads, tasks.start % heads);
        for _ in tasks {
            let from = self.from.offset(Place { page: run, slot: 0 }, head);
            let to = self.to.offset(self.places[run], head);
            for token in 0..stretches {
                visit(from + token * self.from.strides[2], to + token * self.to.strides[2], len);
            }
            head += 1;
            if head == heads {
                (run, head) = (run + 1, 0);
            }
        }
    }

    /// Copies the bytes of `tasks`, for a cache and new rows of one dtype of `size` bytes.
    fn copy(&self, tasks: Range<usize>, size: usize) {
        let strides = (self.from.strides[3], self.to.strides[3]);
        // SAFETY: a stretch lies inside both views, and nothing else touches its destination (see
        // `for_each_stretch`). Both storages hold elements of `size` bytes.
        self.for_each_stretch(tasks, |from, to, len| unsafe {
            let (from, to) = (self.new.base().add(from * size), self.cache.base().add(to * size));
            copy_elements(from, to, strides, len, size);
        });
    }
}

/// The kernel for `tasks` when the dtypes differ: the new rows hold `F`, and the cache holds `T`.
struct Convert<'a, F, T> {
    job: &'a Job<'a>,
    tasks: Range<usize>,
    scale: f32,
    types: PhantomData<(F, T)>,
}

/// Prepares `x` for being rounded and stored in a cache of `T`. For FP8 it is divided by the scale.
/// For f16 it is clamped, so that finite values stay finite.
#[inline(always)]
fn for_cache<S: Simd, T: Float>(simd: S, x: S::Vector, scale: f32) -> S::Vector {
    match T::FORMAT {
        Format::F32 | Format::BF16 => x,
        Format::E4m3 => simd.mul(simd.div(x, simd.splat(scale)), simd.splat(1.0 / E4m3::UNIT)),
        Format::F16 => {
            // In a lane that holds an infinity, the bound becomes that infinity, so the clamp
            // leaves it alone.
            let if_highest = simd.mask_or_zero(simd.cmp_eq(x, simd.splat(f32::INFINITY)), x);
            let if_lowest = simd.mask_or_zero(simd.cmp_eq(x, simd.splat(f32::NEG_INFINITY)), x);
            let highest = simd.max(simd.splat(half::f16::MAX.to_f32_const()), if_highest);
            let lowest = simd.min(simd.splat(half::f16::MIN.to_f32_const()), if_lowest);
            simd.min(highest, simd.max(lowest, x))
        }
    }
}

#[inline(always)]
fn write_row<S: Simd, F: Float, T: Float>(
    simd: S,
    to: RowMut<'_, T>,
    from: Row<'_, F>,
    scale: f32,
) {
    to.map_from(
        simd,
        from,
        #[inline(always)]
        |x| for_cache::<S, T>(simd, x, scale),
    );
}

impl<F: Float, T: Float> Kernel for Convert<'_, F, T> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        let job = self.job;
        let (new, cache) = (job.new.base().cast::<F>(), job.cache.base().cast::<T>());
        simd.vectorize(
            #[inline(always)]
            || {
                job.for_each_stretch(
                    self.tasks,
                    #[inline(always)]
                    |from, to, len| {
                        // SAFETY: a stretch lies inside both views, and nothing else touches its
                        // destination (see `for_each_stretch`). `run` took `F` and `T` from the
                        // views' dtypes.
                        let (from, to) = unsafe {
                            (
                                Row::from_raw(new.add(from), len, job.from.strides[3]),
                                RowMut::from_raw(cache.add(to), len, job.to.strides[3]),
                            )
                        };
                        // The first arm is compiled for rows that are known to be contiguous.
                        match (from.dense(), to.dense()) {
                            (Some(from), Some(to)) => write_row(simd, to, from, self.scale),
                            _ => write_row(simd, to, from, self.scale),
                        }
                    },
                )
            },
        );
    }
}
