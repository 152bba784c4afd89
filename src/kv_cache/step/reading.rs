//! Reading a sequence's keys and values back as tensors, during a step.

use candle_core::{Result, Tensor};

use super::Step;
use crate::error::Check;
#[cfg(doc)]
use crate::kv_cache::KvCache;
use crate::kv_cache::SequenceId;

impl Step<'_> {
    /// [`KvCache::read`] with this step's tokens included.
    ///
    /// # Errors
    /// As [`KvCache::read`], and if the layer has not been appended to yet.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_decode::kv_cache::{CacheConfig, Capacity, KvCache, LayerShape};
    /// # let config = CacheConfig::new([LayerShape::new(1, 1)], DType::F32, Capacity::dense(2, 8));
    /// # let mut cache = KvCache::new(&config, &Device::Cpu)?;
    /// # let sequence = cache.add_sequence()?;
    /// # let rows = Tensor::new(&[10f32, 11., 12., 13.], &Device::Cpu)?.reshape((4, 1, 1))?;
    /// # let mut step = cache.begin_step(&[(sequence, 4)])?;
    /// # step.append(0, &rows, &rows)?;
    /// # step.commit()?;
    /// // The sequence holds four tokens already.
    /// let mut step = cache.begin_step(&[(sequence, 1)])?;
    /// let k = Tensor::ones((1, 1, 1), DType::F32, &Device::Cpu)?;
    /// step.append(0, &k, &k)?;
    /// assert_eq!(step.read(0, sequence)?.0.dims(), [1, 5, 1]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn read(&self, layer: usize, sequence: SequenceId) -> Result<(Tensor, Tensor)> {
        self.read_as(Check("Step::read"), layer, sequence, 0)
    }

    /// [`KvCache::read_from`] with this step's tokens included.
    ///
    /// # Errors
    /// As [`Step::read`], and if `start` is past the sequence's end.
    pub fn read_from(
        &self,
        layer: usize,
        sequence: SequenceId,
        start: usize,
    ) -> Result<(Tensor, Tensor)> {
        self.read_as(Check("Step::read_from"), layer, sequence, start)
    }

    fn read_as(
        &self,
        check: Check,
        layer: usize,
        sequence: SequenceId,
        start: usize,
    ) -> Result<(Tensor, Tensor)> {
        let pool = &self.cache.pool;
        pool.workspace().note_host_call(check.0);
        self.check_appended(check, layer)?;
        let Some(index) = self.index_of(sequence) else {
            return self.cache.read_as(check, layer, sequence, start);
        };
        let packed = &self.packing().sequences[index];
        let held = self.packing().pages_of(pool.layer(check, layer)?.group, packed);
        pool.read(check, layer, held, start..packed.length())
    }
}
