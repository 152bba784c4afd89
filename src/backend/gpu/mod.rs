//! What a GPU is to do for a call, as plain data that builds and is tested on any machine.
//!
//! Kernels trust a plan, because the operator has checked the call. Every buffer is bound at its
//! start, and a view's offset travels in the parameters, in elements.
#![cfg_attr(
    not(any(feature = "cuda", feature = "metal", metal_stand_in)),
    allow(dead_code, reason = "only a GPU back end runs plans")
)]

pub(crate) mod interface;
#[cfg(any(feature = "metal", metal_stand_in))]
mod metal_source;
mod rows;

use candle_core::{DType, Error, Layout, Result};

use self::interface::{CachePlace, HeadStrides, Params, Shared};
#[cfg(any(feature = "metal", metal_stand_in))]
pub(super) use self::metal_source::metal_source;
pub(crate) use self::rows::for_each_geometry;
use super::storage::Memory;
use crate::layout::{Heads, Place};

/// An operand whose elements all lie inside its buffer.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) dtype: DType,
    pub(crate) layout: &'a Layout,
    /// Of the buffer, on a device whose kernels can follow bare addresses.
    pub(crate) address: Option<u64>,
}

impl<'a> View<'a> {
    pub(super) fn new(memory: Memory, layout: &'a Layout, address: Option<u64>) -> Result<Self> {
        memory.check_holds(layout)?;
        Ok(Self { dtype: memory.dtype, layout, address })
    }
}

/// Plans a call for Metal, whose kernels can follow bare addresses only from Metal 3 on.
#[cfg(any(feature = "metal", metal_stand_in))]
pub(super) fn plan_without_addresses(
    operator: &dyn super::Operator,
    outputs: &[super::storage::Operand<'_>],
    inputs: &[super::storage::Operand<'_>],
) -> Result<Plan> {
    let views =
        outputs.iter().chain(inputs).map(|&(memory, layout)| View::new(memory, layout, None));
    let views = views.collect::<Result<Vec<_>>>()?;
    operator.gpu(&views[..outputs.len()], &views[outputs.len()..])
}

/// A pointer argument of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Output(usize),
    Input(usize),
    /// [`Plan::table`], which kernels may also write.
    Table,
    /// [`Plan::scratch_bytes`] of uninitialised memory.
    Scratch,
    /// A null pointer, from which a kernel reaches every output by [`View::address`].
    AllOutputs,
}

/// Room for any kernel's parameters, far below what CUDA and Metal take inline.
pub(super) const PARAM_WORDS: usize = 32;

pub(super) struct Launch {
    pub(super) module: &'static str,
    pub(super) kernel: String,
    pub(super) blocks: u32,
    pub(super) threads: u32,
    /// The parameter struct, then zeros.
    pub(super) params: [u64; PARAM_WORDS],
    pub(super) buffers: Vec<Buffer>,
}

/// Launches that run in order, and the temporary buffers that they share.
#[derive(Default)]
pub(crate) struct Plan {
    /// Uploaded before the first launch, unless it is empty.
    pub(super) table: Vec<u64>,
    pub(crate) scratch_bytes: usize,
    pub(super) launches: Vec<Launch>,
}

impl Plan {
    /// Appends to the table, and returns the word at which the items start.
    pub(crate) fn upload<T: Shared>(&mut self, items: impl IntoIterator<Item = T>) -> u64 {
        push_words(&mut self.table, items)
    }

    /// Adds a launch of the kernel `{module}_{variant}`.
    pub(crate) fn launch<P: Params, const BUFFERS: usize>(
        &mut self,
        variant: impl std::fmt::Display,
        (blocks, threads): (usize, usize),
        params: P,
        buffers: [Buffer; BUFFERS],
    ) -> Result<()> {
        const { assert!(BUFFERS == P::BUFFERS && size_of::<P>() <= 8 * PARAM_WORDS) };
        if blocks > i32::MAX as usize {
            let (operator, most) = (P::MODULE, i32::MAX);
            return Err(Error::Msg(format!(
                "{operator}: the call takes {blocks} blocks, expected at most {most}"
            )));
        }
        let mut words = [0; PARAM_WORDS];
        words.iter_mut().zip(params.words()).for_each(|(word, value)| *word = value);
        self.launches.push(Launch {
            module: P::MODULE,
            kernel: format!("{}_{variant}", P::MODULE),
            blocks: blocks as u32,
            threads: threads as u32,
            params: words,
            buffers: buffers.into(),
        });
        Ok(())
    }
}

/// Appends to `table`, and returns the word at which the items start.
pub(crate) fn push_words<T: Shared>(
    table: &mut Vec<u64>,
    items: impl IntoIterator<Item = T>,
) -> u64 {
    let start = table.len();
    items.into_iter().for_each(|item| table.extend(item.words()));
    start as u64
}

impl From<Place> for CachePlace {
    fn from(place: Place) -> Self {
        Self { page: place.page as u64, slot: place.slot as u64 }
    }
}

/// Packs values for a table, two to a word.
pub(crate) fn in_words(values: &[u32]) -> impl Iterator<Item = u64> {
    values.chunks(2).map(|pair| u64::from(pair[0]) | u64::from(pair[pair.len() - 1]) << 32)
}

/// A float dtype, for a kernel that learns it as it runs.
pub(crate) fn format(dtype: DType) -> u64 {
    match dtype {
        DType::F16 => interface::FORMAT_F16,
        DType::BF16 => interface::FORMAT_BF16,
        _ => interface::FORMAT_F32,
    }
}

/// The most bytes, up to 16, that a thread can move at a time within every row of `view`.
pub(crate) fn widest_unit(view: &Heads, dtype: DType) -> usize {
    let size = dtype.size_in_bytes();
    if view.strides[3] != 1 {
        return size;
    }
    let offsets =
        view.strides[..3].iter().fold(view.start | view.dims[3], |all, stride| all | stride);
    size << (offsets | (16 / size)).trailing_zeros()
}

/// The strides of `view` in units of `unit` bytes, a power of two up to its [`widest_unit`].
pub(crate) fn strides_in_units(view: &Heads, dtype: DType, unit: usize) -> HeadStrides {
    let size = dtype.size_in_bytes();
    let [start, outer, head, token] =
        [view.start, view.strides[0], view.strides[1], view.strides[2]]
            .map(|elements| (elements * size / unit) as u64);
    HeadStrides { start, outer, head, token, element: view.strides[3] as u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_as_wide_as_alignment_allows() -> Result<()> {
        let unit = |layout: Layout| widest_unit(&Heads::new(&layout), DType::F16);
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
    fn a_grid_that_no_card_takes_is_refused() {
        let params = interface::CausalSoftmaxParams::default();
        let launch =
            |blocks| Plan::default().launch("F32", (blocks, 32), params, [Buffer::Table; 2]);
        assert!(launch(i32::MAX as usize).is_ok());
        assert!(
            launch(1 << 31).is_err_and(|error| error.to_string().contains("2147483648 blocks"))
        );
    }
}
