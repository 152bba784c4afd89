//! Why a call failed.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    OutOfBounds,
    UseAfterFree,
    Misaligned,
    Uninitialised,
    Race,
    /// An access to shared memory that a `cp.async` may still write.
    UnfinishedCopy,
    DivergentBarrier,
    InactiveLane,
    LaunchLimit,
    UnknownInstruction,
    /// A replay of a copy from or to the host.
    CapturedHostCopy,
    /// `trap`, or a failed `assert`.
    Trap,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub message: String,
}

impl Fault {
    #[cold]
    pub(crate) fn new(kind: Kind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Says where it happened, outermost place last.
    #[cold]
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Fault>;

macro_rules! fail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Fault::new($crate::Kind::$kind, format!($($message)*)))
    };
}
pub(crate) use fail;
