//! Why a GGUF file, or one of its tensors or keys, cannot be read.

use std::{fmt, io};

use crate::error::{Carried, carry, find};

pub(super) type Result<T> = std::result::Result<T, GgufError>;

/// Why a GGUF file, or one of its tensors or keys, cannot be read. Its message names the cause.
#[derive(Debug)]
#[non_exhaustive]
pub enum GgufError {
    /// The system could not open or read a file.
    Io(io::Error),
    /// The file is damaged, is past a limit, or lacks what was asked for.
    Malformed(String),
    /// A tensor has a format that is not a [`Format`](crate::weights::Format). The others can still be read.
    #[non_exhaustive]
    UnknownFormat {
        /// The tensor's name.
        tensor: String,
        /// The number by which the file names the format.
        number: u32,
    },
}

/// The names of ggml's formats that we lack.
const OTHER_FORMATS: [(u32, &str); 13] = [
    (19, "IQ1_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

impl GgufError {
    /// Finds this error within candle's, into which `?` converts it.
    pub fn of(error: &candle_core::Error) -> Option<&Self> {
        find(error)
    }

    /// Says where in the file, or in which file, the error arose.
    pub(super) fn within(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Io(error) => Self::Io(io::Error::new(error.kind(), format!("{place}: {error}"))),
            Self::Malformed(cause) => Self::Malformed(format!("{place}: {cause}")),
            named @ Self::UnknownFormat { .. } => named,
        }
    }
}

impl fmt::Display for GgufError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Malformed(cause) => f.write_str(cause),
            Self::UnknownFormat { tensor, number } => {
                let name = OTHER_FORMATS
                    .iter()
                    .find(|format| format.0 == *number)
                    .map_or("unknown", |format| format.1);
                write!(f, "tensor {tensor} has format {number} ({name}), which is not implemented")
            }
        }
    }
}

impl std::error::Error for GgufError {}

impl Carried for GgufError {}

impl From<io::Error> for GgufError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<GgufError> for candle_core::Error {
    fn from(error: GgufError) -> Self {
        carry(error)
    }
}

/// A [`GgufError::Malformed`] with a formatted cause.
macro_rules! malformed {
    ($($cause:tt)*) => { $crate::weights::GgufError::Malformed(format!($($cause)*)) };
}

/// Returns a [`GgufError::Malformed`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)*) => {
        if !$condition {
            return Err($crate::weights::gguf::error::malformed!($($cause)*));
        }
    };
}

pub(super) use {malformed, require};
