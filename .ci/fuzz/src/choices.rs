//! Turns the fuzzer's bytes into decisions. Once they run out, each decision is the plainest.

use std::ops::RangeInclusive;

use candle_core::DType;
use candle_decode::DraftTree;
use libfuzzer_sys::arbitrary::Unstructured;

pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn are_left(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.int_in_range(range).expect("the lowest value stands in for missing bytes")
    }

    pub fn one_in(&mut self, cases: usize) -> bool {
        self.within(1..=cases) == cases
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.within(0..=items.len() - 1)].clone()
    }

    pub fn list<T>(
        &mut self,
        lengths: RangeInclusive<usize>,
        mut item: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.within(lengths)).map(|_| item(self)).collect()
    }

    pub fn seed(&mut self) -> u64 {
        self.within(0..=255) as u64
    }

    pub fn float(&mut self) -> DType {
        self.pick(&[DType::F32, DType::F16, DType::BF16])
    }

    pub fn any_dtype(&mut self) -> DType {
        use DType::*;
        self.pick(&[F32, F16, BF16, U8, F8E4M3, F8E8M0, I16, U32, I32, I64, F64])
    }

    /// From 1 to `most`: usually short, and often beside a power of two.
    pub fn length(&mut self, most: usize) -> usize {
        let length = match self.within(0..=7) {
            0..5 => self.within(1..=70),
            5..7 => (4 << self.within(0..=10)) + self.within(0..=2) - 1,
            _ => self.within(1..=most),
        };
        length.min(most)
    }

    /// From 0 to 1, both included.
    pub fn fraction(&mut self) -> f32 {
        1.0 - self.within(0..=255) as f32 / 255.0
    }

    pub fn extreme_float(&mut self) -> f32 {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        self.pick(&[1.0, 0.5, 0.0, -0.0, -1.0, 2.0, 1e-45, 1e-30, 1e30, f32::MAX, infinity, nan])
    }

    /// Either small, or so large that no allocation of that size can succeed.
    pub fn extreme_size(&mut self) -> usize {
        self.pick(&[1, 2, 3, 0, 4, 33, 1 << 48, 1 << 62, 1 << 63, usize::MAX - 1, usize::MAX])
    }

    /// Some of the indices below `count`, in any order.
    pub fn distinct(&mut self, count: usize) -> Vec<usize> {
        let mut left: Vec<_> = (0..count).collect();
        let taken = count - self.within(0..=count);
        (0..taken).map(|_| left.remove(self.within(0..=left.len() - 1))).collect()
    }

    pub fn tree(&mut self, most: usize) -> DraftTree {
        let drafts = 0..self.within(0..=most);
        let parents = drafts.map(|draft| (draft - self.within(0..=draft)).checked_sub(1));
        DraftTree::new(parents).expect("parents come first")
    }
}
