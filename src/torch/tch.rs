//! Turns an op's function into a public one on `tch::Tensor`.
//!
//! A handle of the C ABI and a `tch::Tensor` both own an `at::Tensor` from `new`, so each side can
//! take over the other's pointer, and no element is copied.

use std::mem::ManuallyDrop;

use super::boxed::{Argument, for_result_tuples};
use super::{InPlace, Str, Tensor, Undeclared, abi};
use crate::error::{self, Result, ensure, invalid};

/// Why an op failed. It reads as the `RuntimeError` does in Python.
#[derive(Debug, thiserror::Error)]
#[error("{op}: {cause}")]
pub struct Error {
    op: &'static str,
    cause: error::Error,
}

impl Error {
    /// Whether an allocation failed, so that a smaller batch might succeed.
    pub fn is_out_of_memory(&self) -> bool {
        self.cause.is_out_of_memory()
    }
}

/// Converts a failure in one of the few steps around an op that only tch can take.
impl From<tch::TchError> for error::Error {
    fn from(error: tch::TchError) -> Self {
        invalid!("{error}")
    }
}

/// The first GPU if there is one, and else the CPU. Call it before any other use of tch.
///
/// The linker drops `libtorch_cuda.so` from a program that names none of its symbols, so that
/// [`tch::Device::cuda_if_available`] alone sees no GPU. This loads that library first.
pub fn cuda_if_available() -> tch::Device {
    // SAFETY: it is PyTorch's own library, and is never unloaded. A build for the CPU has none.
    std::mem::forget(unsafe { libloading::Library::new("libtorch_cuda.so") });
    tch::Device::cuda_if_available()
}

/// Declares public functions, each of which lends its arguments to an expression of ops.
macro_rules! expose {
    ($(
        $(#[$doc:meta])*
        fn $name:ident($($argument:ident: $Type:ty),* $(,)?) -> $Output:ty = $call:expr;
    )*) => {$(
        $(#[$doc])*
        pub fn $name($($argument: $Type),*) -> Result<$Output, $crate::torch::tch::Error> {
            use $crate::torch::tch::{Input, run};
            run(stringify!($name), || {
                $(let $argument = &$argument.own(stringify!($argument))?;)*
                $(let $argument = <$Type>::lend($argument);)*
                $call
            })
        }
    )*};
}

pub(crate) use expose;

/// Gives an error the name of `op`, and hands a result over to tch.
pub fn run<T: Output>(op: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T::Tch, Error> {
    abi::load().and_then(|()| call()).map(T::into_tch).map_err(|cause| Error { op, cause })
}

type Owner<I> = <<I as Input>::Argument as Argument>::Owner;

/// A parameter of a public function.
pub trait Input: Sized {
    /// The type of the op's parameter that it becomes.
    type Argument: Argument;

    fn own(self, name: &str) -> Result<Owner<Self>>;

    fn lend(owner: &Owner<Self>) -> <Self::Argument as Argument>::Lent<'_> {
        Self::Argument::lend(owner)
    }
}

fn share(tensor: &tch::Tensor, name: &str) -> Result<Tensor> {
    ensure!(tensor.defined(), "{name} must be a tensor, got an undefined one");
    ensure!(!tensor.is_sparse(), "{name} must be strided, got a sparse tensor");
    ensure!(
        !(tensor.requires_grad() && abi::is_grad_enabled()),
        "{name} requires a gradient, which these functions do not record. Detach it, or call \
         under tch::no_grad"
    );
    // PyTorch's dispatcher would resolve these lazy views. Any other tensor stays as it is.
    let resolved = tensor.f_resolve_conj().and_then(|tensor| tensor.f_resolve_neg());
    let mut owned = ManuallyDrop::new(resolved.map_err(|error| invalid!("{name}: {error}"))?);
    // SAFETY: `owned` will not free its pointer.
    unsafe { Tensor::from_handle(owned.as_mut_ptr().cast()) }
        .map_err(|error| error.of_argument(name))
}

/// Shares a tensor that the crate holds for its user, and that an op may write.
pub fn undeclared(tensor: &tch::Tensor, name: &str) -> Result<Undeclared> {
    InPlace::new(share(tensor, name)?).map(Undeclared)
}

impl Input for &tch::Tensor {
    type Argument = &'static Tensor;

    fn own(self, name: &str) -> Result<Tensor> {
        share(self, name)?.aligned()
    }
}

impl Input for &mut tch::Tensor {
    type Argument = &'static InPlace;

    fn own(self, name: &str) -> Result<InPlace> {
        InPlace::new(share(self, name)?)
    }
}

impl<I: Input> Input for Option<I> {
    type Argument = Option<I::Argument>;

    fn own(self, name: &str) -> Result<Option<Owner<I>>> {
        self.map(|input| input.own(name)).transpose()
    }
}

impl Input for &str {
    type Argument = &'static Str;

    fn own(self, _: &str) -> Result<Str> {
        Ok(Str::new(self.as_bytes()))
    }
}

impl<I: Input + Copy> Input for &[I] {
    type Argument = &'static [Owner<I>];

    fn own(self, name: &str) -> Result<Vec<Owner<I>>> {
        self.iter().map(|&item| item.own(name)).collect()
    }
}

macro_rules! scalars {
    ($($Type:ty),*) => {$(
        impl Input for $Type {
            type Argument = Self;

            fn own(self, _: &str) -> Result<Self> {
                Ok(self)
            }
        }
    )*};
}

scalars!(bool, i64, f64);

/// A result of an op, which can be handed over to tch.
pub trait Output {
    type Tch;

    fn into_tch(self) -> Self::Tch;
}

impl Output for Tensor {
    type Tch = tch::Tensor;

    fn into_tch(self) -> tch::Tensor {
        // SAFETY: the handle is ours to give away.
        unsafe { tch::Tensor::from_ptr(self.into_handle().cast()) }
    }
}

/// Implements [`Output`] for types that a Rust program gets as they are.
macro_rules! unchanged {
    ($($Type:ty),*) => {$(
        impl $crate::torch::tch::Output for $Type {
            type Tch = Self;

            fn into_tch(self) -> Self {
                self
            }
        }
    )*};
}

pub(crate) use unchanged;

unchanged!(i64, tch::Tensor);

impl<T: Output> Output for Vec<T> {
    type Tch = Vec<T::Tch>;

    fn into_tch(self) -> Self::Tch {
        self.into_iter().map(T::into_tch).collect()
    }
}

impl<T: Output> Output for Option<T> {
    type Tch = Option<T::Tch>;

    fn into_tch(self) -> Self::Tch {
        self.map(T::into_tch)
    }
}

macro_rules! outputs {
    ($($position:tt $T:ident),*) => {
        impl<$($T: Output),*> Output for ($($T,)*) {
            type Tch = ($($T::Tch,)*);

            #[allow(clippy::unused_unit, reason = "one of the tuples is empty")]
            fn into_tch(self) -> Self::Tch {
                ($(self.$position.into_tch(),)*)
            }
        }
    };
}

for_result_tuples!(outputs);
