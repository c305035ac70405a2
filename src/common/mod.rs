//! What two or more op families share.

pub mod check;
pub mod divisor;
pub mod layout;
pub mod number;
pub mod offsets;
pub mod prefetch;
pub mod sort;

pub(crate) use crate::list;
