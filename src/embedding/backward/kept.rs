//! The backward pass in two halves, for `serrate.nn`: `backward()` makes the entries and keeps them
//! with the output's gradient, and an optimizer's step applies them.

use bytemuck::{Zeroable, cast};

use super::ops::count_step;
use super::step::Step;
use super::{Backward, GradientArgs, Rows, Update, entries_of};
use crate::common::check;
use crate::cuda::upload;
use crate::embedding::batch::{Batch, BatchArgs, Entries, GradientLayout};
use crate::embedding::cache::rows::CacheArgs;
use crate::embedding::tables::{LayoutArgs, OwnBuffers, Storage, TableSet};
use crate::error::Result;
use crate::torch::{DType, Op, Tensor, Undeclared, op, structure};

pub const OPS: &[Op] = &[
    op!(
        "_embedding_backward__entries(..layout, ..batch, int gradient_stride, Tensor? is_trained) \
         -> (Tensor, Tensor)",
        entries,
    ),
    op!("_embedding_backward__sorted(..layout, ..entries) -> (Tensor, Tensor)", sorted),
    op!("_embedding_backward__squares(..layout, ..entries, Tensor grad_output) -> Tensor", squares),
    op!("_embedding_backward__next_step(..settings) -> Tensor", next_step),
    op!(
        "_embedding_backward__apply(..layout, ..entries, ..gradient, ..parts, ..cache, \
         int optimizer, Tensor? seed) -> ()",
        apply,
    ),
];

structure! {
    /// Entries that point into a gradient. The ops trust them, since no user sees them.
    pub struct EntriesArgs<'a> {
        pub keys: &'a Tensor,
        pub sources: &'a Tensor,
    }
}

structure! {
    /// The tensors that an update writes. A table whose weights are empty here is left alone.
    pub struct OwnPartsArgs<'a> {
        /// The cached tables share this buffer.
        pub uvm_weights: &'a Undeclared,
        /// Each list has a tensor for each table, or none if the optimizer lacks that state.
        pub own_weights: &'a [Undeclared],
        pub own_momentum1: &'a [Undeclared],
        pub own_momentum2: &'a [Undeclared],
        /// Whether any of them is in the host's memory.
        pub is_on_host: bool,
    }
}

structure! {
    /// The number of steps so far, and the fields of the next [`Step`].
    pub struct SettingsArgs<'a> {
        pub num_steps: &'a Undeclared,
        pub learning_rate: f64,
        pub eps: f64,
        pub beta1: f64,
        pub beta2: f64,
        pub weight_decay: f64,
        pub l2_decay: f64,
        pub momentum: f64,
        pub eta: f64,
        pub nesterov: bool,
    }
}

/// Returns the entries in runs, for a gradient whose rows are this many elements apart.
fn entries(
    layout: LayoutArgs,
    batch: BatchArgs,
    gradient_stride: i64,
    is_trained: Option<&Tensor>,
) -> Result<(Tensor, Tensor)> {
    let batch = Batch::new(layout, batch)?;
    let stride = check::below("gradient_stride", gradient_stride, 1 << 34)?;
    let gradient = GradientLayout { stride, vector_width: batch.tables.vector_width() };
    let Entries { keys, sources } = entries_of(&batch, gradient, is_trained)?.in_runs(&batch)?;
    Ok((keys, sources))
}

fn sorted(layout: LayoutArgs, entries: EntriesArgs) -> Result<(Tensor, Tensor)> {
    let tables = TableSet::of(layout)?;
    let Entries { keys, sources } = entries.checked(&tables)?.sorted(&tables)?;
    Ok((keys, sources))
}

/// The first entry of each run gets the squared norm of its row's gradient, and the others zero.
fn squares(layout: LayoutArgs, entries: EntriesArgs, grad_output: &Tensor) -> Result<Tensor> {
    let tables = TableSet::of(layout)?;
    let (entries, rows) = (entries.checked(&tables)?, Rows::new(tables, CacheArgs::default())?);
    let backward = Backward::of_entries(rows, GradientArgs { grad_output, step: None }, &[])?;
    let mut squares = Tensor::zeros(entries.keys.sizes(), DType::F32, tables.device())?;
    backward.apply(entries, &Update::measuring(&mut squares))?;
    Ok(squares)
}

/// Adds one to the count, and returns the floats of that step. It never waits for a GPU.
fn next_step(settings: SettingsArgs) -> Result<Tensor> {
    let step = Step {
        learning_rate: settings.learning_rate as f32,
        eps: settings.eps as f32,
        beta1: settings.beta1 as f32,
        beta2: settings.beta2 as f32,
        weight_decay: settings.weight_decay as f32,
        l2_decay: settings.l2_decay as f32,
        momentum: settings.momentum as f32,
        eta: settings.eta as f32,
        nesterov: settings.nesterov.into(),
        max_gradient: f32::INFINITY,
        ..Step::zeroed()
    };
    let floats: [f32; Step::LEN] = cast(step);
    count_step(&upload(&floats, settings.num_steps.device())?, settings.num_steps)
}

/// The entries must be in runs, and the layout must be one for this optimizer.
fn apply(
    layout: LayoutArgs,
    entries: EntriesArgs,
    gradient: GradientArgs,
    parts: OwnPartsArgs,
    cache: CacheArgs,
    optimizer: i64,
    seed: Option<&Tensor>,
) -> Result<()> {
    let tables = TableSet::of(layout)?;
    let (device, dtype) = (tables.device(), tables.format.dtype());
    let lists = [
        (parts.own_weights, dtype),
        (parts.own_momentum1, DType::F32),
        (parts.own_momentum2, DType::F32),
    ];
    let tensors =
        lists.iter().flat_map(|&(list, dtype)| list.iter().map(move |each| (each, dtype)));
    let own = OwnBuffers::to_write("a table or its state", tensors, device)?;

    let mut end = 0;
    let mut part = |(list, dtype): (&[Undeclared], DType), shared| -> Result<Storage> {
        end += list.len();
        let storage = Storage::to_write("the weights", [None, shared], dtype, device)?;
        Ok(storage.with_own(&own, end - list.len()..end))
    };
    let storage =
        [part(lists[0], Some(parts.uvm_weights))?, part(lists[1], None)?, part(lists[2], None)?];
    let update =
        Update { is_on_host: parts.is_on_host, ..Update::new(optimizer, storage, seed, gradient)? };
    let backward = Backward::of_entries(Rows::new(tables, cache)?, gradient, &storage)?;
    backward.apply(entries.checked(&tables)?, &update)
}

impl<'a> EntriesArgs<'a> {
    fn checked(self, tables: &TableSet) -> Result<Entries<&'a Tensor>> {
        Entries::given(self.keys, self.sources, tables.device())
    }
}
