//! Moves rows on the CPU. A task makes consecutive moves, for one part.

use multiversion::multiversion;

use super::{Part, Store};
use crate::embedding::batch::NO_ROW;
use crate::embedding::cache::Exchanges;
use crate::embedding::cache::tags::Tags;
use crate::embedding::tables::{Location, Noise, Region};
use crate::error::Result;
use crate::list;
use crate::torch::parallel;

struct Move {
    location: usize,
    /// A negative number is no row.
    leaving: i64,
    arriving: i64,
}

/// A row in its table, which is inside its buffer and fits the cache.
#[derive(Clone, Copy)]
struct TableRow {
    table: Region,
    index: usize,
}

pub fn write_back(store: &Store, tags: &Tags) -> Result<()> {
    let held = tags.rows().elements::<i64>().iter().enumerate().filter(|&(_, &row)| row >= 0);
    let moves = held.map(|(location, &leaving)| Move { location, leaving, arriving: NO_ROW });
    apply(store, &list::collect(moves)?, || Ok(()))
}

pub(super) fn exchange(
    store: &Store,
    exchanges: &Exchanges,
    commit: impl Fn() -> Result<()>,
) -> Result<()> {
    let moves = exchanges.on_cpu().map(|(location, arriving, leaving)| Move {
        location,
        leaving,
        arriving,
    });
    apply(store, &list::collect(moves)?, commit)
}

fn apply(store: &Store, moves: &[Move], commit: impl Fn() -> Result<()>) -> Result<()> {
    let seed = store.seed.map(|seed| seed.elements::<i64>()[0].cast_unsigned());
    let rows = store.parts.iter().map(|part| find_rows(store, part, moves));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    commit()?;
    for (part, rows) in store.parts.iter().zip(rows) {
        let task_len =
            parallel::task_len(moves.len(), 2 * part.cache.matrix.format.row_bytes(store.width));
        parallel::for_each(moves.chunks(task_len).zip(rows.chunks(task_len)), |(moves, rows)| {
            copy_rows(part, moves, rows, store.width, seed);
        });
    }
    Ok(())
}

/// Finds both rows of each move first, so that no argument is read while rows are written.
fn find_rows(store: &Store, part: &Part, moves: &[Move]) -> Result<Vec<[Option<TableRow>; 2]>> {
    let directory = &store.directory;
    let (features, starts) = (directory.features.elements::<i32>(), part.starts.indices()?);
    let (first_rows, dim_offsets) =
        (directory.first_rows.indices()?, directory.dim_offsets.indices()?);
    let row_of = |row: i64| {
        let feature = *features.get(row as usize)? as usize;
        let start = *starts.get(feature)? as usize;
        let dim = dim_offsets[feature + 1].wrapping_sub(dim_offsets[feature]) as usize;
        let index = row.wrapping_sub(first_rows[feature]) as usize;
        let start = start.checked_mul(part.format.dtype().size())?;
        let is_sane = (1..=store.width).contains(&dim)
            && start <= part.tables.buffers.device.num_bytes
            && index <= row as usize;
        let table = is_sane.then(|| Region::new(part.format, dim, Location::Device, start))?;
        part.tables.locate(&table, index).and(Some(TableRow { table, index }))
    };
    list::of(moves.iter().map(|each| [row_of(each.leaving), row_of(each.arriving)]))
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn copy_rows(
    part: &Part,
    moves: &[Move],
    rows: &[[Option<TableRow>; 2]],
    width: usize,
    seed: Option<u64>,
) {
    let (Part { tables, format, cache, .. }, mut buffer) = (part, vec![0.0; width]);
    for (each, &[leaving, arriving]) in moves.iter().zip(rows) {
        let cached = |dim| cache.locate(each.location, dim).expect("it fits");
        let stored = |row: TableRow| tables.locate(&row.table, row.index).expect("it fits");
        // SAFETY: all rows are inside their buffers, and only this move has these. One is borrowed
        // at a time.
        unsafe {
            if let Some(row) = leaving {
                let values = &mut buffer[..row.table.dim.into()];
                let noise = seed.map(|seed| Noise::of(seed, each.leaving.cast_unsigned()));
                cache.matrix.format.load(&*cached(values.len()), values);
                format.store(values, noise, &mut *stored(row));
            }
            if let Some(row) = arriving {
                let values = &mut buffer[..row.table.dim.into()];
                format.load(&*stored(row), values);
                cache.matrix.format.store(values, None, &mut *cached(row.table.dim.into()));
            } else if each.arriving >= 0 {
                // A row that is in no table is zeros, as it is to a lookup.
                (*cached(width)).fill(0);
            }
        }
    }
}
