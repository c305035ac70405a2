use serrate::Error;
use serrate::embedding::{self, Eviction, KeyedTable, KeyedTables, OptimType, TablesConfig};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_fails, assert_holds, on_each_device, vectors_on};

on_each_device!(
    ids_get_rows_in_order_and_train,
    a_row_depends_on_the_seed_and_the_id,
    admission_and_a_full_table,
    eviction_starts_an_id_afresh,
    a_saved_state_resumes_and_serves,
    zero_collision_hashing,
);

fn zeros_at_first(dim: i64) -> KeyedTable {
    KeyedTable { init_range: 0.0, ..KeyedTable::new(dim, 0) }
}

fn tables_of(spec: KeyedTable, optimizer: OptimType, device: Device) -> Result<KeyedTables, Error> {
    let mut tables =
        KeyedTables::new(&[spec], &TablesConfig { optimizer, ..Default::default() }, device)?;
    (tables.hyperparameters.learning_rate, tables.hyperparameters.eps) = (1.0, 0.0);
    Ok(tables)
}

/// Each id is a bag, whose gradient is all ones. Returns the output.
fn step(tables: &mut KeyedTables, ids: &[i64], device: Device) -> Result<Tensor, Error> {
    let offsets = Tensor::arange(ids.len() as i64 + 1, (Kind::Int64, device));
    let ids = Tensor::from_slice(ids).to(device);
    tables.admit(&ids, &offsets)?;
    let output = tables.forward(&ids, &offsets, None)?;
    tables.backward(&output.ones_like(), &ids, &offsets, None)?;
    Ok(output)
}

fn ids_of(tables: &KeyedTables, table: usize) -> Result<Vec<i64>, Error> {
    Ok(tables.state(table)?.ids.try_into().unwrap())
}

fn ids_get_rows_in_order_and_train(device: Device) -> Result<(), Error> {
    let specs = [zeros_at_first(1), KeyedTable { padding_id: Some(0), ..zeros_at_first(2) }];
    let config = TablesConfig { feature_table_map: Some(vec![1, 0, 1]), ..Default::default() };
    let mut tables = KeyedTables::new(&specs, &config, device)?;
    tables.hyperparameters.learning_rate = 1.0;
    let (ints, _) = vectors_on(device);
    let (ids, offsets) = (&ints(&[i64::MIN, 0, -1, 0, 7, i64::MIN]), &ints(&[0, 2, 4, 6]));
    tables.admit(ids, offsets)?;
    tables.backward(&Tensor::ones([1, 5], (Kind::Float, device)), ids, offsets, None)?;
    assert_eq!([ids_of(&tables, 0)?, ids_of(&tables, 1)?], [[-1, 0], [i64::MIN, 7]]);

    // Growing keeps the rows.
    let many = Tensor::arange_start(100, 3100, (Kind::Int64, device));
    tables.admit(&many, &ints(&[0, 1000, 2000, 3000]))?;
    assert_eq!(ids_of(&tables, 1)?.len(), 2002);
    assert_holds(&tables.forward(ids, offsets, None)?, &[-2, -2, -2, -3, -3]);
    Ok(())
}

fn a_row_depends_on_the_seed_and_the_id(device: Device) -> Result<(), Error> {
    let first = |seed, ids: &[i64], device| {
        step(&mut tables_of(KeyedTable::new(3, seed), OptimType::Sgd, device)?, ids, device)
    };
    let row = first(5, &[9, 1 << 40], device)?.get(1).to(Device::Cpu);
    assert_eq!(row, first(5, &[1 << 40], Device::Cpu)?.get(0));
    assert_ne!(row, first(6, &[1 << 40], Device::Cpu)?.get(0));
    Ok(())
}

fn admission_and_a_full_table(device: Device) -> Result<(), Error> {
    let spec = KeyedTable { min_count: 2, max_rows: Some(2), ..zeros_at_first(1) };
    let tables = &mut tables_of(spec, OptimType::Sgd, device)?;
    let _ = step(tables, &[1, 2, 2, 3], device)?;
    assert_holds(&tables.state(0)?.candidates, &[1, 1, 0, 3, 1, 0]);
    let _ = step(tables, &[3, 1], device)?;
    assert_eq!((ids_of(tables, 0)?, tables.num_refused(0)?), (vec![2, 3], 1));
    assert_holds(&step(tables, &[1, 2, 3], device)?, &[0, -2, -1]);
    assert_fails(tables.reserve(0, 3), "rows must be at most 2, got 3");
    assert_fails(tables.state(1), "table must be at least 0 and below 1");
    Ok(())
}

fn eviction_starts_an_id_afresh(device: Device) -> Result<(), Error> {
    let tables = &mut tables_of(zeros_at_first(1), OptimType::Adagrad, device)?;
    for ids in [&[1, 2, 3, 4][..], &[3, 4, 4], &[4]] {
        let _ = step(tables, ids, device)?;
    }
    assert_holds(&tables.evict(0, Eviction::UnusedFor(2))?, &[1, 2]);
    assert_holds(&tables.state(0)?.optimizer_states[0], &[2, 6]);
    assert_holds(&tables.evict(0, Eviction::Keep(1))?, &[3]);
    let _ = step(tables, &[3], device)?;
    let state = tables.state(0)?;
    assert_holds(&state.ids, &[4, 3]);
    assert_holds(&state.optimizer_states[0], &[6, 1]);
    assert_holds(&state.last_steps, &[2, 3]);
    Ok(())
}

fn a_saved_state_resumes_and_serves(device: Device) -> Result<(), Error> {
    let new = |min_count| {
        tables_of(KeyedTable { min_count, ..KeyedTable::new(4, 1) }, OptimType::Adam, device)
    };
    let (first, second, server) = (&mut new(2)?, &mut new(2)?, &mut new(1)?);
    let batch = |number: i64| Vec::from_iter((0..200).map(|i| (i * i + number * 31) % 150));
    let _ = step(first, &batch(0), device)?;
    second.reserve(0, 5000)?;
    second.load(0, &first.state(0)?)?;
    second.num_steps = first.num_steps;
    for number in 1..4 {
        assert_eq!(step(first, &batch(number), device)?, step(second, &batch(number), device)?);
    }

    let (mut state, (ints, _)) = (first.state(0)?, vectors_on(device));
    server.assign(0, &ints(&[-5]), &state.weight.narrow(0, 0, 1))?;
    server.assign(0, &state.ids, &state.weight)?;
    assert_holds(&server.evict(0, Eviction::Ids(&[-5, -6]))?, &[-5]);
    let offsets = Tensor::arange(state.ids.size()[0] + 1, (Kind::Int64, device));
    assert_eq!(server.forward(&state.ids, &offsets, None)?, state.weight);
    state.ids = state.ids.zeros_like();
    assert_fails(second.load(0, &state), "ids must be distinct");
    Ok(())
}

fn zero_collision_hashing(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let hash = embedding::murmur_hash3(&ints(&[3]), 0, 0)?;
    assert_eq!(hash.int64_value(&[]), 0x15d5_1867_6c7e_454d);

    let (ids, identities) = (&ints(&[1, 3]), &mut Tensor::full([8, 1], -1, (Kind::Int64, device)));
    let (slots, evicted) = embedding::zero_collision_hash(
        ids, identities, 4, None, None, None, false, None, -1, 0, -1, -1, None, None,
    )?;
    assert_holds(&slots, &[5, 6]);
    assert_holds(&evicted, &[]);
    let found =
        embedding::zero_collision_hash_readonly(ids, identities, 1, None, None, true, -1, -1);
    assert_holds(&found?, &[5, -1]);
    Ok(())
}
