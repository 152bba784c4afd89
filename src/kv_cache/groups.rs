//! How layers with different windows share one pool of blocks.
//!
//! Layers with the same window form groups, and a sequence has one block table for each group. The memory is a
//! few buffers, and block `b` is row `b` of each. Whichever group takes a block keeps its layers in those rows.
//! Gemma 3 4B has five buffers and seven groups:
//!
//! ```text
//!                      buffer 0   buffer 1   buffer 2   buffer 3   buffer 4
//! no window            layer 5    layer 11   layer 17   layer 23   layer 29
//! window of 1,024      layer 0    layer 1    layer 2    layer 3    layer 4
//!   ...
//! window of 1,024      layer 30   layer 31   layer 32   layer 33   unused
//! ```
//!
//! A *width* is the number of elements in one token's keys. Several narrow layers can lie side by
//! side in one buffer, up to the width of the widest layer.

use std::cmp::Reverse;

/// Groups are made as large as possible while at most one row in this many goes unused. Larger
/// groups are fewer, which makes a step cheaper to begin.
const ROWS_PER_UNUSED_ROW: usize = 11;

/// What grouping needs to know of a layer that has keys and values of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Footprint {
    pub(super) width: usize,
    /// The layer's window, or `usize::MAX` without one.
    pub(super) window: usize,
}

/// Where a layer keeps its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Home {
    pub(super) group: usize,
    pub(super) buffer: usize,
    /// The total width of the group's layers that come before this one in the buffer.
    pub(super) offset: usize,
}

/// The division of a cache's layers into groups and buffers.
#[derive(Debug)]
pub(super) struct Groups {
    /// The window of each group, longest first. It is `usize::MAX` if the group frees no block.
    pub(super) windows: Vec<usize>,
    /// The width of each buffer.
    pub(super) widths: Vec<usize>,
    /// The home of each layer that has a footprint, in order.
    pub(super) homes: Vec<Home>,
}

/// The layers that one group keeps side by side in one buffer.
#[derive(Default)]
struct Row {
    /// Each layer's index, and its offset in the row.
    layers: Vec<(usize, usize)>,
    width: usize,
}

impl Groups {
    /// One group, with a buffer for each layer.
    pub(super) fn single(layers: &[Footprint], window: usize) -> Self {
        Self {
            windows: vec![window],
            widths: layers.iter().map(|layer| layer.width).collect(),
            homes: (0..layers.len()).map(|buffer| Home { buffer, ..Home::default() }).collect(),
        }
    }

    /// Groups the layers by their windows. The caller has checked that there is at least one layer.
    pub(super) fn by_window(layers: &[Footprint]) -> Self {
        let mut windows: Vec<_> = layers.iter().map(|layer| layer.window).collect();
        windows.sort_unstable_by_key(|&window| Reverse(window));
        windows.dedup();
        if let [only] = windows[..] {
            return Self::single(layers, only);
        }

        let width = layers.iter().map(|layer| layer.width).fold(0, usize::max);
        let rows: Vec<_> = windows.iter().map(|&window| pack(layers, window, width)).collect();
        let buffers = buffer_count(&rows.iter().map(Vec::len).collect::<Vec<_>>());
        let mut groups = Self {
            windows: Vec::new(),
            widths: vec![0; buffers],
            homes: vec![Home::default(); layers.len()],
        };
        for (window, rows) in windows.into_iter().zip(rows) {
            rows.chunks(buffers).for_each(|rows| groups.push(window, rows));
        }
        groups
    }

    /// Adds a group that keeps one of `rows` in each buffer.
    fn push(&mut self, window: usize, rows: &[Row]) {
        let group = self.windows.len();
        self.windows.push(window);
        for (buffer, row) in rows.iter().enumerate() {
            self.widths[buffer] = self.widths[buffer].max(row.width);
            for &(layer, offset) in &row.layers {
                self.homes[layer] = Home { group, buffer, offset };
            }
        }
    }
}

/// Packs the layers that have this window into rows, by first fit: starting with the widest, each
/// layer goes into the first row that has room for it.
fn pack(layers: &[Footprint], window: usize, row_width: usize) -> Vec<Row> {
    let mut members: Vec<_> =
        layers.iter().enumerate().filter(|(_, shape)| shape.window == window).collect();
    members.sort_by_key(|(_, shape)| Reverse(shape.width));
    let mut rows = Vec::<Row>::new();
    for (layer, shape) in members {
        let has_room = |row: &Row| shape.width <= row_width - row.width;
        let index = rows.iter().position(has_room).unwrap_or(rows.len());
        rows.resize_with(rows.len().max(index + 1), Row::default);
        let row = &mut rows[index];
        row.layers.push((layer, row.width));
        row.width += shape.width;
    }
    rows
}

/// Chooses the number of buffers, which is the most rows that a group can have.
///
/// `rows` holds the number of rows for each window, starting with the longest window. That window's
/// groups hold most of a long sequence, so they must have no unused row: the result divides
/// `rows[0]`.
fn buffer_count(rows: &[usize]) -> usize {
    let used: usize = rows.iter().sum();
    let wastes_little = |buffers: usize| {
        let all: usize = rows.iter().map(|rows| rows.next_multiple_of(buffers)).sum();
        (all - used) * ROWS_PER_UNUSED_ROW <= all
    };
    (2..=rows[0]).rfind(|&count| rows[0].is_multiple_of(count) && wastes_little(count)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Groups `count` layers, of which every sixth has no window.
    fn five_in_six(count: usize, local_width: usize, global_width: usize) -> Groups {
        let local = Footprint { width: local_width, window: 1024 };
        let global = Footprint { width: global_width, window: usize::MAX };
        let layers = (1..=count).map(|at| if at % 6 == 0 { global } else { local });
        Groups::by_window(&layers.collect::<Vec<_>>())
    }

    #[test]
    fn the_sizes_of_gemma_3_waste_little() {
        for (layers, buffers, groups) in [(26, 4, 7), (34, 5, 7), (48, 8, 6), (62, 5, 13)] {
            let found = five_in_six(layers, 4 * 256, 4 * 256);
            assert_eq!((found.widths.len(), found.windows.len()), (buffers, groups), "{layers}");
        }
    }

    #[test]
    fn narrow_layers_share_a_buffer() {
        let groups = five_in_six(60, 16 * 256, 4 * 512);
        assert_eq!((groups.widths, groups.windows.len()), (vec![4096; 5], 11));
        assert_eq!(groups.homes[11], Home { group: 0, buffer: 0, offset: 2048 });
        assert_eq!(groups.homes[6], Home { group: 2, buffer: 0, offset: 0 });
    }
}
