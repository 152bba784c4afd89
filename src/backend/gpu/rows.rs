//! Assigns the rows of an output and its inputs to warps and blocks.
//!
//! Each row belongs to a *team* of threads. A short row's team is one warp, and a block then holds
//! several teams. A longer row's team is a whole block. `kernels/rows.h` is the kernels' side of
//! this.

use candle_core::{DType, Layout};

use super::Grid;
use super::interface::{
    DenseGeometry, DenseStrides, MAX_AXES, MAX_THREADS, RowStrides, RowsGeometry, WARP,
};
use crate::layout::Rows;

/// The number of rows in a block when each row's team is one warp.
const SHORT_ROWS_PER_BLOCK: usize = 4;

/// A leading dimension, or several merged into one because their rows are evenly spaced in every
/// tensor.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// The stride along this axis in the output and in each of the two inputs.
    strides: [usize; 3],
}

/// The rows of an output and two inputs of one shape. An operator with one input gives it twice.
pub(crate) struct RowSets<'a> {
    rows: [Rows<'a>; 3],
    /// The leading axes, innermost first. Dimensions of size 1 are left out.
    axes: Vec<Axis>,
    /// The number of threads that work on one row. It is a whole number of warps.
    team_size: usize,
}

/// Whether the first row has a stride of 1, and starts at a multiple of 16 bytes.
pub(crate) fn is_dense_row(rows: &Rows<'_>, dtype: DType) -> bool {
    rows.stride == 1 && is_aligned(rows.offset(0), dtype)
}

fn is_aligned(elements: usize, dtype: DType) -> bool {
    elements.is_multiple_of(16 / dtype.size_in_bytes())
}

impl<'a> RowSets<'a> {
    /// `layouts` are those of the output and the two inputs. A team gets a thread for every
    /// `elements_per_thread` elements of its row, rounded up to whole warps and limited to one
    /// block.
    pub(crate) fn new(layouts: [&'a Layout; 3], elements_per_thread: usize) -> Self {
        let dims = layouts[0].dims();
        let mut axes: Vec<Axis> = Vec::new();
        for at in (0..dims.len() - 1).rev().filter(|&at| dims[at] > 1) {
            let axis = Axis { size: dims[at], strides: layouts.map(|layout| layout.stride()[at]) };
            match axes.last_mut() {
                Some(inner) if axis.strides == inner.strides.map(|stride| inner.size * stride) => {
                    inner.size *= axis.size;
                }
                _ => axes.push(axis),
            }
        }
        // The team's size fixes the order of a row's sums. It depends only on the row's length, so
        // that a row's bits do not depend on the batch.
        let threads = dims[dims.len() - 1].div_ceil(elements_per_thread);
        let team_size = threads.next_multiple_of(WARP).min(MAX_THREADS);
        Self { rows: layouts.map(Rows::new), axes, team_size }
    }

    /// The row's length divided by the team's size, rounded up.
    pub(crate) fn elements_per_thread(&self) -> usize {
        self.rows[0].len.div_ceil(self.team_size)
    }

    /// The grid that gives each of `count` rows a team.
    pub(crate) fn teams(&self, count: usize) -> Grid {
        match self.team_size {
            WARP => Grid {
                blocks: count.div_ceil(SHORT_ROWS_PER_BLOCK),
                threads: SHORT_ROWS_PER_BLOCK * WARP,
            },
            threads => Grid { blocks: count, threads },
        }
    }

    /// The geometry for a dense kernel. It is `None` unless all rows are evenly spaced and consist
    /// of whole, aligned packs of 16 bytes.
    pub(crate) fn dense(&self, dtype: DType) -> Option<DenseGeometry> {
        let row_strides = match self.axes[..] {
            [] => [0; 3],
            [only] => only.strides,
            _ => return None,
        };
        let Rows { count, len, .. } = self.rows[0];
        let aligned = self.rows.iter().all(|rows| is_dense_row(rows, dtype))
            && row_strides.into_iter().chain([len]).all(|elements| is_aligned(elements, dtype));
        // The kernels count rows, and the packs of all rows, in 32 bits.
        let packs = count * (len / (16 / dtype.size_in_bytes()));
        if !aligned || packs.max(len) > Grid::MAX_BLOCKS {
            return None;
        }
        let [out, x, other] = std::array::from_fn(|tensor| DenseStrides {
            start: self.rows[tensor].offset(0) as u64,
            row: row_strides[tensor] as u64,
        });
        let [count, len, team_size] = [count, len, self.team_size].map(|size| size as u32);
        Some(DenseGeometry { out, x, other, count, len, team_size, unused: 0 })
    }

    /// Geometries for a strided kernel, which between them cover every row.
    ///
    /// There is one geometry, unless more than [`MAX_AXES`] axes remain after merging. Each
    /// geometry then covers the innermost `MAX_AXES` axes, and so whole matrices.
    pub(crate) fn strided(&self) -> impl Iterator<Item = RowsGeometry> {
        let inner = &self.axes[..self.axes.len().min(MAX_AXES)];
        // This lists one field of each axis, padded with ones to `MAX_AXES` entries.
        let per_axis = move |field: &dyn Fn(&Axis) -> usize| {
            std::array::from_fn(|i| inner.get(i).map_or(1, field) as u64)
        };
        let count: usize = inner.iter().map(|axis| axis.size).product();
        (0..self.rows[0].count).step_by(count).map(move |first_row| {
            let [out, x, other] = std::array::from_fn(|tensor| RowStrides {
                start: self.rows[tensor].offset(first_row) as u64,
                element: self.rows[tensor].stride as u64,
                axes: per_axis(&|axis| axis.strides[tensor]),
            });
            let sizes = [count, self.rows[0].len, self.team_size];
            let [count, len, team_size] = sizes.map(|size| size as u64);
            let axis_sizes = per_axis(&|axis| axis.size);
            RowsGeometry { count, len, team_size, axis_sizes, out, x, other }
        })
    }
}
