//! The moves on the CPU. A task is a stretch of them, for one part.

use multiversion::multiversion;

use super::{Part, Store};
use crate::common::list;
use crate::embedding::backward::{Noise, Place, store_row};
use crate::embedding::cache::assign::Exchanges;
use crate::embedding::cache::tags::{NO_ROW, Tags};
use crate::error::Result;
use crate::torch::parallel;

struct Move {
    location: usize,
    /// A negative number is no row.
    leaving: i64,
    arriving: i64,
}

/// A row in its table, which is inside its buffer and fits the cache.
#[derive(Clone, Copy)]
struct Home {
    table: Place,
    index: usize,
    dim: usize,
}

pub fn write_back(store: &Store, tags: &Tags) -> Result<()> {
    let held = tags.rows().elements::<i64>().iter().enumerate().filter(|&(_, &row)| row >= 0);
    let moves = held.map(|(location, &leaving)| Move { location, leaving, arriving: NO_ROW });
    apply(store, &list::collect(moves)?, || Ok(()))
}

pub fn exchange(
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
    let homes = store.parts.iter().map(|part| homes(store, part, moves));
    let homes = homes.collect::<Result<Vec<_>>>()?;
    commit()?;
    for (part, homes) in store.parts.iter().zip(homes) {
        let task_len =
            parallel::task_len(moves.len(), 2 * part.cache.format.row_bytes(store.width));
        parallel::for_each(moves.chunks(task_len).zip(homes.chunks(task_len)), |(moves, homes)| {
            copy_rows(part, moves, homes, store.width, seed);
        });
    }
    Ok(())
}

/// Of each move's two rows. They are found first, so that no argument is read while rows are written.
fn homes(store: &Store, part: &Part, moves: &[Move]) -> Result<Vec<[Option<Home>; 2]>> {
    let directory = &store.directory;
    let (features, starts) = (directory.features.elements::<i32>(), part.starts.indices()?);
    let (first_rows, dim_offsets) =
        (directory.first_rows.indices()?, directory.dim_offsets.indices()?);
    let home_of = |row: i64| {
        let feature = *features.get(row as usize)? as usize;
        let start = *starts.get(feature)? as usize;
        let dim = dim_offsets[feature + 1].wrapping_sub(dim_offsets[feature]) as usize;
        let index = row.wrapping_sub(first_rows[feature]) as usize;
        let is_sane =
            (1..=store.width).contains(&dim) && start <= part.tables.len() && index <= row as usize;
        let home = is_sane.then_some(Home { table: Place::at(start), index, dim })?;
        part.tables.locate(home.table, index, dim).and(Some(home))
    };
    list::of(moves.iter().map(|each| [home_of(each.leaving), home_of(each.arriving)]))
}

#[multiversion(targets("x86_64+avx2+f16c+fma"))]
fn copy_rows(
    part: &Part,
    moves: &[Move],
    homes: &[[Option<Home>; 2]],
    width: usize,
    seed: Option<u64>,
) {
    let Part { tables, cache, .. } = part;
    let mut buffer = vec![0.0; width];
    for (each, &[leaving, arriving]) in moves.iter().zip(homes) {
        let cached = |dim| cache.locate(Place::at(each.location * width), 0, dim).expect("it fits");
        let stored = |home: Home| tables.locate(home.table, home.index, home.dim).expect("it fits");
        // SAFETY: all rows are inside their buffers, and only this move has these. One is borrowed
        // at a time.
        unsafe {
            if let Some(home) = leaving {
                let values = &mut buffer[..home.dim];
                let noise = seed.map(|seed| Noise::of(seed, each.leaving.cast_unsigned()));
                cache.format.decode(&*cached(home.dim), values);
                store_row(values, tables.format, noise, &mut *stored(home));
            }
            if let Some(home) = arriving {
                let values = &mut buffer[..home.dim];
                tables.format.decode(&*stored(home), values);
                store_row(values, cache.format, None, &mut *cached(home.dim));
            } else if each.arriving >= 0 {
                // A row without a home is zeros, as it is to a lookup.
                (*cached(width)).fill(0);
            }
        }
    }
}
