//! Conversions between Rust values and the 64-bit words on a kernel's stack.
//!
//! A word owns what it points to. Taking it therefore always consumes it, even when it fails.

use super::abi::{self, Handle};
use super::{InPlace, Tensor, Undeclared};
use crate::error::Result;

unsafe extern "C" {
    fn serrate_take_optional(boxed: *mut u64) -> u64;
    safe fn serrate_give_optional(word: u64) -> *mut u64;
}

/// A Rust type that stands for one type of the schema language.
pub trait SchemaType {
    fn name() -> String;
}

pub trait FromWord: SchemaType + Sized + 'static {
    /// # Safety
    /// `word` holds a value of this schema type, and is not used again.
    unsafe fn take(word: u64) -> Result<Self>;

    fn num_tensors(&self) -> usize {
        0
    }
}

pub trait IntoWord: SchemaType {
    fn into_word(self) -> u64;
}

/// One argument of an op's function, which borrows from a value that lasts for the call.
pub trait Argument {
    type Owner: FromWord;
    type Lent<'a>;

    fn lend(owner: &Self::Owner) -> Self::Lent<'_>;
}

/// The results of an op's function: one value, or a tuple of any number.
pub trait Results {
    fn types() -> Vec<String>;
    fn store(self, stack: &mut [u64]);
}

macro_rules! scalars {
    ($($Type:ty: $name:literal, $from_word:expr;)*) => {$(
        impl SchemaType for $Type {
            fn name() -> String {
                $name.into()
            }
        }

        impl FromWord for $Type {
            unsafe fn take(word: u64) -> Result<Self> {
                Ok($from_word(word))
            }
        }

        impl Argument for $Type {
            type Owner = Self;
            type Lent<'a> = Self;

            fn lend(owner: &Self) -> Self {
                *owner
            }
        }
    )*};
}

scalars! {
    bool: "bool", |word| word as u8 != 0;
    i64: "int", u64::cast_signed;
    f64: "float", f64::from_bits;
}

impl IntoWord for i64 {
    fn into_word(self) -> u64 {
        self.cast_unsigned()
    }
}

impl IntoWord for bool {
    fn into_word(self) -> u64 {
        self.into()
    }
}

impl SchemaType for Tensor {
    fn name() -> String {
        "Tensor".into()
    }
}

impl FromWord for Tensor {
    #[inline]
    unsafe fn take(word: u64) -> Result<Self> {
        // SAFETY: the word is an owned tensor handle.
        unsafe { Self::from_handle(word as Handle) }?.aligned()
    }

    fn num_tensors(&self) -> usize {
        1
    }
}

impl IntoWord for Tensor {
    fn into_word(self) -> u64 {
        self.into_handle() as u64
    }
}

impl SchemaType for InPlace {
    fn name() -> String {
        "Tensor!".into()
    }
}

impl FromWord for InPlace {
    unsafe fn take(word: u64) -> Result<Self> {
        // SAFETY: the word is an owned tensor handle.
        Self::new(unsafe { Tensor::from_handle(word as Handle) }?)
    }
}

impl SchemaType for Undeclared {
    fn name() -> String {
        Tensor::name()
    }
}

impl FromWord for Undeclared {
    unsafe fn take(word: u64) -> Result<Self> {
        // SAFETY: the word is an owned tensor handle.
        unsafe { InPlace::take(word) }.map(Self)
    }
}

macro_rules! borrowed {
    ($($Type:ty),*) => {$(
        impl Argument for &$Type {
            type Owner = $Type;
            type Lent<'a> = &'a $Type;

            fn lend(owner: &$Type) -> &$Type {
                owner
            }
        }
    )*};
}

borrowed!(Tensor, InPlace, Undeclared, Str);

/// A `str`. It need not be UTF-8, because Python's `bytes` pass for one.
pub struct Str(Box<[u8]>);

impl Str {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl SchemaType for Str {
    fn name() -> String {
        "str".into()
    }
}

impl FromWord for Str {
    unsafe fn take(word: u64) -> Result<Self> {
        let string = word as Handle;
        // SAFETY: the word is an owned string, whose bytes are copied before it is deleted.
        unsafe {
            let (data, len) = (abi::torch_string_c_str(string)?, abi::torch_string_length(string)?);
            let copy = Self::new(std::slice::from_raw_parts(data, len));
            abi::torch_delete_string(string)?;
            Ok(copy)
        }
    }
}

impl<T: SchemaType> SchemaType for Vec<T> {
    fn name() -> String {
        T::name() + "[]"
    }
}

impl<T: FromWord> FromWord for Vec<T> {
    unsafe fn take(word: u64) -> Result<Self> {
        let list = word as Handle;
        // SAFETY: the word is an owned list of words of `T`, and deleting it leaves those alone.
        unsafe {
            let len = abi::torch_list_size(list)?;
            let (mut items, mut outcome) = (Vec::with_capacity(len), Ok(()));
            // Every item is taken before the first failure may return.
            for index in 0..len {
                match abi::torch_list_get_item(list, index).and_then(|word| T::take(word)) {
                    Ok(item) => items.push(item),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            abi::torch_delete_list(list)?;
            outcome.map(|()| items)
        }
    }

    fn num_tensors(&self) -> usize {
        self.iter().map(T::num_tensors).sum()
    }
}

impl<T: IntoWord> IntoWord for Vec<T> {
    fn into_word(self) -> u64 {
        // SAFETY: the list is new, and takes over each word.
        let list = unsafe {
            abi::torch_new_list_reserve_size(self.len()).and_then(|list| {
                let push = |item: T| abi::torch_list_push_back(list, item.into_word());
                self.into_iter().try_for_each(push).map(|()| list)
            })
        };
        list.expect("the host has room for a list of handles") as u64
    }
}

impl<T: FromWord> Argument for &[T] {
    type Owner = Vec<T>;
    type Lent<'a> = &'a [T];

    fn lend(owner: &Vec<T>) -> &[T] {
        owner
    }
}

impl<T: SchemaType> SchemaType for Option<T> {
    fn name() -> String {
        T::name() + "?"
    }
}

impl<T: FromWord> FromWord for Option<T> {
    unsafe fn take(word: u64) -> Result<Self> {
        // SAFETY: the word is null, or an owned box around a word of `T`.
        (word != 0).then(|| unsafe { T::take(serrate_take_optional(word as *mut u64)) }).transpose()
    }
}

impl<T: IntoWord> IntoWord for Option<T> {
    fn into_word(self) -> u64 {
        self.map_or(0, |value| serrate_give_optional(value.into_word()) as u64)
    }
}

impl<A: Argument> Argument for Option<A> {
    type Owner = Option<A::Owner>;
    type Lent<'a> = Option<A::Lent<'a>>;

    fn lend(owner: &Self::Owner) -> Self::Lent<'_> {
        owner.as_ref().map(A::lend)
    }
}

impl<T: IntoWord> Results for T {
    fn types() -> Vec<String> {
        vec![T::name()]
    }

    fn store(self, stack: &mut [u64]) {
        stack[0] = self.into_word();
    }
}

/// Invokes a macro with the positions and the type names of each tuple that an op returns.
macro_rules! for_result_tuples {
    ($macro:ident) => {
        $macro!();
        $macro!(0 A, 1 B);
        $macro!(0 A, 1 B, 2 C);
        $macro!(0 A, 1 B, 2 C, 3 D);
        $macro!(0 A, 1 B, 2 C, 3 D, 4 E);
        $macro!(0 A, 1 B, 2 C, 3 D, 4 E, 5 F);
        $macro!(0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G);
    };
}

#[cfg(feature = "tch")]
pub(super) use for_result_tuples;

macro_rules! results {
    ($($position:tt $T:ident),*) => {
        impl<$($T: IntoWord),*> Results for ($($T,)*) {
            fn types() -> Vec<String> {
                vec![$($T::name()),*]
            }

            fn store(self, _stack: &mut [u64]) {
                $(_stack[$position] = self.$position.into_word();)*
            }
        }
    };
}

for_result_tuples!(results);
