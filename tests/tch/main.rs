//! The Rust API, as a program that depends on serrate would call it.

mod bridge;
mod cache;
mod dense;
mod embedding;
mod features;
mod fp8;
mod jagged;
mod keyed;
mod ragged;
mod sequences;
mod served;
mod sparse;
mod support;
mod training;
mod variable;
