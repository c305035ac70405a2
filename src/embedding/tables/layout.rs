//! Lays out a module's tables and their optimizer state, for Python and for Rust programs.

use std::iter;

use super::descriptor::{Extent, Location, MAX_DIM, NUM_PARTS, Region, Table};
use super::format::Format;
use crate::common::check::Item;
use crate::error::{Result, ensure};

/// The most rows in all tables. That is far beyond any memory, and keeps every address in 64 bits.
const MAX_ROWS: usize = 1 << 48;

/// A table as a user asks for it.
#[derive(Clone, Copy)]
pub struct TableSpec {
    pub num_rows: i64,
    pub dim: i64,
    pub location: Location,
}

/// The optimizer's two states, which are float32.
#[derive(Clone, Copy)]
pub struct StateSpec {
    pub extents: [Extent; 2],
    /// Whether states with a value for each column go to the host, even for a table on the device.
    pub prefer_host: bool,
}

/// Which tensors hold the tables and their states.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    /// Each part of all tables lies back to back in two buffers, the device's and the host's.
    Shared,
    /// Each part of each table is a tensor. Only cached weights share one, which the cache needs.
    Separate,
}

/// Where each part of each table lies, and which features read it.
#[derive(Clone, Debug)]
pub struct Layout {
    pub tables: Vec<Table>,
    /// The number of each feature's table.
    pub table_of: Vec<usize>,
    /// The weights, and then each state that the optimizer has.
    pub parts: Vec<PartLayout>,
}

/// The buffers of one part of all tables.
#[derive(Clone, Debug)]
pub struct PartLayout {
    pub format: Format,
    /// The memory that each table's is in.
    pub locations: Vec<Location>,
    /// Each table's first element in its buffer.
    pub starts: Vec<usize>,
    /// The shape of each table's elements.
    pub shapes: Vec<Vec<usize>>,
    /// The number of elements in the device's buffer, and in the host's.
    pub sizes: [usize; 2],
}

impl Layout {
    /// Errors call the list of tables `name`. Without a map, feature `i` has table `i`.
    pub fn new(
        (name, specs): (&str, &[TableSpec]),
        feature_table_map: Option<&[i64]>,
        format: Format,
        states: StateSpec,
        packing: Packing,
    ) -> Result<Self> {
        let tables = numbered_tables(name, specs)?;
        let table_of = checked_map(feature_table_map, tables.len(), packing)?;
        let mut layout = Self { tables, table_of, parts: Vec::with_capacity(NUM_PARTS) };
        layout.add_part(specs, format, Extent::PerColumn, packing, |location| location);
        for extent in states.extents.into_iter().filter(|&extent| extent != Extent::None) {
            layout.add_part(specs, Format::F32, extent, packing, |of_weights| match of_weights {
                Location::Host => Location::Host,
                _ if extent == Extent::PerRow => Location::Device,
                Location::Device if !states.prefer_host => Location::Device,
                _ => Location::Managed,
            });
        }
        let total_dim = layout.total_dim();
        ensure!(
            total_dim < 1 << 31,
            "the features' widths must sum to below 2^31, got {total_dim}"
        );
        Ok(layout)
    }

    fn add_part(
        &mut self,
        specs: &[TableSpec],
        format: Format,
        extent: Extent,
        packing: Packing,
        location_for: impl Fn(Location) -> Location,
    ) {
        let locations = specs.iter().map(|spec| location_for(spec.location)).collect();
        let mut part =
            PartLayout { format, locations, starts: Vec::new(), shapes: Vec::new(), sizes: [0; 2] };
        let element_bytes = format.dtype().size();
        for (number, (table, spec)) in self.tables.iter_mut().zip(specs).enumerate() {
            let dim = if extent == Extent::PerRow { 1 } else { spec.dim as usize };
            let row_size = format.row_bytes(dim) / element_bytes;
            let columns = (extent == Extent::PerColumn).then_some(row_size);
            part.shapes.push(iter::once(table.num_rows).chain(columns).collect());

            let (location, region) = (part.locations[number], &mut table.parts[self.parts.len()]);
            if packing == Packing::Separate && location != Location::Cached {
                *region = Region::new(format, dim, Location::Own, number);
                part.starts.push(0);
            } else {
                let end = &mut part.sizes[usize::from(location != Location::Device)];
                *region = Region::new(format, dim, location, *end * element_bytes);
                part.starts.push(*end);
                *end += table.num_rows * row_size;
            }
        }
        self.parts.push(part);
    }

    /// Fails unless every table has the same width, as a lookup without pooling needs.
    pub fn check_one_width(&self, name: &str) -> Result<()> {
        let first = self.tables[0].dim();
        for (number, dim) in self.tables.iter().map(Table::dim).enumerate() {
            ensure!(
                dim == first,
                "Mixed dimension tables only supported for pooling tables. Without pooling, {} must \
                 have the width of the first table, {first}, got {dim}",
                Item(name, number)
            );
        }
        Ok(())
    }

    /// The same tables as the row cache sees them: its keys number the cached tables' rows alone,
    /// and the other tables have the first key -1. Also returns the number of those rows.
    pub fn of_cache(&self) -> (Self, usize) {
        let (mut layout, mut num_rows) = (self.clone(), 0);
        for table in &mut layout.tables {
            let is_cached = table.weights().is_at(Location::Cached);
            table.first_key = if is_cached { num_rows as i64 } else { -1 };
            num_rows += if is_cached { table.num_rows } else { 0 };
        }
        (layout, num_rows)
    }

    /// The words of [`LayoutArgs::descriptors`](super::LayoutArgs::descriptors).
    pub fn descriptors(&self) -> Vec<i64> {
        let all: Vec<_> = self.tables.iter().chain(self.features()).copied().collect();
        bytemuck::cast_slice(&all).to_vec()
    }

    pub fn dim_offsets(&self) -> Vec<i64> {
        let ends = self.features().scan(0, |end, table| {
            *end += table.dim() as i64;
            Some(*end)
        });
        iter::once(0).chain(ends).collect()
    }

    pub fn total_dim(&self) -> usize {
        self.features().map(Table::dim).sum()
    }

    /// How far the keys advance from one feature to the next, at most. If features ever go back to
    /// an earlier table, this is the number of all rows.
    pub fn max_rows_in_turn(&self) -> usize {
        let first_keys = self.features().map(|table| table.first_key as usize);
        let keys: Vec<_> = first_keys.chain([self.num_rows()]).collect();
        let steps = keys.windows(2).map(|pair| pair[1].checked_sub(pair[0]));
        steps.map(|step| step.unwrap_or(self.num_rows())).fold(0, usize::max)
    }

    pub fn max_dim(&self) -> usize {
        self.features().map(Table::dim).fold(0, usize::max)
    }

    pub fn num_rows(&self) -> usize {
        self.tables.iter().map(|table| table.num_rows).sum()
    }

    pub fn is_in_fours(&self) -> bool {
        self.tables.iter().all(|table| table.dim().is_multiple_of(4))
    }

    pub fn features(&self) -> impl Iterator<Item = &Table> {
        self.table_of.iter().map(|&table| &self.tables[table])
    }
}

/// Checks the tables' sizes, and gives them their keys.
fn numbered_tables(name: &str, specs: &[TableSpec]) -> Result<Vec<Table>> {
    ensure!(!specs.is_empty(), "{name} must have at least one table, got none");
    let (mut tables, mut end) = (Vec::with_capacity(specs.len()), 0);
    for (number, &TableSpec { num_rows, dim, .. }) in specs.iter().enumerate() {
        ensure!(
            num_rows >= 0 && (1..=MAX_DIM as i64).contains(&dim),
            "{} must have no negative number of rows and a width from 1 to {MAX_DIM}, got \
             {num_rows} and {dim}",
            Item(name, number)
        );
        tables.push(Table {
            first_key: end as i64,
            num_rows: num_rows as usize,
            ..Table::default()
        });
        end += num_rows as usize;
        ensure!(end <= MAX_ROWS, "{name} must have at most 2^48 rows in all, got {end} or more");
    }
    Ok(tables)
}

/// Separate tables may serve several lookups, of which each reads only some.
fn checked_map(map: Option<&[i64]>, num_tables: usize, packing: Packing) -> Result<Vec<usize>> {
    let Some(map) = map else { return Ok((0..num_tables).collect()) };
    let mut used = map.to_vec();
    used.sort_unstable();
    used.dedup();
    let are_tables = used.iter().all(|table| (0..num_tables as i64).contains(table));
    let fewest = if packing == Packing::Shared { num_tables } else { 1 };
    ensure!(
        are_tables && used.len() >= fewest,
        "Each table must have at least one feature! feature_table_map must hold the numbers from 0 \
         to {}, got {map:?}",
        num_tables - 1
    );
    Ok(map.iter().map(|&table| table as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_fills_its_buffers_in_turn() {
        let specs = [(3, 4, Location::Device), (5, 2, Location::Cached), (7, 1, Location::Device)]
            .map(|(num_rows, dim, location)| TableSpec { num_rows, dim, location });
        let states = StateSpec { extents: [Extent::PerColumn, Extent::PerRow], prefer_host: false };
        let lay_out =
            |map, packing| Layout::new(("specs", &specs), map, Format::Int8, states, packing);
        let layout = lay_out(Some(&[2, 0, 1, 0]), Packing::Shared).unwrap();

        let [weights, first, second] = &layout.parts[..] else { panic!("there are three parts") };
        assert_eq!((&weights.starts[..], weights.sizes), (&[0, 0, 36][..], [99, 50]));
        assert_eq!((&first.starts[..], first.sizes), (&[0, 0, 12][..], [19, 10]));
        assert_eq!((&second.starts[..], second.sizes), (&[0, 3, 8][..], [15, 0]));
        assert_eq!(layout.tables[2].parts.map(|region| region.start), [36, 48, 32]);
        assert_eq!(layout.tables[2].parts.map(|region| region.row_bytes), [9, 4, 4]);
        assert_eq!(layout.dim_offsets(), [0, 1, 5, 7, 11]);

        let (of_cache, num_rows) = layout.of_cache();
        let first_keys: Vec<_> = of_cache.tables.iter().map(|table| table.first_key).collect();
        assert_eq!((first_keys, num_rows), (vec![-1, 0, -1], 5));

        let separate = lay_out(Some(&[2]), Packing::Separate).unwrap();
        let are_own = |table: &Table| table.parts.map(|region| region.is_at(Location::Own));
        assert_eq!(are_own(&separate.tables[1]), [false, true, true]);
        assert_eq!(separate.tables[2].parts.map(|region| region.start), [2; 3]);
        assert_eq!((separate.parts[0].sizes, separate.max_dim()), ([0, 50], 1));
    }
}
