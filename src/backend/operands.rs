//! Named operands.
//!
//! An operator declares its inputs and its outputs once, as structs that are generic over what a
//! field holds. The caller fills them with tensors, a CPU kernel receives them with views of host
//! memory, and a GPU's plan with views of buffers. So every side names an operand by its field.

/// One operator's inputs, or its outputs. [`operands!`] declares a struct of them.
pub(crate) trait Operands {
    /// The operands, each as a `T`.
    type Of<T>;

    /// Converts each operand that is present. The order is the same in every call.
    fn map<T: Copy, U>(operands: &Self::Of<T>, convert: impl FnMut(T) -> U) -> Self::Of<U>;

    /// Visits each operand that is present, in the order of [`Self::map`].
    fn for_each<T: Copy>(operands: &Self::Of<T>, visit: impl FnMut(T)) {
        Self::map(operands, visit);
    }
}

/// The operands `S`, each as a `T`.
pub(crate) type Of<S, T> = <S as Operands>::Of<T>;

/// No operand.
impl Operands for () {
    type Of<T> = ();

    fn map<T: Copy, U>((): &(), _: impl FnMut(T) -> U) {}
}

/// A single operand, which needs no struct.
pub(crate) enum One {}

impl Operands for One {
    type Of<T> = T;

    fn map<T: Copy, U>(operand: &T, mut convert: impl FnMut(T) -> U) -> U {
        convert(*operand)
    }
}

/// Any number of operands that play the same role, such as the layers of a cache.
pub(crate) enum Many {}

impl Operands for Many {
    type Of<T> = Vec<T>;

    fn map<T: Copy, U>(operands: &Vec<T>, convert: impl FnMut(T) -> U) -> Vec<U> {
        operands.iter().copied().map(convert).collect()
    }
}

/// Declares a struct of operands, whose fields are each `T` or `Option<T>`. Its bare name, without
/// a `T`, implements [`Operands`].
macro_rules! operands {
    (@convert T, $operand:expr, $convert:ident) => { $convert($operand) };
    (@convert Option, $operand:expr, $convert:ident) => { $operand.map(&mut $convert) };
    (
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident<T> {
            $($(#[$field_doc:meta])* $field_visibility:vis $field:ident: $kind:ident $(<$item:ident>)?,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        $visibility struct $name<T = ()> {
            $($(#[$field_doc])* $field_visibility $field: $kind $(<$item>)?,)*
        }

        impl $crate::backend::Operands for $name {
            type Of<T> = $name<T>;

            #[inline]
            fn map<T: Copy, U>(operands: &$name<T>, mut convert: impl FnMut(T) -> U) -> $name<U> {
                $name {
                    $($field: $crate::backend::operands!(@convert $kind, operands.$field, convert),)*
                }
            }
        }
    };
}
pub(crate) use operands;
