//! Where runs of new tokens go.

use candle_core::{Device, Result, Tensor};

use crate::backend;
use crate::layout::Place;

/// The first place of each run.
#[derive(Debug)]
pub(crate) struct Places {
    pub(super) list: Vec<Place>,
    /// The same as pairs of I64 on a GPU. Without it, each call uploads the list.
    pub(super) uploaded: Option<Tensor>,
}

impl Places {
    pub(super) fn for_one_call(list: Vec<Place>) -> Self {
        Self { list, uploaded: None }
    }

    /// Uploads the places now, if `device` needs that, so that no call has to.
    pub(crate) fn for_many_calls(list: Vec<Place>, device: &Device) -> Result<Self> {
        let pairs = list.iter().flat_map(|place| [place.page as i64, place.slot as i64]);
        let needed = !backend::runs_on_host(device) && !list.is_empty();
        let uploaded = needed.then(|| Tensor::from_iter(pairs, device)).transpose()?;
        Ok(Self { list, uploaded })
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }
}
