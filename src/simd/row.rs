//! Bounds-checked vector access to a row, and the loops that walk one.
//!
//! Rows hold raw pointers in place of slices because an operator's input may be its output, and a
//! new output is uninitialised. Neither may stand behind a Rust reference.

use std::marker::PhantomData;

use super::{Float, Format, Simd};

/// Up to one vector's worth of a row's elements. Only the loops below make one, so `start + count`
/// cannot overflow.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: usize,
    count: usize,
}

impl Span {
    #[inline(always)]
    pub(crate) fn start(self) -> usize {
        self.start
    }
}

/// Elements to read.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a, T> {
    first: *const T,
    len: usize,
    stride: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: a `Row` only reads, and `from_raw` rules out a write that races with a read.
unsafe impl<T: Sync> Sync for Row<'_, T> {}

impl<'a, T: Float> Row<'a, T> {
    /// # Safety
    /// For `'a`, `first + i * stride` is initialised and readable for every `i < len`. Any write to
    /// it comes from the only thread that uses this row, and not through a reference.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(first: *const T, len: usize, stride: usize) -> Self {
        Self { first, len, stride, memory: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn new(values: &'a [T]) -> Self {
        // SAFETY: the borrow keeps the elements alive and unwritten.
        unsafe { Self::from_raw(values.as_ptr(), values.len(), 1) }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The same row with its stride as a constant 1, from which the optimiser makes a fast path.
    #[inline(always)]
    pub(crate) fn dense(self) -> Option<Self> {
        (self.stride == 1).then_some(Self { stride: 1, ..self })
    }

    /// Elements `start..start + len`. Rows cut to one length also share one bounds check in a loop.
    #[inline(always)]
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { first: self.first.wrapping_add(start * self.stride), len, ..self }
    }

    /// A dense row of bf16 as whole pairs, for [`Simd::unpack_bf16`]. Element-wise work on pairs
    /// needs no shuffle across lanes.
    #[inline(always)]
    pub(crate) fn bf16_pairs(self) -> Option<Row<'a, f32>> {
        let pairs =
            Row { first: self.first.cast(), len: self.len / 2, stride: 1, memory: PhantomData };
        (matches!(T::FORMAT, Format::BF16) && self.stride == 1).then_some(pairs)
    }

    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> f32 {
        assert!(index < self.len);
        // SAFETY: `index < len`.
        unsafe { self.first.add(index * self.stride).read_unaligned() }.widen()
    }

    /// Lanes past the end of the span are `fill`.
    #[inline(always)]
    pub(crate) fn load_or<S: Simd>(self, simd: S, span: Span, fill: T) -> S::Vector {
        assert!(span.start + span.count <= self.len);
        let from = self.first.wrapping_add(span.start * self.stride);
        // SAFETY: the span lies in the row, and each branch reads at most `span.count` elements.
        unsafe {
            if self.stride != 1 {
                simd.load_strided(from, self.stride, span.count, fill)
            } else if span.count >= S::LANES {
                simd.load(from)
            } else {
                simd.load_first(from, span.count, fill)
            }
        }
    }

    /// Lanes past the end of the span are zero.
    #[inline(always)]
    pub(crate) fn load<S: Simd>(self, simd: S, span: Span) -> S::Vector {
        self.load_or(simd, span, T::ZERO)
    }
}

/// Elements to write. It stays on the thread that made it.
#[derive(Clone, Copy)]
pub(crate) struct RowMut<'a, T> {
    first: *mut T,
    len: usize,
    stride: usize,
    memory: PhantomData<&'a mut [T]>,
}

impl<'a, T: Float> RowMut<'a, T> {
    /// # Safety
    /// For `'a`, `first + i * stride` is writable for every `i < len`, no other thread touches it,
    /// and no reference covers it.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(first: *mut T, len: usize, stride: usize) -> Self {
        Self { first, len, stride, memory: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn new(values: &'a mut [T]) -> Self {
        // SAFETY: the exclusive borrow hands the elements over for `'a`.
        unsafe { Self::from_raw(values.as_mut_ptr(), values.len(), 1) }
    }

    /// See [`Row::dense`].
    #[inline(always)]
    pub(crate) fn dense(self) -> Option<Self> {
        (self.stride == 1).then_some(Self { stride: 1, ..self })
    }

    /// See [`Row::part`].
    #[inline(always)]
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { first: self.first.wrapping_add(start * self.stride), len, ..self }
    }

    /// See [`Row::bf16_pairs`].
    #[inline(always)]
    pub(crate) fn bf16_pairs(self) -> Option<RowMut<'a, f32>> {
        let pairs =
            RowMut { first: self.first.cast(), len: self.len / 2, stride: 1, memory: PhantomData };
        (matches!(T::FORMAT, Format::BF16) && self.stride == 1).then_some(pairs)
    }

    /// How many elements come before the first cache line that starts in the row.
    #[inline(always)]
    pub(crate) fn before_cache_line(self) -> usize {
        (self.first.addr().wrapping_neg() % 64 / size_of::<T>()).min(self.len)
    }

    #[inline(always)]
    pub(crate) fn store<S: Simd>(self, simd: S, span: Span, value: S::Vector) {
        assert!(span.start + span.count <= self.len);
        let to = self.first.wrapping_add(span.start * self.stride);
        // SAFETY: the span lies in the row, and each branch writes at most `span.count` elements.
        unsafe {
            if self.stride != 1 {
                simd.store_strided(to, self.stride, span.count, value)
            } else if span.count >= S::LANES {
                simd.store(to, value)
            } else {
                simd.store_first(to, span.count, value)
            }
        }
    }

    /// Overwrites the start of this row with `from`.
    #[inline(always)]
    pub(crate) fn convert_from<S: Simd, F: Float>(self, simd: S, from: Row<'_, F>) {
        let to = self.part(0, from.len);
        for_each_span::<S>(
            from.len,
            #[inline(always)]
            |span| to.store(simd, span, from.load(simd, span)),
        );
    }

    #[inline(always)]
    pub(crate) fn fill_zero(self) {
        for i in 0..self.len {
            // SAFETY: `i < len`.
            unsafe { self.first.add(i * self.stride).write_unaligned(T::ZERO) };
        }
    }
}

/// Visits `0..len` in order, a vector at a time.
#[inline(always)]
pub(crate) fn for_each_span<S: Simd>(len: usize, mut visit: impl FnMut(Span)) {
    fold_spans::<S, ()>(
        len,
        (),
        #[inline(always)]
        |(), span| visit(span),
        |(), ()| (),
    );
}

/// Folds over `0..len` in order, into four accumulators that hide the latency of `step`.
/// How they are combined depends on `len` and the instruction set alone.
#[inline(always)]
pub(crate) fn fold_spans<S: Simd, A: Copy>(
    len: usize,
    identity: A,
    mut step: impl FnMut(A, Span) -> A,
    merge: impl Fn(A, A) -> A,
) -> A {
    let count = S::LANES;
    let [mut a, mut b, mut c, mut d] = [identity; 4];
    let mut start = 0;
    // No row is this long. Knowing so, the optimiser drops the bounds checks inside the loops.
    assert!(len <= isize::MAX as usize);
    while start + 4 * count <= len {
        a = step(a, Span { start, count });
        b = step(b, Span { start: start + count, count });
        c = step(c, Span { start: start + 2 * count, count });
        d = step(d, Span { start: start + 3 * count, count });
        start += 4 * count;
    }
    while start + count <= len {
        a = step(a, Span { start, count });
        start += count;
    }
    if start < len {
        b = step(b, Span { start, count: len % count });
    }
    merge(merge(a, b), merge(c, d))
}
