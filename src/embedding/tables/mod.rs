//! Owns the tables: how a row is stored, where each table lies, and how a row is rounded.
//!
//! [`Layout`] plans a module's tables on the host, and gives each a [`Table`] descriptor. The ops
//! get those descriptors back as a [`TableSet`], and the tables' memory as [`Storage`].

mod descriptor;
mod features;
mod format;
#[allow(unsafe_code)]
pub mod host_memory;
mod layout;
mod minifloat;
mod rounding;
mod served;
#[allow(unsafe_code)]
mod storage;

pub use descriptor::*;
pub use features::*;
pub use format::*;
pub use host_memory::OPS;
pub use layout::*;
pub use minifloat::*;
pub use rounding::Noise;
pub use served::*;
pub use storage::*;
