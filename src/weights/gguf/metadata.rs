//! A header's keys and values. Lists stay as the file has them, so that memory is bounded by its size.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use super::error::{Result, malformed};

/// GGUF's types of values, in the order of their numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Type {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    List,
    U64,
    I64,
    F64,
}

impl Type {
    pub(super) fn from_number(number: u32) -> Option<Self> {
        use Type::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, List, U64, I64, F64]
            .get(number as usize)
            .copied()
    }

    /// The bytes of one value, if that is fixed.
    pub(super) fn size(self) -> Option<usize> {
        match self {
            Self::U8 | Self::I8 | Self::Bool => Some(1),
            Self::U16 | Self::I16 => Some(2),
            Self::U32 | Self::I32 | Self::F32 => Some(4),
            Self::U64 | Self::I64 | Self::F64 => Some(8),
            Self::String | Self::List => None,
        }
    }
}

/// One value, or a list of values of one type.
pub(super) struct Value {
    /// The type of the value, or of each one in the list. It is never [`Type::List`].
    pub(super) kind: Type,
    pub(super) is_list: bool,
    pub(super) count: usize,
    /// The values in little-endian order, each string behind its length in 8 bytes.
    pub(super) bytes: Vec<u8>,
}

/// One stored value. It is public only so that [`MetadataValue`] can name it, which also seals that trait.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    kind: Type,
    bytes: &'a [u8],
}

impl Value {
    fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let size = match self.kind.size() {
                Some(size) => size,
                None => u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?) as usize,
            };
            Some(Item { kind: self.kind, bytes: rest.split_off(..size)? })
        })
    }
}

impl Item<'_> {
    fn integer(self) -> Option<i128> {
        let is_negative = match self.kind {
            Type::U8 | Type::U16 | Type::U32 | Type::U64 => false,
            Type::I8 | Type::I16 | Type::I32 | Type::I64 => *self.bytes.last()? >= 0x80,
            Type::F32 | Type::F64 | Type::Bool | Type::String | Type::List => return None,
        };
        let mut wide = [if is_negative { 0xff } else { 0 }; 16];
        wide[..self.bytes.len()].copy_from_slice(self.bytes);
        Some(i128::from_le_bytes(wide))
    }

    fn number(self) -> Option<f64> {
        match self.kind {
            Type::F32 => Some(f32::from_le_bytes(self.bytes.try_into().ok()?).into()),
            Type::F64 => Some(f64::from_le_bytes(self.bytes.try_into().ok()?)),
            _ => Some(self.integer()? as f64),
        }
    }
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            Some(number) => write!(f, "{:?}({number})", self.kind),
            None => write!(f, "a {:?}", self.kind),
        }
    }
}

/// A type that a value of [`Metadata`] can be read as: `Cow<str>`, `f32`, `i128`, `usize` or `bool`.
///
/// A whole number of any width converts if it is in range. Bytes that are no UTF-8 become U+FFFD.
pub trait MetadataValue<'a>: Sized {
    #[doc(hidden)]
    const DESCRIPTION: &'static str;
    #[doc(hidden)]
    fn from_item(item: Item<'a>) -> Option<Self>;
}

macro_rules! from_item {
    ($type:ty, $description:literal, |$item:ident| $convert:expr) => {
        impl<'a> MetadataValue<'a> for $type {
            const DESCRIPTION: &'static str = $description;

            fn from_item($item: Item<'a>) -> Option<Self> {
                $convert
            }
        }
    };
}

from_item!(Cow<'a, str>, "text", |item| (item.kind == Type::String)
    .then(|| String::from_utf8_lossy(item.bytes)));
from_item!(f32, "a number", |item| Some(item.number()? as f32));
from_item!(i128, "a whole number", |item| item.integer());
from_item!(usize, "a whole number of 0 or more", |item| item.integer()?.try_into().ok());
from_item!(bool, "true or false", |item| match item.kind {
    Type::Bool => Some(item.bytes != [0]),
    _ => Some(item.integer()? != 0),
});

/// The keys of a GGUF file, and their values.
#[derive(Default)]
pub struct Metadata(pub(super) HashMap<String, Value>);

impl Metadata {
    /// The keys, in no order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The value of a key that a file may lack.
    ///
    /// # Errors
    /// If the value is a list, or does not convert to `T`.
    pub fn find<'a, T: MetadataValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        let item = value.items().next().filter(|_| !value.is_list);
        let item =
            item.ok_or_else(|| malformed!("{key} is a list, expected {}", T::DESCRIPTION))?;
        T::from_item(item)
            .map(Some)
            .ok_or_else(|| malformed!("{key} is {item}, expected {}", T::DESCRIPTION))
    }

    /// The value of a key.
    ///
    /// # Errors
    /// As [`Metadata::find`], and if the key is missing.
    pub fn get<'a, T: MetadataValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.find(key)?.ok_or_else(|| malformed!("{key} is missing"))
    }

    /// [`Metadata::find`] for text.
    ///
    /// # Errors
    /// If the value is no text.
    pub fn text(&self, key: &str) -> Result<Option<Cow<'_, str>>> {
        self.find(key)
    }

    /// The length of a key's list, if it has one.
    pub fn list_len(&self, key: &str) -> Option<usize> {
        self.0.get(key).filter(|value| value.is_list).map(|value| value.count)
    }

    /// The first `limit` entries of a list that a file may lack. The limit keeps a list of bytes from
    /// growing many times larger in memory.
    ///
    /// # Errors
    /// If the value is no list, or an entry does not convert to `T`.
    pub fn list<'a, T: MetadataValue<'a>>(
        &'a self,
        key: &str,
        limit: usize,
    ) -> Result<Option<Vec<T>>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        let entries: Option<Vec<T>> = value.items().take(limit).map(T::from_item).collect();
        let entries = entries.filter(|_| value.is_list);
        entries
            .map(Some)
            .ok_or_else(|| malformed!("{key} is not a list of which each is {}", T::DESCRIPTION))
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.keys()).finish()
    }
}
