//! The element types that kernels compute with, and the units in which they copy.

use candle_core::{DType, Error, Result};

use super::interface::{self, HeadStrides};
use crate::layout::Heads;

/// A float dtype that the kernels know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    F16,
    BF16,
}

impl Format {
    /// All formats, each at the index of its code. The array's length is the number of formats that
    /// the kernels know, so adding one to only this list or theirs is a compile error.
    const ALL: [Self; interface::FORMATS] = [Self::F32, Self::F16, Self::BF16];

    pub(crate) fn of(dtype: DType) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.dtype() == dtype).ok_or_else(|| {
            Error::Msg(format!(
                "candle-decode: no GPU kernel computes with {dtype:?}, expected F32, F16 or BF16"
            ))
        })
    }

    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }

    /// The number that names this format, for a kernel that takes it as a parameter at run time.
    pub(crate) fn code(self) -> u64 {
        match self {
            Self::F32 => interface::FORMAT_F32,
            Self::F16 => interface::FORMAT_F16,
            Self::BF16 => interface::FORMAT_BF16,
        }
    }
}

/// A dtype that a cache may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheFormat {
    Float(Format),
    F8E4M3,
}

impl CacheFormat {
    pub(crate) fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F8E4M3 => Ok(Self::F8E4M3),
            other => Format::of(other).map(Self::Float),
        }
    }
}

/// The bytes that a thread moves with one load and one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unit {
    Bytes1 = 1,
    Bytes2 = 2,
    Bytes4 = 4,
    Bytes8 = 8,
    Bytes16 = 16,
}

impl Unit {
    /// The widest unit that divides both the offset and the length of every row of `view`, in
    /// bytes. If a row's elements are not contiguous, the unit is one element. `dtype` must have
    /// whole bytes.
    pub(crate) fn widest(view: &Heads, dtype: DType) -> Self {
        let [outer, head, token, element] = view.strides;
        // The trailing zeros of the OR give the largest power of two that divides all five.
        let elements =
            if element == 1 { view.start | view.dims[3] | outer | head | token } else { 1 };
        match elements.trailing_zeros() + dtype.size_in_bytes().trailing_zeros() {
            0 => Self::Bytes1,
            1 => Self::Bytes2,
            2 => Self::Bytes4,
            3 => Self::Bytes8,
            4.. => Self::Bytes16,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        self as usize
    }

    /// The start and strides of `view`, counted in this unit, which must be at most the view's
    /// [`Unit::widest`]. The `element` stride is left as it is.
    pub(crate) fn strides(self, view: &Heads, dtype: DType) -> HeadStrides {
        let in_units = |elements: u64| elements * dtype.size_in_bytes() as u64 / self as u64;
        let HeadStrides { start, outer, head, token, element } = view.into();
        let [start, outer, head, token] = [start, outer, head, token].map(in_units);
        HeadStrides { start, outer, head, token, element }
    }
}

/// Converts a view's start and strides, which stay counted in elements.
impl From<&Heads> for HeadStrides {
    fn from(view: &Heads) -> Self {
        let [outer, head, token, element] = view.strides.map(|stride| stride as u64);
        Self { start: view.start as u64, outer, head, token, element }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Layout;

    use super::*;

    #[test]
    fn units_are_as_wide_as_alignment_allows() -> Result<()> {
        let unit = |layout: Layout| Unit::widest(&Heads::new(&layout), DType::F16).bytes();
        let cache = Layout::contiguous((2, 3, 5, 64));
        assert_eq!(unit(cache.clone()), 16);
        assert_eq!(unit(cache.narrow(2, 3, 2)?), 16);
        assert_eq!(unit(cache.narrow(3, 4, 32)?), 8);
        assert_eq!(unit(cache.narrow(3, 0, 6)?), 4);
        assert_eq!(unit(cache.narrow(3, 1, 32)?), 2);
        assert_eq!(unit(cache.transpose(2, 3)?), 2);
        Ok(())
    }

    #[test]
    fn an_unknown_dtype_is_refused() {
        assert_eq!(Format::ALL.map(Format::code), [0, 1, 2]);
        for dtype in [DType::F8E4M3, DType::F64, DType::U32] {
            let refusal = Format::of(dtype).unwrap_err().to_string();
            assert!(refusal.contains(&format!("{dtype:?}")), "{refusal}");
        }
    }
}
