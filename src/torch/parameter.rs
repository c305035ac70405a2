//! The parameters of an op's function. One is a single argument, or a structure of several.

use super::boxed::{Argument, FromWord, SchemaType};
use crate::error::Result;

/// Stands for a structure in a [`Signature`](super::schema::Signature), and begins one in a schema.
pub const STRUCTURE: &str = "..";

/// A parameter of an op's function, which takes its words from a kernel's stack.
pub trait Parameter {
    type Owner;
    type Lent<'a>;

    /// The schema's type for it. For a structure, that is [`STRUCTURE`] and then its fields.
    fn schema() -> String;

    /// Takes all its words even if one fails. `name` serves the error of a single argument.
    ///
    /// # Safety
    /// The next words hold values of its types, and are not used again.
    unsafe fn take(words: &mut Words, name: impl FnOnce() -> &'static str) -> Result<Self::Owner>;

    fn lend(owner: &Self::Owner) -> Self::Lent<'_>;

    /// Only a call with many tensors takes the GIL to drop them, and a structure has few.
    fn num_tensors(_owner: &Self::Owner) -> usize {
        0
    }
}

pub type Words<'a> = std::slice::Iter<'a, u64>;

impl<A: Argument> Parameter for A {
    type Owner = A::Owner;
    type Lent<'a> = A::Lent<'a>;

    fn schema() -> String {
        A::Owner::name()
    }

    #[inline]
    unsafe fn take(words: &mut Words, name: impl FnOnce() -> &'static str) -> Result<A::Owner> {
        let word = *words.next().expect("the stack has a word for each argument");
        // SAFETY: the caller vouches for the word.
        unsafe { A::Owner::take(word) }.map_err(|error| error.of_argument(name()))
    }

    fn lend(owner: &A::Owner) -> A::Lent<'_> {
        A::lend(owner)
    }

    fn num_tensors(owner: &A::Owner) -> usize {
        owner.num_tensors()
    }
}

/// A field of a [`structure!`] on which PyTorch's tracers must not specialize.
pub type SymInt = i64;

/// Declares a struct of arguments that several ops share. A schema writes `..name` for its fields,
/// and Python passes a named tuple that has the same ones.
macro_rules! structure {
    (
        $(#[$attribute:meta])*
        pub struct $Name:ident<$a:lifetime> { $($(#[$field_doc:meta])* pub $field:ident: $Type:ty,)* }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        pub struct $Name<$a> {
            $($(#[$field_doc])* pub $field: $Type,)*
        }

        #[allow(unsafe_code)]
        const _: () = {
            use $crate::torch::expansion::{Parameter, STRUCTURE, Words};

            impl<$a> Parameter for $Name<$a> {
                type Owner = ($(<$Type as Parameter>::Owner,)*);
                type Lent<'lent> = $Name<'lent>;

                fn schema() -> String {
                    let fields = [$(match stringify!($Type) {
                        "SymInt" => format!("SymInt {}", stringify!($field)),
                        _ => format!("{} {}", <$Type>::schema(), stringify!($field)),
                    }),*];
                    format!("{STRUCTURE}{}", fields.join(", "))
                }

                #[inline]
                unsafe fn take(
                    words: &mut Words,
                    _: impl FnOnce() -> &'static str,
                ) -> $crate::error::Result<Self::Owner> {
                    // SAFETY: the caller vouches for the words.
                    $(let $field = unsafe { <$Type as Parameter>::take(words, || stringify!($field)) };)*
                    Ok(($($field?,)*))
                }

                fn lend(($($field,)*): &Self::Owner) -> $Name<'_> {
                    $Name { $($field: <$Type as Parameter>::lend($field),)* }
                }
            }
        };
    };
}

pub(crate) use structure;
