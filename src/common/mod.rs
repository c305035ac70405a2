//! The code that two or more op families share.

pub mod by_position;
pub mod check;
pub mod divisor;
pub mod hash;
pub mod layout;
pub mod number;
pub mod offsets;
#[allow(unsafe_code)]
pub mod prefetch;
pub mod scan;
pub mod sort;
