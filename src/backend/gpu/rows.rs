//! How the rows of inputs and an output are dealt to warps and blocks.

use candle_core::{Layout, Result};

use super::interface::{MAX_AXES, MAX_THREADS, RowStrides, RowsGeometry, WARP};
use crate::layout::Rows;

/// Few enough for a lone row to keep many loads in flight, and half of what a thread can hold.
const ELEMENTS_PER_THREAD: usize = 16;
const SHORT_ROWS_PER_BLOCK: usize = 4;

/// A leading dimension, or several that are evenly spaced in every tensor.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// Of each tensor.
    strides: [usize; 3],
}

/// Calls `launch` with a geometry and its blocks and threads, until every row is covered.
///
/// That is once, unless more than [`MAX_AXES`] leading dimensions are unevenly spaced. Each call then
/// covers whole matrices. The layouts have one shape, and an operator with one input gives it twice.
pub(crate) fn for_each_geometry(
    layouts @ [_, x, _]: [&Layout; 3],
    mut launch: impl FnMut(RowsGeometry, (usize, usize)) -> Result<()>,
) -> Result<()> {
    let mut axes: Vec<Axis> = Vec::new();
    for at in (0..x.dims().len() - 1).rev().filter(|&at| x.dims()[at] > 1) {
        let axis = Axis { size: x.dims()[at], strides: layouts.map(|layout| layout.stride()[at]) };
        match axes.last_mut() {
            Some(inner) if axis.strides == inner.strides.map(|stride| inner.size * stride) => {
                inner.size *= axis.size;
            }
            _ => axes.push(axis),
        }
    }
    let inner = &axes[..axes.len().min(MAX_AXES)];
    let column = |field: &dyn Fn(&Axis) -> usize| {
        std::array::from_fn(|i| inner.get(i).map_or(1, field) as u64)
    };
    let count: usize = inner.iter().map(|axis| axis.size).product();
    let rows @ [_, x, _] = layouts.map(Rows::new);

    // The team fixes the order of a row's sums, so it may depend on nothing but the length.
    let team = x.len.div_ceil(ELEMENTS_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
    let grid = match team {
        WARP => (count.div_ceil(SHORT_ROWS_PER_BLOCK), SHORT_ROWS_PER_BLOCK * WARP),
        _ => (count, team),
    };
    (0..x.count).step_by(count).try_for_each(|first_row| {
        let [out, x, other] = std::array::from_fn(|tensor| RowStrides {
            start: rows[tensor].offset(first_row) as u64,
            element: rows[tensor].stride as u64,
            axes: column(&|axis| axis.strides[tensor]),
        });
        let [count, len, team_size] = [count, rows[0].len, team].map(|size| size as u64);
        let axis_sizes = column(&|axis| axis.size);
        let geometry = RowsGeometry { count, len, team_size, axis_sizes, out, x, other };
        launch(geometry, grid)
    })
}
