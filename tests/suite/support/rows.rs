//! The property that operators from rows to rows share: any views, any sharing, nothing else written.

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;

use super::FLOATS;
use super::data::{Expected, assert_close, normal};
use super::views::{View, row_lengths};

#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    Separate,
    SameView,
    /// Two views of one storage, which overlap or not as it happens.
    SameStorage,
    /// The input repeats along this dimension, modulo its rank.
    Broadcast(usize),
}

#[derive(Clone, Debug)]
pub struct RowsCase {
    pub dims: Vec<usize>,
    pub dtype: DType,
    pub sharing: Sharing,
    pub x: View,
    pub out: View,
}

impl RowsCase {
    pub fn any(min_rank: usize) -> impl Strategy<Value = Self> {
        let sharing = prop_oneof![
            Just(Sharing::Separate),
            Just(Sharing::SameView),
            Just(Sharing::SameStorage),
            (0..8usize).prop_map(Sharing::Broadcast),
        ];
        let outer = prop::collection::vec(1..4usize, min_rank - 1..5);
        (outer, row_lengths(), prop::sample::select(&FLOATS[..]), sharing).prop_flat_map(
            |(outer, columns, dtype, sharing)| {
                let dims =
                    [&outer[..], &[columns.max(outer.last().copied().unwrap_or(1))]].concat();
                (View::any(dims.len()), View::any(dims.len())).prop_map(move |(x, out)| Self {
                    dims: dims.clone(),
                    dtype,
                    sharing,
                    x,
                    out,
                })
            },
        )
    }

    /// Both tensors laid out by `strides`, or contiguous.
    pub fn strided(
        dims: &[usize],
        strides: Option<&[usize]>,
        dtype: DType,
        sharing: Sharing,
    ) -> Self {
        let view = strides
            .map_or(View::contiguous(dims.len()), |strides| View::with_strides(dims, strides));
        Self { dims: dims.to_vec(), dtype, sharing, x: view.clone(), out: view }
    }

    /// The input and the output.
    pub fn tensors(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        let dims = &self.dims[..];
        let flat =
            |seed| normal(self.x.room(dims).max(self.out.room(dims)), self.dtype, seed, device);
        let storage = flat(1)?;
        let x = self.x.cut(&storage, dims)?;
        Ok(match self.sharing {
            Sharing::Separate => (x, self.out.cut(&flat(2)?, dims)?),
            Sharing::SameView => (x.clone(), x),
            Sharing::SameStorage => (x, self.out.cut(&storage, dims)?),
            Sharing::Broadcast(axis) => (
                x.narrow(axis % dims.len(), 0, 1)?.broadcast_as(dims)?,
                self.out.cut(&storage, dims)?,
            ),
        })
    }
}

/// Both forms of an operator give `expected`, and `into` writes only `out`.
pub fn assert_both_forms(
    out: &Tensor,
    expected: &[f64],
    allocating: impl FnOnce() -> Result<Tensor>,
    into: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let guards = Expected::unchanged(out)?;
    let fresh = allocating()?;
    assert_eq!((fresh.dims(), fresh.dtype()), (out.dims(), out.dtype()));
    assert_close(&fresh, expected)?;
    into()?;
    assert!(bits(out)? == bits(&fresh)?, "the two forms differ for {:?}", out.layout());
    guards.assert_outside_view()
}

/// The values as bit patterns, in which every NaN is the same.
pub fn bits(tensor: &Tensor) -> Result<Vec<u64>> {
    let values = super::data::values(tensor)?.into_iter();
    Ok(values.map(|value| if value.is_nan() { u64::MAX } else { value.to_bits() }).collect())
}
