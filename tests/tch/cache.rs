use serrate::{Error, embedding};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_holds, lock_generator, on_each_device, vectors_on};

on_each_device!(rows, lru, lfu, lookups, rows_out_of_range, rounding);

const NUM_ROWS: i64 = 6;

/// One set, in front of one table whose row `i` is `[2 * i, 2 * i + 1]`.
struct Cache {
    table: Tensor,
    /// The first rows, the feature of each row, and the offsets of the weights and of the dims.
    layout: [Tensor; 4],
    state: Tensor,
    cached: Tensor,
    stamps: Tensor,
}

impl Cache {
    fn new(table_kind: Kind, device: Device) -> Self {
        let (ints, _) = vectors_on(device);
        Self {
            table: Tensor::arange(2 * NUM_ROWS, (table_kind, device)),
            layout: [
                ints(&[0, NUM_ROWS]),
                ints(&[0; NUM_ROWS as usize]),
                ints(&[0]),
                ints(&[0, 2]),
            ],
            state: Tensor::full([1, 32], -1, (Kind::Int64, device)),
            cached: Tensor::zeros([32, 2], (Kind::Float, device)),
            stamps: Tensor::zeros([1, 32], (Kind::Int64, device)),
        }
    }

    fn populate(
        &mut self,
        rows: &Tensor,
        stats: Option<&mut Tensor>,
        locks: Option<&mut Tensor>,
    ) -> Result<(), Error> {
        let Self { table, layout: [first_rows, features, starts, dims], state, cached, stamps } =
            self;
        embedding::lru_cache_populate(
            table, first_rows, features, starts, dims, rows, state, cached, 7, stamps, false,
            stats, locks,
        )
    }

    fn populate_by_count(&mut self, rows: &Tensor, counts: &mut Tensor) -> Result<(), Error> {
        let Self { table, layout: [first_rows, features, starts, dims], state, cached, .. } = self;
        embedding::lfu_cache_populate(
            table, first_rows, features, starts, dims, rows, state, cached, counts, false,
        )
    }

    fn flush(&mut self, is_stochastic: bool) -> Result<(), Error> {
        let Self { table, layout: [first_rows, features, starts, dims], state, cached, .. } = self;
        embedding::lxu_cache_flush(
            table,
            first_rows,
            features,
            starts,
            dims,
            state,
            cached,
            is_stochastic,
        )
    }
}

/// Of the first ways.
fn front(ways: &Tensor, len: i64) -> Tensor {
    ways.flatten(0, -1).narrow(0, 0, len)
}

fn rows(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (first_rows, ids) = (ints(&[0, 4, 9]), ints(&[3, -1, 2]));
    let rows = embedding::linearize_cache_indices(&first_rows, &ids, &ints(&[0, 2, 3]), None, 0)?;
    assert_holds(&rows, &[3, 9, 6]);
    let (offsets, first_bags) = (ints(&[10, 12, 13]), ints(&[0, 0, 2]));
    let rows =
        embedding::linearize_cache_indices(&first_rows, &ids, &offsets, Some(&first_bags), 10)?;
    assert_holds(&rows, &[7, 9, 6]);

    let state = Tensor::full([5, 32], 77, (Kind::Int64, device));
    let location = embedding::lxu_cache_lookup(&ints(&[77]), &state, -1, None, None)?;
    assert_eq!(location.int64_value(&[0]), 32 * embedding::lxu_cache_slot(77, 5)?);
    let error = embedding::lxu_cache_slot(77, 0).unwrap_err();
    assert_eq!(error.to_string(), "lxu_cache_slot: num_sets must be positive, got 0");
    Ok(())
}

fn lru(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let mut cache = Cache::new(Kind::Float, device);
    let mut stats = Tensor::zeros([6], (Kind::Int, device));
    let mut locks = Tensor::zeros([1, 32], (Kind::Int, device));
    cache.populate(&ints(&[5, 2, 5]), Some(&mut stats), Some(&mut locks))?;
    assert_holds(&front(&cache.state, 3), &[2, 5, -1]);
    assert_holds(&front(&cache.cached, 6), &[4, 5, 10, 11, 0, 0]);
    assert_holds(&front(&cache.stamps, 3), &[7, 7, 0]);
    assert_holds(&stats, &[1, 3, 2, 2, 0, 0]);

    embedding::lxu_cache_locking_counter_decrement(&mut locks, &ints(&[1, 1]))?;
    assert_holds(&front(&locks, 3), &[1, 0, 0]);

    let Cache { state, stamps, .. } = &mut cache;
    let (sets, rows) = embedding::lru_cache_find_uncached(
        &ints(&[5, 4]),
        &ints(&[2]),
        NUM_ROWS,
        state,
        8,
        stamps,
    )?;
    assert_holds(&sets, &[0, 1]);
    assert_holds(&rows, &[4, 5]);
    assert_holds(&front(stamps, 2), &[7, 8]);

    cache.cached *= -1;
    cache.flush(false)?;
    assert_holds(&cache.table, &[0, 1, 2, 3, -4, -5, 6, 7, 8, 9, -10, -11]);
    Ok(())
}

fn lfu(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (mut cache, mut counts) = (Cache::new(Kind::Float, device), ints(&[0; 7]));
    cache.populate_by_count(&ints(&[5, 2, 5, 1 << 40]), &mut counts)?;
    assert_holds(&counts, &[0, 0, 1, 0, 0, 2, 1]);
    assert_holds(&front(&cache.state, 3), &[5, 2, -1]);
    assert_holds(&front(&cache.cached, 4), &[10, 11, 4, 5]);
    Ok(())
}

fn lookups(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let state = &Tensor::arange_start(10, 42, (Kind::Int64, device)).view([1, 32]);
    let (rows, two) = (&ints(&[11, 3, 10, 12]), &ints(&[2]));
    let mut stats = Tensor::zeros([6], (Kind::Int, device));
    let locations = embedding::lxu_cache_lookup(rows, state, 12, Some(&mut stats), None)?;
    assert_eq!(locations, ints(&[1, -1, 0, -1]).to_kind(Kind::Int));
    assert_holds(&stats, &[0, 0, 0, 0, 0, 1]);

    assert_holds(&embedding::lxu_cache_lookup(rows, state, 12, None, Some(two))?, &[1, -1, -1, -1]);
    let mut locations = locations.full_like(9);
    embedding::lxu_cache_lookup_out(rows, state, 12, None, Some(two), &mut locations)?;
    assert_holds(&locations, &[1, -1, 9, 9]);

    let error = embedding::lxu_cache_lookup(rows, state, 12, Some(&mut stats), Some(two));
    assert!(error.unwrap_err().to_string().ends_with("cannot go with num_uniq_cache_indices"));
    Ok(())
}

/// In their low bits, they are valid rows.
fn rows_out_of_range(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let items = [2, 2 + (1 << 20), 2, 3 - (1 << 20)];
    for kind in [Kind::Int, Kind::Int64] {
        let (mut cache, rows) = (Cache::new(Kind::Float, device), ints(&items).to_kind(kind));
        cache.populate(&rows, None, None)?;
        assert_holds(&front(&cache.state, 2), &[2, -1]);
        assert_eq!(rows.to_kind(Kind::Int64), ints(&items));
    }
    Ok(())
}

fn rounding(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let _generator = lock_generator();
    let mut cache = Cache::new(Kind::BFloat16, device);
    cache.populate(&ints(&[0]), None, None)?;
    // A quarter of the way from 256 to the next bfloat16.
    let _ = cache.cached.fill_(256.5);
    let mut draws = |is_stochastic| {
        tch::manual_seed(1);
        let draw = |_| cache.flush(is_stochastic).map(|()| cache.table.int64_value(&[0]));
        (0..200).map(draw).collect::<Result<Vec<_>, _>>()
    };
    assert_eq!(draws(false)?, [256; 200]);
    let at_random = draws(true)?;
    assert_eq!(draws(true)?, at_random);
    let num_rounded_up = at_random.iter().filter(|&&value| value == 258).count();
    assert!((25..75).contains(&num_rounded_up), "{num_rounded_up} of 200");
    Ok(())
}
