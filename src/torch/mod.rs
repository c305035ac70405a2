//! A safe layer over PyTorch's stable C ABI. No other module speaks that ABI.

mod abi;
mod aten;
mod boxed;
mod device;
mod dim;
mod dtype;
#[cfg(feature = "python")]
pub mod gil;
mod op;
pub mod parallel;
mod parameter;
mod schema;
#[cfg(feature = "tch")]
pub mod tch;
mod tensor;

pub use abi::load;
pub use boxed::Str;
pub use device::{CudaGuard, Device};
pub use dim::{Dim, collapse};
pub use dtype::{DType, Element};
pub(crate) use op::op;
pub use op::{Definitions, Op};
pub use parameter::SymInt;
pub(crate) use parameter::structure;
pub use tensor::{InPlace, MaybeCopied, Tensor, Undeclared};

/// The items that the expansions of [`op!`] and [`structure!`] refer to.
pub mod expansion {
    pub use super::op::{call, signature_of};
    pub use super::parameter::{Parameter, STRUCTURE, Words};
    pub use super::schema::Schema;
}
