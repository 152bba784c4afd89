//! The argument checks that operators share. A refusal names the operator, the argument, its value
//! and what was expected.

use std::fmt::{Debug, Display};

use candle_core::{DType, Device, Error, Result, Tensor};

use super::Refusal;

/// The argument checks of one operator. It holds the operator's name, with which every refusal
/// starts.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub(crate) &'static str);

impl Check {
    /// Makes a [`Refusal`] by this operator, as candle's error.
    #[cold]
    pub(crate) fn refusal(
        self,
        argument: impl Display,
        found: impl Display,
        expected: impl Display,
    ) -> Error {
        Refusal::new(self.0, argument, found, expected).into()
    }

    /// Refuses `argument` unless `holds` is true. The error shows `value` and `expected`.
    #[inline]
    pub(crate) fn value(
        self,
        holds: bool,
        argument: impl Display,
        value: impl Debug,
        expected: impl Display,
    ) -> Result<()> {
        if holds {
            return Ok(());
        }
        Err(self.refusal(argument, format_args!("is {value:?}"), expected))
    }

    /// Checks that `value` is from 0 to 1, which NaN is not.
    #[inline]
    pub(crate) fn fraction(self, argument: impl Display, value: f32) -> Result<()> {
        self.value((0.0..=1.0).contains(&value), argument, value, "a value from 0 to 1")
    }

    /// Checks that `value` is finite and at least 0, which NaN is not.
    #[inline]
    pub(crate) fn non_negative(self, argument: impl Display, value: f32) -> Result<()> {
        let holds = (0.0..=f32::MAX).contains(&value);
        self.value(holds, argument, value, "a finite value of 0 or more")
    }

    /// Checks that every token is below `vocabulary`.
    pub(crate) fn tokens(self, argument: &str, tokens: &[u32], vocabulary: usize) -> Result<()> {
        let Some(at) = tokens.iter().position(|&token| token as usize >= vocabulary) else {
            return Ok(());
        };
        Err(self.refusal(
            format_args!("{argument}[{at}]"),
            format_args!("is {}", tokens[at]),
            format_args!("less than the vocabulary's {vocabulary}"),
        ))
    }

    pub(crate) fn wrong_shape(
        self,
        argument: impl Display,
        tensor: &Tensor,
        expected: impl Display,
    ) -> Error {
        self.refusal(argument, format_args!("has shape {:?}", tensor.dims()), expected)
    }

    #[inline]
    pub(crate) fn shape(
        self,
        argument: impl Display,
        tensor: &Tensor,
        dims: &[usize],
    ) -> Result<()> {
        if tensor.dims() == dims {
            return Ok(());
        }
        Err(self.wrong_shape(argument, tensor, format_args!("{dims:?}")))
    }

    /// Returns the number of elements, or refuses a tensor with more than `isize::MAX`. A broadcast
    /// view can even have more than fit a `usize`.
    #[inline]
    pub(crate) fn element_count(self, argument: impl Display, tensor: &Tensor) -> Result<usize> {
        // Dimensions of 0 are skipped, because candle multiplies the others even in an empty shape,
        // and that product can overflow.
        let mut dims = tensor.dims().iter().filter(|&&dim| dim > 0);
        let count = dims.try_fold(1isize, |count, &dim| count.checked_mul(dim.try_into().ok()?));
        let expected = format_args!("at most {} elements", isize::MAX);
        count
            .map(|_| tensor.elem_count())
            .ok_or_else(|| self.wrong_shape(argument, tensor, expected))
    }

    pub(crate) fn wrong_dtype(
        self,
        argument: impl Display,
        dtype: DType,
        expected: impl Display,
    ) -> Error {
        self.refusal(argument, format_args!("has dtype {dtype:?}"), expected)
    }

    #[inline]
    pub(crate) fn dtype(self, argument: impl Display, tensor: &Tensor, dtype: DType) -> Result<()> {
        if tensor.dtype() == dtype {
            return Ok(());
        }
        Err(self.wrong_dtype(argument, tensor.dtype(), format_args!("{dtype:?}")))
    }

    #[inline]
    pub(crate) fn float(self, argument: impl Display, dtype: DType) -> Result<()> {
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => Ok(()),
            other => Err(self.wrong_dtype(argument, other, "F32, F16 or BF16")),
        }
    }

    /// Refuses a dtype whose elements are smaller than a byte.
    #[inline]
    pub(crate) fn whole_bytes(self, argument: impl Display, dtype: DType) -> Result<()> {
        if dtype.size_in_bytes() > 0 {
            return Ok(());
        }
        Err(self.wrong_dtype(argument, dtype, "a dtype of whole bytes"))
    }

    #[inline]
    pub(crate) fn same_device(
        self,
        argument: impl Display,
        tensor: &Tensor,
        like: &Tensor,
    ) -> Result<()> {
        self.on_device(argument, tensor.device(), like.device())
    }

    #[inline]
    pub(crate) fn on_device(
        self,
        argument: impl Display,
        found: &Device,
        expected: &Device,
    ) -> Result<()> {
        if found.same_device(expected) {
            return Ok(());
        }
        Err(self.refusal(argument, format_args!("is on {found:?}"), format_args!("{expected:?}")))
    }

    /// Checks that `tensor` can be written in place: it tracks no gradients, and repeats no
    /// element.
    pub(crate) fn writable(self, argument: impl Display, tensor: &Tensor) -> Result<()> {
        if tensor.track_op() {
            let expected = "a detached tensor, because `backward` cannot see a write in place";
            return Err(self.refusal(argument, "tracks gradients", expected));
        }
        if !tensor.dims().contains(&0) && tensor.layout().has_internal_overlap() {
            let (dims, strides) = (tensor.dims(), tensor.stride());
            let found = format_args!("has shape {dims:?} with strides {strides:?}");
            return Err(self.refusal(argument, found, "a view that repeats no element"));
        }
        Ok(())
    }

    /// Checks that `tensor` has the shape, dtype and device of `x`.
    pub(crate) fn like(self, argument: &str, tensor: &Tensor, x: &Tensor) -> Result<()> {
        self.shape(argument, tensor, x.dims())?;
        self.dtype(argument, tensor, x.dtype())?;
        self.same_device(argument, tensor, x)
    }

    /// Checks that `out` can take the result of an operator that keeps the shape and dtype of `x`.
    pub(crate) fn output_like(self, out: &Tensor, x: &Tensor) -> Result<()> {
        self.like("out", out, x)?;
        self.writable("out", out)
    }
}
