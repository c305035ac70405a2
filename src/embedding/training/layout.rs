//! What `python/serrate/_tbe/layout.py` makes for the modules, for tables that are all on the device.

use bytemuck::cast_slice;

use crate::common::check::Item;
use crate::cuda::upload_all;
use crate::embedding::backward::{Extent, MAX_DIM, NUM_PARTS, Place, TableLayout};
use crate::embedding::batch::{Field, NUM_FIELDS, Pooling};
use crate::embedding::buffer::PLACED_ON_DEVICE;
use crate::embedding::columns::row_width;
use crate::embedding::format::Format;
use crate::error::{Result, ensure};
use crate::torch::tch::{Output, undeclared};
use crate::torch::{Device, Tensor, Undeclared};

/// So that no sum of sizes overflows.
const MAX_ROWS: usize = 1 << 48;

/// The weights of all tables, or one of their states, back to back.
#[derive(Debug)]
pub struct Part {
    buffer: tch::Tensor,
    /// Of each table: its first element, and its sizes. Empty for a state that does not exist.
    tables: Vec<(usize, Vec<i64>)>,
}

impl Part {
    /// With `sizes` that have passed [`checked_sizes`].
    pub fn zeros(sizes: &[[usize; 2]], format: Format, extent: Extent, on: Device) -> Result<Self> {
        let (dtype, mut len) = (format.dtype(), 0);
        let place = |&[rows, dim]: &[usize; 2]| {
            let shape = match extent {
                Extent::None => return None,
                Extent::PerRow => vec![rows as i64],
                Extent::PerColumn => {
                    vec![rows as i64, (format.row_bytes(dim) / dtype.size()) as i64]
                }
            };
            let start = len;
            len += shape.iter().product::<i64>() as usize;
            Some((start, shape))
        };
        let tables = sizes.iter().filter_map(place).collect();
        Ok(Self { buffer: Tensor::zeros(&[len], dtype, on)?.into_tch(), tables })
    }

    pub fn views(&self) -> Vec<tch::Tensor> {
        let view = |(start, sizes): &(usize, Vec<i64>)| {
            self.buffer.narrow(0, *start as i64, sizes.iter().product()).view(sizes.as_slice())
        };
        self.tables.iter().map(view).collect()
    }

    /// The device's, and an empty one for the host's.
    pub fn buffers(&self) -> Result<[Undeclared; 2]> {
        let none = self.buffer.f_narrow(0, 0, 0)?;
        Ok([undeclared(&self.buffer, "a table")?, undeclared(&none, "a table")?])
    }

    fn start(&self, table: usize) -> usize {
        self.tables.get(table).map_or(0, |&(start, _)| start)
    }
}

/// Each table's rows and width.
pub fn checked_sizes(sizes: &[[i64; 2]], pooling: Pooling) -> Result<Vec<[usize; 2]>> {
    ensure!(!sizes.is_empty(), "sizes must have at least one table, got none");
    let (mut checked, mut num_rows) = (Vec::with_capacity(sizes.len()), 0);
    for (table, &[rows, dim]) in sizes.iter().enumerate() {
        let name = Item("sizes", table);
        ensure!(
            rows >= 0 && (1..=MAX_DIM as i64).contains(&dim),
            "{name} must have no negative number of rows and a width from 1 to {MAX_DIM}, got \
             {rows} and {dim}"
        );
        ensure!(
            pooling != Pooling::None || dim == sizes[0][1],
            "without pooling, {name} must have the width of the first table, {}, got {dim}",
            sizes[0][1]
        );
        num_rows += rows as usize;
        ensure!(num_rows <= MAX_ROWS, "sizes must have at most 2^48 rows, got {num_rows} or more");
        checked.push([rows, dim].map(|size| size as usize));
    }
    Ok(checked)
}

/// Each feature's table.
pub fn checked_map(map: Option<&[usize]>, num_tables: usize) -> Result<Vec<usize>> {
    let Some(map) = map else { return Ok((0..num_tables).collect()) };
    let mut used = map.to_vec();
    used.sort_unstable();
    used.dedup();
    ensure!(
        used.into_iter().eq(0..num_tables),
        "feature_table_map must hold each number from 0 to {} and no other, got {map:?}",
        num_tables - 1
    );
    Ok(map.to_vec())
}

/// The arguments of these names to the modules' ops, which trust them.
#[derive(Debug)]
pub struct Layout {
    pub features: tch::Tensor,
    pub tables: tch::Tensor,
    pub shape: [i64; 5],
}

impl Layout {
    pub fn new(
        sizes: &[[usize; 2]],
        table_of: &[usize],
        pooling: Pooling,
        parts: &[Part; NUM_PARTS],
        device: Device,
    ) -> Result<Self> {
        let (mut tables, mut num_rows) = (Vec::with_capacity(sizes.len()), 0);
        for (table, &[rows, dim]) in sizes.iter().enumerate() {
            let places = parts.each_ref().map(|part| Place::at(part.start(table)));
            tables.push(TableLayout { first_row: num_rows, dim, places });
            num_rows += rows as i64;
        }

        let num_columns = table_of.len() + 1;
        let (mut features, mut total_dim) = (vec![0; NUM_FIELDS * num_columns], 0);
        for (feature, &table) in table_of.iter().enumerate() {
            let mut set = |field: Field, column, value| {
                features[field as usize * num_columns + column] = value;
            };
            total_dim += tables[table].dim as i64;
            set(Field::DimOffsets, feature + 1, total_dim);
            set(Field::Placements, feature, PLACED_ON_DEVICE);
            set(Field::WeightsOffsets, feature, parts[0].start(table) as i64);
            set(Field::RowsPerTable, feature, sizes[table][0] as i64);
            set(Field::FirstRows, feature, tables[table].first_row);
        }
        row_width("the sum of the features' widths", total_dim)?;

        let dims = || tables.iter().map(|table| table.dim as i64);
        let (max_dim, is_in_fours) = (dims().fold(0, i64::max), dims().all(|dim| dim % 4 == 0));
        let words: &[i64] = cast_slice(&tables);
        let features = (&features[..], &[NUM_FIELDS, features.len() / NUM_FIELDS][..]);
        let tables = (words, &[tables.len(), words.len() / tables.len()][..]);
        let [features, tables] = upload_all([features, tables], device)?.map(Tensor::into_tch);
        Ok(Self {
            features,
            tables,
            shape: [total_dim, max_dim, num_rows, is_in_fours.into(), pooling as i64],
        })
    }
}
