//! The descriptors of a module's tables, as its ops take them.

use std::borrow::Cow;
use std::mem::offset_of;

use super::format::Format;
use crate::common::check;
use crate::cuda::{self, Indices};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Tensor, structure};

cuda::declarations!("embedding/tables/table.cuh");
cuda::declarations!("embedding/tables/team.cuh");

/// An update holds a row in the registers of one team of threads.
pub const MAX_DIM: usize = COLUMNS_PER_MEMBER * MAX_TEAM_SIZE;
/// Descriptors travel as tensors of int64, with this many in each.
pub const DESCRIPTOR_WORDS: usize = size_of::<Table>() / size_of::<i64>();

impl Table {
    pub fn weights(&self) -> &Region {
        &self.parts[0]
    }

    pub fn dim(&self) -> usize {
        self.weights().dim.into()
    }

    /// The number of the table that holds this key, among tables with rising keys.
    pub fn number_of(tables: &[Self], key: i64) -> usize {
        tables.partition_point(|table| table.first_key <= key) - 1
    }
}

impl Region {
    /// Describes rows of up to [`MAX_DIM`] values, which begin `start` bytes into their buffer.
    pub fn new(format: Format, dim: usize, location: Location, start: usize) -> Self {
        Self {
            start,
            row_bytes: format.row_bytes(dim) as u32,
            dim: dim as u16,
            format: format as u8,
            location: location as u8,
        }
    }

    #[inline(always)]
    pub fn format(&self) -> Format {
        Format::ALL[usize::from(self.format)]
    }

    #[inline(always)]
    pub fn is_at(&self, location: Location) -> bool {
        self.location == location as u8
    }
}

structure! {
    /// A [`Layout`](super::Layout) on its device. The ops trust it, since no user sees it.
    pub struct LayoutArgs<'a> {
        /// A descriptor for each table, and then a copy for each feature, which spares it a search.
        pub descriptors: &'a Tensor,
        /// Each feature's first column in a pooled output, and then `total_dim`.
        pub dim_offsets: &'a Tensor,
        /// The format of the weights, by its code in FBGEMM's `SparseType`.
        pub precision: i64,
        pub total_dim: i64,
        pub max_dim: i64,
        /// The number of rows in all tables, which is also the key of no row.
        pub num_rows: i64,
        /// See [`Layout::max_rows_in_turn`](super::Layout::max_rows_in_turn).
        pub max_rows_in_turn: i64,
        /// Whether 4 divides every width.
        pub is_in_fours: bool,
    }
}

/// The tables of a module, once the host has checked what it can see of them.
#[derive(Clone, Copy)]
pub struct TableSet<'a> {
    descriptors: &'a Tensor,
    pub dim_offsets: &'a Tensor,
    pub format: Format,
    pub num_tables: usize,
    pub num_features: usize,
    pub total_dim: usize,
    pub max_dim: usize,
    pub no_key: usize,
    pub max_rows_in_turn: usize,
    pub is_in_fours: bool,
}

impl<'a> TableSet<'a> {
    pub fn of(layout: LayoutArgs<'a>) -> Result<Self> {
        let LayoutArgs { descriptors, dim_offsets, is_in_fours, .. } = layout;
        check::dtype("descriptors", descriptors, &[DType::I64])?;
        check::contiguous("descriptors", descriptors)?;
        check::indices("dim_offsets", dim_offsets, descriptors.device())?;
        let num_features = dim_offsets.numel().saturating_sub(1);
        ensure!(
            matches!(descriptors.sizes(), &[len, DESCRIPTOR_WORDS] if len > num_features)
                && descriptors.as_ptr().addr().is_multiple_of(align_of::<Table>())
                && num_features > 0,
            "descriptors and dim_offsets must come from an embedding module"
        );
        Ok(Self {
            descriptors,
            dim_offsets,
            format: Format::of_sparse_type("precision", layout.precision, Format::TRAINABLE)?,
            num_tables: descriptors.sizes()[0] - num_features,
            num_features,
            total_dim: check::below("total_dim", layout.total_dim, 1 << 31)?,
            max_dim: check::below("max_dim", layout.max_dim, MAX_DIM + 1)?,
            no_key: check::size("num_rows", layout.num_rows)?,
            max_rows_in_turn: check::size("max_rows_in_turn", layout.max_rows_in_turn)?,
            is_in_fours,
        })
    }

    pub fn device(&self) -> Device {
        self.descriptors.device()
    }

    /// This many elements of a row may be loaded at once, if its buffer is aligned.
    pub fn vector_width(&self) -> usize {
        if self.is_in_fours { 4 } else { 1 }
    }

    /// The descriptors of the tables, for a kernel.
    pub fn list(&self) -> TableList {
        let tables = self.descriptors.as_ptr().cast();
        TableList { tables, num_tables: self.num_tables, no_key: self.no_key }
    }

    /// The descriptors of the features, for a kernel.
    pub fn feature_list(&self) -> *const Table {
        self.list().tables.wrapping_add(self.num_tables)
    }

    /// The first key of each feature's table, for a kernel.
    pub fn first_keys(&self) -> Indices {
        let first =
            self.num_tables * DESCRIPTOR_WORDS + offset_of!(Table, first_key) / size_of::<i64>();
        Indices::of(self.descriptors).skip(first).every(DESCRIPTOR_WORDS, self.num_features)
    }

    /// The descriptors of the tables, which must be on the CPU.
    pub fn tables_on_cpu(&self) -> &'a [Table] {
        &read(self.descriptors)[..self.num_tables]
    }

    /// The descriptors of the features. From a GPU, this waits for the stream.
    pub fn features_on_host(&self) -> Result<Cow<'a, [Table]>> {
        Ok(match self.device() {
            Device::Cpu => read(self.descriptors)[self.num_tables..].into(),
            Device::Cuda(_) => {
                read(&self.descriptors.to_host()?)[self.num_tables..].to_vec().into()
            }
        })
    }
}

fn read(descriptors: &Tensor) -> &[Table] {
    bytemuck::cast_slice(descriptors.bytes())
}
