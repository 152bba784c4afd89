//! The pointer arguments of kernels. A launch names them, and one declaration fixes their order for
//! both the host and the C header.

/// The memory that a launch gives to a pointer argument of its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    /// The operator's input of this index.
    Input(usize),
    /// An output that was allocated for this call, so no other operand reaches its memory.
    NewOutput(usize),
    /// An output that the caller gave, which may share its memory with any other operand.
    AliasedOutput(usize),
    /// The upload table, which `Plan::upload` fills. Kernels may also write it.
    Table,
    /// The scratch memory that `Plan::reserve_scratch` sets aside. It starts uninitialised.
    Scratch,
}

/// What a kernel may do with a buffer, and may assume about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// The kernel only reads the buffer.
    Read,
    /// The kernel may write the buffer, which other arguments may reach too.
    Aliased,
    /// The kernel may write the buffer, which no other argument reaches. On CUDA it is `__restrict__`.
    New,
}

/// The declaration of one pointer argument.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Argument {
    pub(crate) name: &'static str,
    pub(crate) access: Access,
    /// The C type that it points to.
    pub(super) c_type: &'static str,
}

/// The pointer arguments of a module's kernels, as a struct with a [`Buffer`] for each.
pub(crate) trait Buffers {
    const ARGUMENTS: &'static [Argument];

    /// The buffers in the order of [`Self::ARGUMENTS`].
    fn in_order(self) -> Vec<Buffer>;
}

/// Returns the C text that counts the pointer arguments that follow the struct `params`, and
/// defines the macro that lists them.
pub(super) fn buffer_list<B: Buffers>(params: &str) -> String {
    let arguments =
        B::ARGUMENTS.iter().zip(1..).map(|(Argument { name, access, c_type }, index)| {
            format!("BUFFER_{access:?}({c_type}, {name}, {index})")
        });
    let list = arguments.collect::<Vec<_>>().join(", ");
    let count = B::ARGUMENTS.len();
    format!("    enum {{ BUFFERS = {count} }};\n#define {params}_BUFFERS {list}\n")
}

/// Declares structs that implement [`Buffers`]. A field is written `name: Access<c_type>`.
macro_rules! declare_buffers {
    ($(
        $(#[$doc:meta])*
        struct $name:ident { $($field:ident: $access:ident<$c_type:ident>,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name {
            $(pub(crate) $field: super::Buffer,)*
        }

        impl super::Buffers for $name {
            const ARGUMENTS: &'static [super::Argument] = &[$(super::Argument {
                name: stringify!($field),
                access: super::Access::$access,
                c_type: stringify!($c_type),
            }),*];

            fn in_order(self) -> Vec<super::Buffer> {
                vec![$(self.$field),*]
            }
        }
    )*};
}
pub(super) use declare_buffers;
