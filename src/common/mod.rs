//! What two or more op families share.

pub mod check;
pub mod divisor;
pub mod layout;
pub mod list;
pub mod number;
pub mod offsets;
pub mod prefetch;
pub mod sort;
