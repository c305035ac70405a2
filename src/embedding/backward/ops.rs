//! The schemas of the backward pass. All begin alike, and only the modules call them.

#![expect(clippy::too_many_arguments, reason = "a schema has no structs")]

use super::cached::CachedRows;
use super::optimizers::Optimizer;
use super::storage::Storage;
use super::{Request, step};
use crate::common::check;
use crate::error::Result;
use crate::torch::{Op, Tensor, Undeclared, op};

pub const OPS: &[Op] = &[
    step::BEGIN,
    // It declares no write, or `torch.compile` would clone the tables.
    op!(
        "_embedding_backward__update(Tensor grad_output, Tensor? step, Tensor tables, \
         Tensor features, int[] shape, Tensor indices, Tensor offsets, Tensor[] segments, \
         bool reports_faults, Tensor? per_sample_weights, int optimizer, Tensor[] weights, \
         Tensor[] momentum1, Tensor[] momentum2, Tensor[] cache, Tensor? seed, \
         Tensor? is_trained) -> ()",
        update,
    ),
    op!(
        "_embedding_backward__dense(Tensor grad_output, Tensor? step, Tensor tables, \
         Tensor features, int[] shape, Tensor indices, Tensor offsets, Tensor[] segments, \
         bool reports_faults, Tensor? per_sample_weights, Tensor weights) -> Tensor",
        dense_gradient,
    ),
    op!(
        "_embedding_backward__sparse(Tensor grad_output, Tensor? step, Tensor tables, \
         Tensor features, int[] shape, Tensor indices, Tensor offsets, Tensor[] segments, \
         bool reports_faults, Tensor? per_sample_weights, Tensor weights, \
         SymInt? total_unique_indices, Tensor alarm) -> (Tensor, Tensor)",
        sparse_gradient,
    ),
    op!(
        "_embedding_backward__sample_weights(Tensor grad_output, Tensor? step, Tensor tables, \
         Tensor features, int[] shape, Tensor indices, Tensor offsets, Tensor[] segments, \
         bool reports_faults, Tensor[] weights, Tensor[] cache, \
         Tensor? feature_requires_grad) -> Tensor",
        sample_weight_gradients,
    ),
    op!(
        "_embedding_backward__kept_rows(Tensor tables, Tensor features, int[] shape, \
         Tensor indices, Tensor offsets, Tensor[] segments, bool reports_faults, \
         SymInt vbe_output_size, Tensor[] weights, Tensor[] cache) -> Tensor",
        kept_rows,
    ),
];

/// `is_trained` is zero for each feature whose table is frozen.
pub fn update(
    gradient: &Tensor,
    step: Option<&Tensor>,
    tables: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    sample_weights: Option<&Tensor>,
    optimizer: i64,
    weights: &[Undeclared],
    momentum1: &[Undeclared],
    momentum2: &[Undeclared],
    cache: &[Undeclared],
    seed: Option<&Tensor>,
    is_trained: Option<&Tensor>,
) -> Result<()> {
    let (optimizer, device) = (Optimizer::fused(optimizer)?, features.device());
    let [extent1, extent2] = optimizer.states();
    let parts = [
        Storage::of_weights(weights, device)?,
        Storage::of_state(momentum1, extent1, device)?,
        Storage::of_state(momentum2, extent2, device)?,
    ];
    let request = Request { tables, features, shape, ids, offsets, segments, reports_faults };
    request.with_gradient((gradient, step), &parts, cache)?.update(
        sample_weights,
        optimizer,
        parts,
        seed,
        is_trained,
    )
}

fn dense_gradient(
    gradient: &Tensor,
    step: Option<&Tensor>,
    tables: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    sample_weights: Option<&Tensor>,
    weights: &Tensor,
) -> Result<Tensor> {
    let request = Request { tables, features, shape, ids, offsets, segments, reports_faults };
    request.with_gradient((gradient, step), &[], &[])?.dense_gradient(sample_weights, weights)
}

fn sparse_gradient(
    gradient: &Tensor,
    step: Option<&Tensor>,
    tables: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    sample_weights: Option<&Tensor>,
    weights: &Tensor,
    num_distinct: Option<i64>,
    alarm: &Undeclared,
) -> Result<(Tensor, Tensor)> {
    let request = Request { tables, features, shape, ids, offsets, segments, reports_faults };
    request.with_gradient((gradient, step), &[], &[])?.sparse_gradient(
        sample_weights,
        weights.dtype(),
        num_distinct,
        alarm,
    )
}

/// In place of the row cache's tensors, `cache` may have [`kept_rows`] and each id's row in them.
pub fn sample_weight_gradients(
    gradient: &Tensor,
    step: Option<&Tensor>,
    tables: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    weights: &[Undeclared],
    cache: &[Undeclared],
    wanted: Option<&Tensor>,
) -> Result<Tensor> {
    let weights = Storage::of_weights(weights, features.device())?;
    let request = Request { tables, features, shape, ids, offsets, segments, reports_faults };
    let kept: Option<&[_; 2]> = cache.try_into().ok();
    let cache = if kept.is_some() { &[] } else { cache };
    let backward = request.with_gradient((gradient, step), &[weights], cache)?;
    let kept = kept.map(|kept| CachedRows::of_kept(kept, &backward.lookup.batch)).transpose()?;
    backward.sample_weight_gradients(weights, kept, wanted)
}

fn kept_rows(
    tables: &Tensor,
    features: &Tensor,
    shape: &[i64],
    ids: &Tensor,
    offsets: &Tensor,
    segments: &[Tensor],
    reports_faults: bool,
    vbe_output_size: i64,
    weights: &[Undeclared],
    cache: &[Undeclared],
) -> Result<Tensor> {
    let weights = Storage::of_weights(weights, features.device())?;
    let request = Request { tables, features, shape, ids, offsets, segments, reports_faults };
    request.checked(check::size("vbe_output_size", vbe_output_size)?, cache)?.kept_rows(weights)
}
