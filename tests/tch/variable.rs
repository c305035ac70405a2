use serrate::Error;
use serrate::embedding::{DenseTables, Offsets, PoolingMode, Tables, TablesConfig};
use tch::nn::VarStore;
use tch::{Device, Tensor};

use crate::support::{
    assert_fails, assert_holds, bags, fill, flat, lock_generator, on_each_device, pattern,
    vectors_on,
};

on_each_device!(a_step, against_reference, no_samples, faults, refusals);

/// Makes both kinds of tables. The fused ones learn at the rate 1.
fn both(
    store: &VarStore,
    sizes: &[[i64; 2]],
    config: &TablesConfig,
) -> Result<(Tables, DenseTables), Error> {
    let _generator = lock_generator();
    let mut fused = Tables::new(sizes, config, store.device())?;
    fused.hyperparameters.learning_rate = 1.0;
    Ok((fused, DenseTables::new(&store.root(), sizes, config)?))
}

fn a_step(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let mut tables = Tables::new(&[[2, 1], [2, 2]], &TablesConfig::default(), device)?;
    tables.hyperparameters.learning_rate = 1.0;
    tables.weights()[0].copy_(&floats(&[1, 2]).view([2, 1]));
    tables.weights()[1].copy_(&floats(&[10, 20, 30, 40]).view([2, 2]));
    let (ids, offsets) = (&ints(&[0, 1, 0, 1, 1]), &ints(&[0, 1, 2, 4, 5]));
    let batch_sizes = [vec![1, 2], vec![1, 0]];
    let offsets = Offsets::variable(offsets, &batch_sizes);

    assert_holds(&tables.forward(ids, offsets, None)?, &[1, 30, 40, 2, 3]);
    tables.backward(&floats(&[1, 2, 3, 4, 5]), ids, offsets, None)?;
    assert_holds(&flat(tables.weights()), &[-5, -7, 10, 20, 28, 37]);
    Ok(())
}

/// Pools one bag at a time.
fn reference(
    features: &[&Tensor],
    mode: PoolingMode,
    (ids, offsets, factors): (&Tensor, &Tensor, &Tensor),
    batch_sizes: &[Vec<i64>],
) -> Tensor {
    let mut of_ranks: Vec<_> = batch_sizes[0].iter().map(|_| Vec::new()).collect();
    let mut all_bags = 0..;
    for (table, sizes) in features.iter().zip(batch_sizes) {
        for (outputs, &size) in of_ranks.iter_mut().zip(sizes) {
            for bag in all_bags.by_ref().take(size as usize) {
                let [start, end] = [bag, bag + 1].map(|bag| offsets.int64_value(&[bag]));
                let rows = table.index_select(0, &ids.slice(0, start, end, 1));
                let rows = rows * factors.slice(0, start, end, 1).unsqueeze(1);
                let divisor = if mode == PoolingMode::Mean { (end - start).max(1) } else { 1 };
                outputs.push(rows.sum_dim_intlist(0, false, None) / divisor);
            }
        }
    }
    flat(of_ranks.into_iter().flatten())
}

fn against_reference(device: Device) -> Result<(), Error> {
    use PoolingMode::{Mean, Sum};
    let all_batch_sizes = [
        [vec![3], vec![1], vec![4]],
        [vec![2, 1, 3], vec![1, 4, 2], vec![3, 3, 1]],
        // The first segment, the last one, a whole rank and a whole feature are empty.
        [vec![0, 0, 2, 3], vec![4, 0, 1, 0], vec![0, 0, 0, 0]],
    ];
    let map = [1, 0, 1];
    for (pooling_mode, is_weighted) in [(Sum, false), (Sum, true), (Mean, false), (Mean, true)] {
        for (batch_sizes, dims) in all_batch_sizes.iter().flat_map(|b| [(b, [4, 8]), (b, [3, 5])]) {
            let feature_table_map = Some(map.to_vec());
            let config = TablesConfig { feature_table_map, pooling_mode, ..Default::default() };
            let store = VarStore::new(device);
            let (mut fused, dense) = both(&store, &[[5, dims[0]], [7, dims[1]]], &config)?;
            let (copies, _) = (fill(fused.weights()), fill(dense.weights()));
            let (ids, offsets) = &bags(batch_sizes.iter().flatten().sum(), device);
            let values = pattern(&ids.size(), 3, device);
            let factors = is_weighted.then_some(&values);
            let leaf = factors.map_or(values.ones_like(), Tensor::copy).set_requires_grad(true);

            let features = map.map(|table| &copies[table]);
            let expected = reference(&features, pooling_mode, (ids, offsets, &leaf), batch_sizes);
            let gradient = &pattern(&expected.size(), 4, device);
            (&expected * gradient).sum(None).backward();
            let of_tables = flat(copies.iter().map(Tensor::grad));

            let offsets = Offsets::variable(offsets, batch_sizes);
            assert_eq!(fused.forward(ids, offsets, factors)?, expected);
            assert_eq!(dense.forward(ids, offsets, factors)?, expected);
            assert_eq!(fused.per_sample_weights_gradient(gradient, ids, offsets)?, leaf.grad());
            assert_eq!(dense.per_sample_weights_gradient(gradient, ids, offsets)?, leaf.grad());
            fused.backward(gradient, ids, offsets, factors)?;
            dense.backward(gradient, ids, offsets, factors)?;
            assert_eq!(store.variables()["weights"].grad(), of_tables);
            assert_eq!(flat(fused.weights()), flat(copies) - of_tables);
        }
    }
    Ok(())
}

fn no_samples(device: Device) -> Result<(), Error> {
    let store = VarStore::new(device);
    let (mut fused, dense) = both(&store, &[[1, 2]], &TablesConfig::default())?;
    let ((ids, offsets), batch_sizes) = (&bags(0, device), [vec![0, 0]]);
    let offsets = Offsets::variable(offsets, &batch_sizes);
    let output = &fused.forward(ids, offsets, None)?;
    assert_eq!([output.size(), dense.forward(ids, offsets, None)?.size()], [[0], [0]]);
    fused.backward(output, ids, offsets, None)?;
    dense.backward(output, ids, offsets, None)?;
    assert_holds(&store.variables()["weights"].grad(), &[0, 0]);
    Ok(())
}

fn faults(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let (ids, offsets, batch_sizes) = (&ints(&[0, 1, 1]), &ints(&[0, 1, 9]), [vec![1, 1]]);
    let offsets = Offsets::variable(offsets, &batch_sizes);
    let tables = Tables::new(&[[2, 1]], &TablesConfig::default(), device)?;
    let _ = tables.weights()[0].fill_(1);
    assert_holds(&tables.forward(ids, offsets, None)?, &[1, 2]);
    assert_eq!(tables.num_faults(), 1);

    let config = TablesConfig { faults_are_fatal: true, ..Default::default() };
    let result = Tables::new(&[[2, 1]], &config, device)?.forward(ids, offsets, None);
    assert_fails(result, "the last offset must be the number of indices, 3, got 9");
    Ok(())
}

fn refusals(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (ids, offsets, gradient) = (&ints(&[0, 0]), &ints(&[0, 1, 2]), &floats(&[1, 1]));
    let refuses = |pooling_mode, offsets: &Tensor, batch_sizes: &[Vec<i64>], words| {
        let config = TablesConfig { pooling_mode, ..Default::default() };
        let (mut fused, dense) = both(&VarStore::new(device), &[[1, 1]; 2], &config).unwrap();
        let offsets = Offsets::variable(offsets, batch_sizes);
        assert_fails(fused.forward(ids, offsets, None), words);
        assert_fails(dense.forward(ids, offsets, None), words);
        assert_fails(fused.backward(gradient, ids, offsets, None), words);
        assert_fails(dense.backward(gradient, ids, offsets, None), words);
    };
    let (sum, fitting) = (PoolingMode::Sum, &[vec![1], vec![1]]);
    refuses(sum, offsets, &[], "a list for each of the 2 features");
    refuses(sum, offsets, &[vec![1, 1]], "lengths [2]");
    refuses(sum, offsets, &[vec![1, 0, 0], vec![1]], "lengths [3, 1]");
    refuses(sum, offsets, &[vec![], vec![]], "lengths [0, 0]");
    refuses(sum, offsets, &[vec![3], vec![-1]], "got -1");
    refuses(sum, offsets, &[vec![2], vec![1]], "one entry more than the 3 bags");
    refuses(sum, offsets, &[vec![i64::MAX; 2], vec![2, 2]], "one entry more than the");
    refuses(sum, &ints(&[]), fitting, "one entry more than the 2 bags");
    refuses(sum, &floats(&[0, 1, 2]), fitting, "offsets must be int");
    refuses(PoolingMode::None, offsets, fitting, "only where bags are pooled");
    if device.is_cuda() {
        refuses(sum, &offsets.to(Device::Cpu), fitting, ": offsets must be on");
    }

    // A gradient needs the same kind of offsets as its output had.
    let mut tables = Tables::new(&[[1, 1]; 2], &TablesConfig::default(), device)?;
    assert_fails(tables.backward(gradient, ids, offsets, None), "shape [1, 2], got [2]");
    let (gradient, offsets) = (&gradient.view([1, 2]), Offsets::variable(offsets, fitting));
    assert_fails(tables.backward(gradient, ids, offsets, None), "shape [2], got [1, 2]");
    Ok(())
}
