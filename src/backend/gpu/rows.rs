//! How the rows of an input and an output are dealt to warps and blocks.

use candle_core::{Layout, Result};

use super::interface::{MAX_AXES, MAX_THREADS, RowsGeometry, WARP};
use crate::layout::Rows;

/// Few enough for a lone row to keep many loads in flight, and half of what a thread can hold.
const ELEMENTS_PER_THREAD: usize = 16;
const SHORT_ROWS_PER_BLOCK: usize = 4;

/// A leading dimension, or several that are evenly spaced in both tensors.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    x_stride: usize,
    out_stride: usize,
}

/// Calls `launch` with a geometry and its blocks and threads, until every row is covered.
///
/// That is once, unless more than [`MAX_AXES`] leading dimensions are unevenly spaced. Each call then
/// covers whole matrices.
pub(crate) fn for_each_geometry(
    out: &Layout,
    x: &Layout,
    mut launch: impl FnMut(RowsGeometry, (usize, usize)) -> Result<()>,
) -> Result<()> {
    let mut axes: Vec<Axis> = Vec::new();
    for at in (0..x.dims().len() - 1).rev().filter(|&at| x.dims()[at] > 1) {
        let axis =
            Axis { size: x.dims()[at], x_stride: x.stride()[at], out_stride: out.stride()[at] };
        match axes.last_mut() {
            Some(inner)
                if axis.x_stride == inner.size * inner.x_stride
                    && axis.out_stride == inner.size * inner.out_stride =>
            {
                inner.size *= axis.size;
            }
            _ => axes.push(axis),
        }
    }
    let inner = &axes[..axes.len().min(MAX_AXES)];
    let column =
        |field: fn(&Axis) -> usize| std::array::from_fn(|i| inner.get(i).map_or(1, field) as u64);
    let count: usize = inner.iter().map(|axis| axis.size).product();
    let (x, out) = (Rows::new(x), Rows::new(out));

    // The team fixes the order of a row's sums, so it may depend on nothing but the length.
    let team = x.len.div_ceil(ELEMENTS_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
    let grid = match team {
        WARP => (count.div_ceil(SHORT_ROWS_PER_BLOCK), SHORT_ROWS_PER_BLOCK * WARP),
        _ => (count, team),
    };
    (0..x.count).step_by(count).try_for_each(|first_row| {
        let geometry = RowsGeometry {
            count: count as u64,
            len: x.len as u64,
            team_size: team as u64,
            x_start: x.offset(first_row) as u64,
            x_stride: x.stride as u64,
            out_start: out.offset(first_row) as u64,
            out_stride: out.stride as u64,
            axis_sizes: column(|axis| axis.size),
            x_axis_strides: column(|axis| axis.x_stride),
            out_axis_strides: column(|axis| axis.out_stride),
        };
        launch(geometry, grid)
    })
}
