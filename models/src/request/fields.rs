//! Deserializers for the forms in which programs write JSON.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Number, Value};

pub fn one_or_more<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(field)? {
        Value::Null => Ok(Vec::new()),
        Value::String(one) => Ok(vec![one]),
        more => Vec::deserialize(more).map_err(Error::custom),
    }
}

/// JSON has only one kind of number, so many programs write a whole one as 2.0.
pub fn whole_number<'de, D: Deserializer<'de>, T: TryFrom<i128>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    let Some(number) = Option::<Number>::deserialize(field)? else { return Ok(None) };
    let without_fraction = number.as_f64().filter(|value| value.fract() == 0.0);
    let whole = number.as_i128().or(without_fraction.map(|value| value as i128));
    let in_range = whole.and_then(|whole| T::try_from(whole).ok());
    in_range
        .map(Some)
        .ok_or_else(|| Error::custom(format!("{number} is not a whole number in its range")))
}
