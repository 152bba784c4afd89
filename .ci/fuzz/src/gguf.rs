//! Damaged GGUF headers, which must give an error or tensors that can be read.

use std::borrow::Cow;

use candle_core::{Device, Result};
use candle_decode::nn::QuantizedLinear;

use crate::choices::Choices;
use crate::support::blocks::{TemporaryFile, small_file};

pub fn header(c: &mut Choices) -> Result<()> {
    let mut bytes = small_file(c.within(1..=40));
    for _ in 0..c.within(0..=6) {
        let at = c.within(0..=bytes.len().min(220) - 1);
        match c.within(0..=7) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, c.within(0..=255) as u8),
            _ => bytes[at] = c.within(0..=255) as u8,
        }
    }
    let temporary = TemporaryFile::new("fuzzed");
    let file = match temporary.open(&bytes) {
        Ok(file) => file,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            return Ok(());
        }
    };
    let metadata = file.metadata();
    for key in metadata.keys() {
        _ = (
            metadata.find::<f32>(key),
            metadata.find::<bool>(key),
            metadata.list::<i128>(key, usize::MAX),
        );
        if let Ok(Some(texts)) = metadata.list::<Cow<'_, str>>(key, usize::MAX) {
            assert_eq!(Some(texts.len()), metadata.list_len(key));
        }
    }
    for weight in file.tensor_names().filter_map(|name| file.tensor(name).ok()) {
        assert!(weight.size_in_bytes() < bytes.len());
        assert_eq!(weight.dequantize(&Device::Cpu)?.dims(), weight.dims());
        let layer = QuantizedLinear::from_weight(&weight, None, &Device::Cpu);
        assert_eq!(layer.is_ok(), weight.dims().len() == 2);
    }
    Ok(())
}
