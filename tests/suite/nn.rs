use std::collections::HashMap;

use candle_core::{DType, Device, Module};
use candle_nn::{VarBuilder, VarMap};

use crate::support::data::{assert_close, normal, values};
use crate::support::on_every_device;

#[test]
fn rms_norm_loads_and_computes_as_candle_nns() {
    on_every_device(|device| {
        for name in ["norm.weight", "norm.gamma"] {
            let weights =
                HashMap::from([(name.to_owned(), normal(33, DType::F32, 1, &Device::Cpu)?)]);
            let vb =
                |device| VarBuilder::from_tensors(weights.clone(), DType::F32, device).pp("norm");
            let x = normal((2, 3, 33), DType::F32, 2, &Device::Cpu)?;
            let expected = candle_nn::rms_norm(33, 0.1, vb(&Device::Cpu))?.forward(&x)?;
            let found =
                candle_decode::nn::rms_norm(33, 0.1, vb(device))?.forward(&x.to_device(device)?)?;
            assert_close(&found, &values(&expected)?)?;
            assert!(candle_decode::nn::rms_norm(32, 0.1, vb(device)).is_err());
        }
        let fresh = VarBuilder::from_varmap(&VarMap::new(), DType::F32, device);
        assert_eq!(values(candle_decode::nn::rms_norm(3, 0.1, fresh)?.weight())?, [1.0; 3]);
        Ok(())
    });
}
