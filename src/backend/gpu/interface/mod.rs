//! The constants and structs that the host and the kernels share, and the C header made from them.
//!
//! `build.rs` includes this module too, so it imports nothing from the crate.

mod cache;
mod rows;
mod sampling;

pub(crate) use self::{cache::*, rows::*, sampling::*};

/// The same in C. Neither side has padding, so equal sizes mean equal offsets.
#[allow(dead_code, reason = "for CUDA, only build.rs calls it")]
pub(crate) fn header() -> String {
    [rows::declarations, cache::declarations, sampling::declarations].map(|part| part()).concat()
}

/// Memory that a kernel reads as the C struct of the same name.
///
/// # Safety
/// The type has no padding, and its size is a multiple of 8.
pub(crate) unsafe trait Shared: Copy {
    fn words(&self) -> impl Iterator<Item = u64> {
        let first = std::ptr::from_ref(self).cast::<u64>();
        // SAFETY: the value is this many whole words, and every byte is initialised. The iterator
        // borrows it.
        (0..size_of::<Self>() / 8).map(move |i| unsafe { first.add(i).read_unaligned() })
    }
}

// SAFETY: one whole word.
unsafe impl Shared for u64 {}

/// The first argument of every kernel of one operator. Only pointers follow it.
pub(crate) trait Params: Shared {
    /// The operator: the name of its source files, and the start of its kernels' names.
    const MODULE: &'static str;
    const BUFFERS: usize;
}

/// `type name;` or `type name[length];`, from a Rust type.
fn field(name: &str, rust_type: &str) -> String {
    let (element, length) = match rust_type.trim_matches(['[', ']']).split_once(';') {
        Some((element, length)) => (element.trim(), format!("[{}]", length.trim())),
        None => (rust_type, String::new()),
    };
    format!("    {} {name}{length};\n", if element == "f32" { "float" } else { element })
}

macro_rules! interface {
    (
        $($(#[$constant_doc:meta])* const $constant:ident: $constant_type:ident = $value:expr;)*
        ---
        $(
            $(#[$doc:meta])*
            struct $name:ident $(for $module:ident with $buffers:literal buffers)? {
                $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
            }
        )*
    ) => {
        $($(#[$constant_doc])* pub(crate) const $constant: $constant_type = $value;)*
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub(crate) $field: $type,)*
            }
            const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*);
            const _: () = assert!(size_of::<$name>().is_multiple_of(8));
            // SAFETY: asserted just above.
            unsafe impl super::Shared for $name {}
            $(impl super::Params for $name {
                const MODULE: &'static str = stringify!($module);
                const BUFFERS: usize = $buffers;
            })?
        )*

        pub(super) fn declarations() -> String {
            use std::fmt::Write;
            let mut text = String::new();
            $(
                let suffix = if stringify!($constant_type) == "f32" { "f" } else { "" };
                _ = writeln!(text, "#define {} ({:?}{suffix})", stringify!($constant), $constant);
            )*
            $(
                let name = stringify!($name);
                _ = writeln!(text, "struct {name} {{");
                $(_ = writeln!(text, "    enum {{ BUFFERS = {} }};", $buffers);)?
                $(text += &super::field(stringify!($field), stringify!($type));)*
                let size = size_of::<$name>();
                _ = writeln!(text, "}};\nstatic_assert(sizeof({name}) == {size}, \"the host's size\");");
            )*
            text
        }
    };
}
use interface;
