use std::io::Cursor;

use serrate::Error;
use serrate::embedding::{DenseTables, OptimType, PoolingMode, TablesConfig};
use tch::nn::{Adam, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};

use crate::support::{
    assert_fails, assert_holds, bags, fill, flat, lock_generator, on_each_device, pattern,
    vectors_on,
};

on_each_device!(
    against_autograd,
    first_values,
    gradients_accumulate,
    frozen_variable,
    optimizer_steps,
    checkpoints,
    without_autograd,
    two_under_one_path,
    changed_variable,
    nothing_to_look_up,
    faults,
    bad_gradients,
    refusals,
);

fn tables_in(
    store: &VarStore,
    sizes: &[[i64; 2]],
    config: &TablesConfig,
) -> Result<DenseTables, Error> {
    let _generator = lock_generator();
    DenseTables::new(&store.root(), sizes, config)
}

/// Makes one table that holds `[[0, 1], [2, 3], [4, 5]]`.
fn counting(store: &VarStore) -> Result<DenseTables, Error> {
    let tables = tables_in(store, &[[3, 2]], &TablesConfig::default())?;
    tables.weights()[0].copy_(&Tensor::arange(6, (Kind::Float, store.device())).view([3, 2]));
    Ok(tables)
}

/// Looks up one bag, and passes its output back as its gradient.
fn round_trip(tables: &DenseTables, ids: &[i64]) -> Result<Tensor, Error> {
    let (ints, _) = vectors_on(tables.weights()[0].device());
    let (ids, offsets) = (&ints(ids), &ints(&[0, ids.len() as i64]));
    let output = tables.forward(ids, offsets, None)?;
    tables.backward(&output, ids, offsets, None)?;
    Ok(output)
}

fn gradient_in(store: &VarStore) -> Tensor {
    store.variables()["weights"].grad()
}

/// Looks up each feature's table with tch's own ops.
fn reference(
    features: &[&Tensor],
    mode: PoolingMode,
    (ids, offsets): (&Tensor, &Tensor),
    factors: Option<&Tensor>,
) -> Tensor {
    let batch_size = (offsets.size()[0] - 1) / features.len() as i64;
    let look_up = |(feature, table): (i64, &&Tensor)| {
        let offsets = offsets.narrow(0, feature * batch_size, batch_size + 1);
        let [start, end] = [0, batch_size].map(|bag| offsets.int64_value(&[bag]));
        let cut = |all: &Tensor| all.slice(0, start, end, 1);
        let (ids, offsets, factors) = (&cut(ids), &(offsets - start), factors.map(cut));
        let code = match mode {
            PoolingMode::Sum => 0,
            PoolingMode::Mean => 1,
            PoolingMode::None => return Tensor::embedding(table, ids, -1, false, false),
        };
        Tensor::embedding_bag(table, ids, offsets, false, code, false, factors, true).0
    };
    let outputs: Vec<_> = (0..).zip(features).map(look_up).collect();
    Tensor::cat(&outputs, if mode == PoolingMode::None { 0 } else { 1 })
}

fn against_autograd(device: Device) -> Result<(), Error> {
    use Kind::{BFloat16, Float, Half};
    use PoolingMode::{Mean, Sum};
    let lookups = [(Sum, false), (Sum, true), (Mean, false), (PoolingMode::None, false)];
    let kinds = [(Float, Float), (Half, Float), (Half, Half), (BFloat16, BFloat16)];
    let layouts = [([4, 8], vec![0, 1]), ([3, 5], vec![1, 0, 1]), ([4, 4], vec![1, 1, 0])];
    for (pooling_mode, is_weighted) in lookups {
        for ((weights_kind, output_kind), (dims, map)) in
            kinds.into_iter().flat_map(|kinds| layouts.iter().map(move |layout| (kinds, layout)))
        {
            let dims = if pooling_mode == PoolingMode::None { [dims[0]; 2] } else { *dims };
            let config = TablesConfig {
                feature_table_map: Some(map.clone()),
                pooling_mode,
                weights_kind,
                output_kind,
                ..Default::default()
            };
            let store = VarStore::new(device);
            let tables = tables_in(&store, &[[5, dims[0]], [7, dims[1]]], &config)?;
            let copies = fill(tables.weights());
            let (ids, offsets) = &bags(4 * map.len() as i64, device);
            let factors = is_weighted.then(|| pattern(&ids.size(), 3, device));
            let leaf = factors.as_ref().map(|factors| factors.copy().set_requires_grad(true));

            let features: Vec<_> = map.iter().map(|&table| &copies[table]).collect();
            let expected = reference(&features, pooling_mode, (ids, offsets), leaf.as_ref());
            let gradient = pattern(&expected.size(), 4, device);
            (&expected * &gradient).sum(None).backward();

            // The sums are exact in float32, so both sides round the same number once.
            let output = tables.forward(ids, offsets, factors.as_ref())?;
            assert_eq!((output.kind(), output), (output_kind, expected.to_kind(output_kind)));
            let gradient = &gradient.to_kind(output_kind);
            tables.backward(gradient, ids, offsets, factors.as_ref())?;
            let expected = flat(copies.iter().map(Tensor::grad)).to_kind(weights_kind);
            assert_eq!(gradient_in(&store).kind(), weights_kind);
            assert_eq!(gradient_in(&store), expected, "{config:?}");
            if let Some(leaf) = leaf {
                let actual = tables.per_sample_weights_gradient(gradient, ids, offsets)?;
                assert_eq!(actual, leaf.grad(), "{config:?}");
            }
        }
    }
    Ok(())
}

fn first_values(device: Device) -> Result<(), Error> {
    // The config decides the kind, whatever the store's is.
    let mut store = VarStore::new(device);
    store.set_kind(Kind::Half);
    let table = &tables_in(&store, &[[100, 100]], &TablesConfig::default())?.weights()[0];
    assert_eq!(table.kind(), Kind::Float);
    assert_ne!(table, &table.to_kind(Kind::Half).to_kind(Kind::Float));
    // The bound is ten standard errors.
    let (mean, spread) = (table.mean(None).double_value(&[]), table.std(true).double_value(&[]));
    assert!(mean.abs() < 0.1 && (spread - 1.0).abs() < 0.1, "{mean} and {spread}");
    Ok(())
}

fn gradients_accumulate(device: Device) -> Result<(), Error> {
    let store = VarStore::new(device);
    let tables = counting(&store)?;
    assert_holds(&round_trip(&tables, &[0, 2])?, &[4, 6]);
    assert_holds(&gradient_in(&store), &[4, 6, 0, 0, 4, 6]);
    assert_holds(&round_trip(&tables, &[2, 2])?, &[8, 10]);
    assert_holds(&gradient_in(&store), &[4, 6, 0, 0, 20, 26]);
    assert_holds(&tables.weights()[0], &[0, 1, 2, 3, 4, 5]);
    Ok(())
}

fn frozen_variable(device: Device) -> Result<(), Error> {
    let mut store = VarStore::new(device);
    let tables = counting(&store)?;
    store.freeze();
    assert_holds(&round_trip(&tables, &[2])?, &[4, 5]);
    assert!(!gradient_in(&store).defined());
    store.unfreeze();
    assert_holds(&round_trip(&tables, &[1])?, &[2, 3]);
    assert_holds(&gradient_in(&store), &[0, 0, 2, 3, 0, 0]);
    Ok(())
}

fn optimizer_steps(device: Device) -> Result<(), Error> {
    let (ours, theirs) = (VarStore::new(device), VarStore::new(device));
    let tables = tables_in(&ours, &[[6, 3]], &TablesConfig::default())?;
    let copy = theirs.root().var_copy("table", &fill(tables.weights())[0]);
    let [mut optimizer, mut their_optimizer] =
        [&ours, &theirs].map(|store| Adam::default().build(store, 0.1).unwrap());
    for batch_size in 3..6 {
        let (ids, offsets) = &bags(batch_size, device);
        let factors = pattern(&[batch_size, 3], batch_size, device);
        let output = tables.forward(ids, offsets, None)?.set_requires_grad(true);
        optimizer.zero_grad();
        (&output * &factors).sum(None).backward();
        tables.backward(&output.grad(), ids, offsets, None)?;
        optimizer.step();

        let expected = reference(&[&copy], PoolingMode::Sum, (ids, offsets), None);
        their_optimizer.backward_step(&(expected * factors).sum(None));
        assert_eq!(tables.weights()[0], copy);
    }
    assert_ne!(copy, pattern(&[6, 3], 0, device));
    Ok(())
}

fn checkpoints(device: Device) -> Result<(), Error> {
    let (saved, mut bytes) = (VarStore::new(device), Vec::new());
    counting(&saved)?;
    saved.save_to_stream(&mut bytes).unwrap();

    let mut loaded = VarStore::new(device);
    let tables = tables_in(&loaded, &[[3, 2]], &TablesConfig::default())?;
    loaded.load_from_stream(Cursor::new(&bytes)).unwrap();
    assert_holds(&round_trip(&tables, &[0, 2])?, &[4, 6]);
    assert_holds(&gradient_in(&loaded), &[4, 6, 0, 0, 4, 6]);

    // tch gives a variable the kind that the checkpoint has.
    let mut narrow = VarStore::new(device);
    let config = TablesConfig { weights_kind: Kind::Half, ..Default::default() };
    let tables = tables_in(&narrow, &[[3, 2]], &config)?;
    narrow.load_from_stream(Cursor::new(&bytes)).unwrap();
    assert_fails(round_trip(&tables, &[2]), "the variable must stay Half");
    narrow.half();
    assert_holds(&round_trip(&tables, &[2])?, &[4, 5]);
    Ok(())
}

fn without_autograd(device: Device) -> Result<(), Error> {
    let _no_grad = tch::no_grad_guard();
    let store = VarStore::new(device);
    let output = round_trip(&counting(&store)?, &[1])?;
    assert_holds(&output, &[2, 3]);
    assert_holds(&gradient_in(&store), &[0, 0, 2, 3, 0, 0]);
    assert!(!output.requires_grad() && !store.variables()["weights"].square().requires_grad());
    Ok(())
}

fn two_under_one_path(device: Device) -> Result<(), Error> {
    let store = VarStore::new(device);
    let (first, second) = (counting(&store)?, counting(&store)?);
    let _ = second.weights()[0].fill_(7);
    assert_holds(&round_trip(&first, &[2])?, &[4, 5]);
    assert_holds(&round_trip(&second, &[0])?, &[7, 7]);
    let gradients = flat(store.trainable_variables().iter().map(Tensor::grad));
    assert_holds(&gradients, &[0, 0, 0, 0, 4, 5, 7, 7, 0, 0, 0, 0]);
    assert_eq!(store.len(), 2);
    Ok(())
}

fn changed_variable(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (ids, offsets, gradient) = (&ints(&[1]), &ints(&[0, 1]), &floats(&[1, 1]).view([1, 2]));
    let mut changes: Vec<fn(&mut VarStore)> =
        vec![VarStore::half, VarStore::double, |store| store.set_kind(Kind::BFloat16)];
    if device.is_cuda() {
        changes.push(|store| store.set_device(Device::Cpu));
    }
    for change in changes {
        let mut store = VarStore::new(device);
        let tables = counting(&store)?;
        change(&mut store);
        let words = &format!("the variable must stay Float on {device:?}, got");
        assert_fails(tables.forward(ids, offsets, None), words);
        assert_fails(tables.backward(gradient, ids, offsets, None), words);
        assert_fails(tables.per_sample_weights_gradient(gradient, ids, offsets), words);

        store.float();
        store.set_device(device);
        assert_holds(&round_trip(&tables, &[1])?, &[2, 3]);
        assert_holds(&gradient_in(&store), &[0, 0, 2, 3, 0, 0]);
    }
    Ok(())
}

fn nothing_to_look_up(device: Device) -> Result<(), Error> {
    for num_rows in [0, 2] {
        let store = VarStore::new(device);
        let tables = tables_in(&store, &[[num_rows, 2]], &TablesConfig::default())?;
        assert_holds(&round_trip(&tables, &[])?, &[0, 0]);
        assert_holds(&round_trip(&tables, &[-1])?, &[0, 0]);
        assert_holds(&gradient_in(&store), &vec![0; 2 * num_rows as usize]);
    }
    Ok(())
}

fn faults(device: Device) -> Result<(), Error> {
    let store = VarStore::new(device);
    let tables = counting(&store)?;
    assert_holds(&round_trip(&tables, &[1, 7])?, &[2, 3]);
    assert_holds(&gradient_in(&store), &[0, 0, 2, 3, 0, 0]);
    assert_eq!(tables.num_faults(), 1);

    let config = TablesConfig { faults_are_fatal: true, ..Default::default() };
    assert_fails(round_trip(&tables_in(&store, &[[3, 2]], &config)?, &[1, 7]), "indices[1] is 7");
    Ok(())
}

fn bad_gradients(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let store = VarStore::new(device);
    let tables = counting(&store)?;
    let (ids, offsets) = (&ints(&[1]), &ints(&[0, 1]));
    let refuses = |gradient: Tensor, words| {
        assert_fails(tables.backward(&gradient, ids, offsets, None), words);
        assert_fails(tables.per_sample_weights_gradient(&gradient, ids, offsets), words);
    };
    refuses(floats(&[1, 1]), "grad_output must have shape [1, 2], got [2]");
    refuses(ints(&[1, 1]).view([1, 2]), "grad_output must be float32 or");
    refuses(tables.forward(ids, offsets, None)?.grad(), "got an undefined one");
    if device.is_cuda() {
        refuses(floats(&[1, 1]).view([1, 2]).to(Device::Cpu), "grad_output must be on");
    }
    assert!(!gradient_in(&store).defined());
    Ok(())
}

fn refusals(device: Device) -> Result<(), Error> {
    let store = VarStore::new(device);
    let refuses = |sizes: &[_], change: fn(&mut TablesConfig), words| {
        let mut config = TablesConfig::default();
        change(&mut config);
        assert_fails(tables_in(&store, sizes, &config), words);
    };
    refuses(&[], |_| (), "at least one table");
    refuses(&[[-1, 1]], |_| (), "sizes[0] must have no negative number of rows");
    refuses(&[[1, 1], [1, 2]], |c| c.pooling_mode = PoolingMode::None, "of the first table, 1");
    refuses(&[[1, 1]], |c| c.optimizer = OptimType::Adam, "no fused optimizer, got Adam");
    refuses(&[[1, 1]], |c| c.weights_kind = Kind::Uint8, "Float, Half or BFloat16, got Uint8");
    refuses(&[[1, 1]], |c| c.weights_kind = Kind::Double, "Float, Half or BFloat16, got Double");
    let error = tables_in(&store, &[[1 << 48, 16]], &TablesConfig::default()).unwrap_err();
    assert!(error.is_out_of_memory(), "{error}");
    assert!(store.is_empty());
    Ok(())
}
