//! Views with any strides, which may share their storage with earlier ones.

use std::collections::HashSet;

use candle_core::{DType, Device, Result, Tensor};

use crate::choices::Choices;
use crate::support::data::{Expected, noise, normal, offsets};

/// The operands of one call.
#[derive(Default)]
pub struct Tensors {
    storages: Vec<Tensor>,
    /// Each with the index of its storage.
    views: Vec<(Tensor, usize)>,
}

impl Tensors {
    /// Holds normally distributed values if the dtype is one that operators compute in.
    pub fn view(&mut self, c: &mut Choices, dims: &[usize], dtype: DType) -> Result<Tensor> {
        let alike = |(view, _): &&(Tensor, _)| (view.dims(), view.dtype()) == (dims, dtype);
        if let Some((same, _)) = self.views.iter().rfind(alike).filter(|_| c.one_in(5)) {
            return Ok(same.clone());
        }
        let mut order: Vec<_> = (0..dims.len()).collect();
        if c.one_in(4) {
            (1..dims.len()).for_each(|axis| order.swap(axis, c.within(0..=axis)));
        }
        let (start, step) = (c.pick(&[0, 0, 1, 3, 16, 37]), c.pick(&[1, 1, 1, 1, 2, 3]));
        let before: Vec<_> = dims.iter().map(|_| c.pick(&[0, 0, 0, 1, 2])).collect();
        let padded = order.iter().map(|&axis| before[axis] + dims[axis] + c.pick(&[0, 0, 0, 1]));
        let padded: Vec<_> = padded.map(|dim| dim.max(1)).chain([step]).collect();
        let count = padded.iter().product();

        let storage = self.storage(c, start + count, dtype)?;
        let block = self.storages[storage].narrow(0, start, count)?.reshape(padded)?;
        let mut view = block.narrow(dims.len(), step - 1, 1)?.squeeze(dims.len())?;
        let place = |axis| order.iter().position(|&other| other == axis).expect("a permutation");
        view = view.permute((0..dims.len()).map(place).collect::<Vec<_>>())?;
        let repeated = c.one_in(10).then(|| c.within(0..=dims.len()));
        for (axis, &dim) in dims.iter().enumerate() {
            let held = if repeated == Some(axis) { dim.min(1) } else { dim };
            view = view.narrow(axis, before[axis], held)?;
        }
        view = view.broadcast_as(dims)?;
        self.views.push((view.clone(), storage));
        Ok(view)
    }

    pub fn floats(&mut self, c: &mut Choices, dims: &[usize]) -> Result<Tensor> {
        let dtype = c.float();
        self.view(c, dims, dtype)
    }

    /// A new storage usually ends with its view, so that the sanitizer sees a read past it.
    fn storage(&mut self, c: &mut Choices, room: usize, dtype: DType) -> Result<usize> {
        let fits = |flat: &Tensor| flat.dtype() == dtype && flat.elem_count() >= room;
        if let Some(shared) = self.storages.iter().rposition(fits).filter(|_| c.one_in(3)) {
            return Ok(shared);
        }
        let (count, seed) = (room + c.pick(&[0, 0, 0, 64, 500]), c.seed());
        self.storages.push(match dtype {
            DType::F32 | DType::F16 | DType::BF16 => normal(count, dtype, seed, &Device::Cpu)?,
            _ => noise(&[count], dtype, seed, &Device::Cpu)?,
        });
        Ok(self.storages.len() - 1)
    }

    fn storage_of(&self, view: &Tensor) -> usize {
        self.views.iter().find(|(known, _)| known.id() == view.id()).expect("one of these views").1
    }

    /// Whether no element occurs twice, within one of `outputs` or across them.
    pub fn are_writable(&self, outputs: &[&Tensor]) -> bool {
        let mut seen = HashSet::new();
        outputs.iter().all(|output| {
            let storage = self.storage_of(output);
            offsets(output).into_iter().all(|at| seen.insert((storage, at)))
        })
    }

    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        let storages = self.storages.iter().map(Expected::unchanged).collect::<Result<_>>()?;
        Ok(Snapshot { tensors: self, storages })
    }
}

/// Every storage of a call's operands, as it should be afterwards.
pub struct Snapshot<'a> {
    tensors: &'a Tensors,
    storages: Vec<Expected>,
}

impl Snapshot<'_> {
    pub fn behind(&mut self, view: &Tensor) -> &mut Expected {
        &mut self.storages[self.tensors.storage_of(view)]
    }

    pub fn assert(&self) -> Result<()> {
        self.storages.iter().try_for_each(Expected::assert)
    }
}
