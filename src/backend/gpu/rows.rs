//! How the rows of inputs and an output are dealt to warps and blocks.

use candle_core::{DType, Layout};

use super::Grid;
use super::interface::{
    DenseGeometry, DenseStrides, MAX_AXES, MAX_THREADS, RowStrides, RowsGeometry, WARP,
};
use crate::layout::Rows;

const SHORT_ROWS_PER_BLOCK: usize = 4;

/// A leading dimension, or several that are evenly spaced in every tensor.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// The stride of each tensor.
    strides: [usize; 3],
}

/// The rows of an output and two inputs of one shape. An operator with one input gives it twice.
pub(crate) struct RowSets<'a> {
    rows: [Rows<'a>; 3],
    /// The innermost comes first.
    axes: Vec<Axis>,
    /// The threads that share a row.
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
    /// A team has a thread for every `elements_per_thread` of its row, up to a whole block.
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
        // The team fixes the order of a row's sums, so it may depend on nothing but the length.
        let threads = dims[dims.len() - 1].div_ceil(elements_per_thread);
        let team_size = threads.next_multiple_of(WARP).min(MAX_THREADS);
        Self { rows: layouts.map(Rows::new), axes, team_size }
    }

    /// The most elements that a thread of a team has to take.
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

    /// The geometry for a dense kernel, if all rows are evenly spaced and made of aligned packs.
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
    /// There is one, unless more than [`MAX_AXES`] leading dimensions are unevenly spaced. Each then
    /// covers whole matrices.
    pub(crate) fn strided(&self) -> impl Iterator<Item = RowsGeometry> {
        let inner = &self.axes[..self.axes.len().min(MAX_AXES)];
        let column = move |field: &dyn Fn(&Axis) -> usize| {
            std::array::from_fn(|i| inner.get(i).map_or(1, field) as u64)
        };
        let count: usize = inner.iter().map(|axis| axis.size).product();
        (0..self.rows[0].count).step_by(count).map(move |first_row| {
            let [out, x, other] = std::array::from_fn(|tensor| RowStrides {
                start: self.rows[tensor].offset(first_row) as u64,
                element: self.rows[tensor].stride as u64,
                axes: column(&|axis| axis.strides[tensor]),
            });
            let sizes = [count, self.rows[0].len, self.team_size];
            let [count, len, team_size] = sizes.map(|size| size as u64);
            let axis_sizes = column(&|axis| axis.size);
            RowsGeometry { count, len, team_size, axis_sizes, out, x, other }
        })
    }
}
