//! The linear layer.

use candle_core::{Module, Result};
use candle_decode::nn::Linear;

use crate::choices::Choices;
use crate::support::data::{assert_close_sum, values};
use crate::tensors::Tensors;

/// Enough for several threads, and few enough for plain loops.
const MOST_PRODUCTS: usize = 150_000;

pub fn forward(c: &mut Choices) -> Result<()> {
    let mut tensors = Tensors::default();
    let leading =
        if c.one_in(8) { vec![c.length(600)] } else { c.list(0..=2, |c| c.within(0..=7)) };
    let rows: usize = leading.iter().product();
    let budget = MOST_PRODUCTS / rows.max(8);
    let inputs = if c.one_in(32) { 0 } else { c.length(budget.min(4200)) };
    let outputs = if c.one_in(32) { 0 } else { c.length((budget / inputs.max(1)).min(1300)) };
    let x = tensors.floats(c, &[&leading[..], &[inputs]].concat())?;
    let weight = tensors.floats(c, &[outputs, inputs])?;
    let bias = c.one_in(2).then(|| tensors.floats(c, &[outputs])).transpose()?;
    let (layer, snapshot) = (Linear::new(weight, bias), tensors.snapshot()?);
    let found = layer.forward(&x)?;
    assert_eq!(
        (found.dims(), found.dtype()),
        (&[&leading[..], &[outputs]].concat()[..], x.dtype())
    );

    let (activations, weights) = (values(&x)?, values(layer.weight())?);
    let bias = layer.bias().map_or(Ok(vec![0.0; outputs]), values)?;
    let (mut expected, mut largest) = (Vec::new(), 0f64);
    for (row, output) in (0..rows).flat_map(|row| (0..outputs).map(move |output| (row, output))) {
        let pairs = activations[row * inputs..][..inputs].iter().zip(&weights[output * inputs..]);
        let terms = pairs.map(|(x, weight)| x * weight).chain([bias[output]]);
        let (sum, size) =
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        expected.push(sum);
        largest = largest.max(size);
    }
    // Each addition rounds, and in a broadcast row all of them may round one way.
    let error = largest * (inputs + 1) as f64 * f64::from(f32::EPSILON) / 2.0;
    assert_close_sum(&found, &expected, error * 1e5)?;

    if rows > 0 && !leading.is_empty() {
        let index = c.within(0..=leading[0] - 1);
        let alone = layer.forward(&x.narrow(0, index, 1)?)?;
        assert_eq!(values(&alone)?, values(&found.narrow(0, index, 1)?)?);
    }
    snapshot.assert()
}
