use std::rc::Rc;

use serrate::Error;
use serrate::embedding::{
    Hyperparameters, OptimType, PoolingMode, Tables, TablesConfig, WeightDecayMode,
};
use tch::{Device, Kind, Tensor};

use crate::support::{assert_holds, lock_generator, on_each_device, vectors_on};

on_each_device!(
    a_step,
    means,
    no_pooling,
    per_sample_weights,
    optimizers,
    checkpoints,
    narrow_rows,
    rounding,
    faults,
    borrowed_offsets,
    dropped_settings,
    refusals,
);

/// Each holds 0, 1, 2 and so on, and learns at the rate 1.
fn counting(sizes: &[[i64; 2]], config: TablesConfig, device: Device) -> Result<Tables, Error> {
    let mut tables = Tables::new(sizes, &config, device)?;
    tables.hyperparameters.learning_rate = 1.0;
    for mut table in tables.weights() {
        table.copy_(&Tensor::arange(table.numel() as i64, (Kind::Float, device)).view_as(&table));
    }
    Ok(tables)
}

fn a_step(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let config = TablesConfig { feature_table_map: Some(vec![2, 0, 2, 1]), ..Default::default() };
    let mut tables = counting(&[[3, 1], [0, 1], [2, 2]], config, device)?;
    let (ids, offsets) = (&ints(&[1, 0, 2, -1, 1]), &ints(&[0, 2, 4, 5, 5]));

    let output = tables.forward(ids, offsets, None)?.set_requires_grad(true);
    assert_holds(&output, &[2, 4, 2, 2, 3, 0]);
    (&output * floats(&[10, 20, 30, 40, 50, 60])).sum(None).backward();
    tables.backward(&output.grad(), ids, offsets, None)?;
    assert_holds(&tables.weights()[0], &[0, 1, -28]);
    assert_holds(&tables.weights()[2], &[-10, -19, -48, -67]);
    assert_eq!((tables.num_steps, tables.num_faults()), (1, 0));
    Ok(())
}

fn means(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let config = TablesConfig { pooling_mode: PoolingMode::Mean, ..Default::default() };
    let mut tables = counting(&[[3, 1]], config, device)?;
    tables.hyperparameters.max_gradient = Some(8.0);
    let (ids, offsets) = (&ints(&[0, 2]), &ints(&[0, 2, 2]));
    assert_holds(&tables.forward(ids, offsets, None)?, &[1, 0]);
    tables.backward(&floats(&[100, 100]).view([2, 1]), ids, offsets, None)?;
    assert_holds(&tables.weights()[0], &[-4, 1, -2]);
    Ok(())
}

fn no_pooling(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let config = TablesConfig { pooling_mode: PoolingMode::None, ..Default::default() };
    let mut tables = counting(&[[1, 2], [2, 2]], config, device)?;
    let (ids, offsets) = (&ints(&[0, 1, 1]), &ints(&[0, 1, 3]));
    let rows = tables.forward(ids, offsets, None)?;
    assert_holds(&rows, &[0, 1, 2, 3, 2, 3]);
    tables.backward(&rows, ids, offsets, None)?;
    assert_holds(&Tensor::cat(&tables.weights(), 0), &[0, 0, 0, 1, -2, -3]);

    let error = tables.forward(ids, offsets, Some(&floats(&[1; 3]))).unwrap_err();
    assert!(error.to_string().contains("per_sample_weights need pooling"), "{error}");
    assert!(tables.per_sample_weights_gradient(&rows, ids, offsets).is_err());
    Ok(())
}

fn per_sample_weights(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let mut tables = counting(&[[2, 2]], TablesConfig::default(), device)?;
    let (ids, offsets, factors) = (&ints(&[1, 0]), &ints(&[0, 2]), &floats(&[2, -1]));
    assert_holds(&tables.forward(ids, offsets, Some(factors))?, &[4, 5]);
    let gradient = &floats(&[1, 10]).view([1, 2]);
    assert_holds(&tables.per_sample_weights_gradient(gradient, ids, offsets)?, &[32, 10]);
    tables.backward(gradient, ids, offsets, Some(factors))?;
    assert_holds(&tables.weights()[0], &[1, 11, 0, -17]);
    Ok(())
}

/// The formulas of `docs/reference/training.md`, for step `k` of all rows `w`, with the
/// states `m` and `v`.
fn updated(
    optimizer: OptimType,
    h: Hyperparameters,
    k: i32,
    g: &Tensor,
    [w, m, v]: [Tensor; 3],
) -> [Tensor; 3] {
    use OptimType::*;
    let norm = |rows: &Tensor| rows.square().sum_dim_intlist(1, true, None).sqrt();
    let is_rowwise = matches!(optimizer, RowwiseAdagrad | PartialRowwiseAdam | PartialRowwiseLamb);
    let square =
        |g: &Tensor| if is_rowwise { g.square().mean_dim(1, true, None) } else { g.square() };
    let (rate, decay) = (h.learning_rate, h.weight_decay);
    match optimizer {
        Sgd => [w - rate * g, m, v],
        Adagrad => {
            let m = m + square(g);
            [w - rate * g / (m.sqrt() + h.eps), m, v]
        }
        RowwiseAdagrad => {
            let decay_in = |mode| if h.weight_decay_mode == Some(mode) { decay } else { 0.0 };
            let g = g + decay_in(WeightDecayMode::L2) * &w;
            let (m, kept) = (m + square(&g), 1.0 - rate * decay_in(WeightDecayMode::Decouple));
            let w = kept * w - rate * g / (m.sqrt() + h.eps);
            [&w / (norm(&w) / h.max_norm).clamp_min(1.0), m, v]
        }
        LarsSgd => {
            let local_rate = rate * h.eta * norm(&w) / (norm(g) + decay * norm(&w));
            let m = h.momentum * m + local_rate * (g + decay * &w);
            [w - &m, m, v]
        }
        _ => {
            let m = h.beta1 * m + (1.0 - h.beta1) * g;
            let v = h.beta2 * v + (1.0 - h.beta2) * square(g);
            let spread = (&v / (1.0 - h.beta2.powi(k))).sqrt() + h.eps;
            let mut u = &m / (1.0 - h.beta1.powi(k)) / spread + decay * &w;
            if matches!(optimizer, Lamb | PartialRowwiseLamb) {
                u = &u * norm(&w) / norm(&u);
            }
            [w - rate * u, m, v]
        }
    }
}

fn optimizers(device: Device) -> Result<(), Error> {
    use OptimType::*;
    let (ints, _) = vectors_on(device);
    let all =
        [Sgd, Adagrad, RowwiseAdagrad, Adam, PartialRowwiseAdam, Lamb, PartialRowwiseLamb, LarsSgd];
    // Bag `i` of each feature is row `i` of its table. Widths in fours are read in wider pieces.
    let (ids, offsets) = (&ints(&[0, 1, 0, 1]), &ints(&[0, 1, 2, 3, 4]));
    for (optimizer, dims) in all.into_iter().flat_map(|each| [(each, [4, 8]), (each, [3, 5])]) {
        let config = TablesConfig { optimizer, ..Default::default() };
        let mut tables = counting(&dims.map(|dim| [2, dim]), config, device)?;
        let h = &mut tables.hyperparameters;
        (h.eps, h.beta1, h.beta2, h.eta) = (0.05, 0.6, 0.8, 0.3);
        h.momentum = if optimizer == Sgd { 0.0 } else { 0.7 };
        h.max_norm = if optimizer == RowwiseAdagrad { 9.0 } else { 0.0 };
        let start = |w: &Tensor| [w.to_kind(Kind::Double), ints(&[0]), ints(&[0])];
        let mut expected: Vec<_> = tables.weights().iter().map(start).collect();

        for (k, mode) in
            (1..).zip([None, Some(WeightDecayMode::L2), Some(WeightDecayMode::Decouple)])
        {
            let h = &mut tables.hyperparameters;
            h.learning_rate = 0.5 / f64::from(k);
            (h.weight_decay, h.weight_decay_mode) = match optimizer {
                Sgd | Adagrad => (0.0, None),
                RowwiseAdagrad => (mode.map_or(0.0, |_| 0.1), mode),
                _ => (0.1, None),
            };
            let gradient = (tables.forward(ids, offsets, None)? + 1).cos();
            tables.backward(&gradient, ids, offsets, None)?;
            let steps = gradient.to_kind(Kind::Double).split_with_sizes(dims, 1).into_iter();
            let step = |(g, old)| updated(optimizer, tables.hyperparameters, k, &g, old);
            expected = steps.zip(expected).map(step).collect();
        }

        let parts = [tables.weights()].into_iter().chain(tables.optimizer_states());
        for (part, views) in parts.enumerate() {
            for (actual, expected) in views.iter().zip(&expected) {
                let (actual, expected) = (actual.view([2, -1]), &expected[part]);
                assert_eq!(actual.size(), expected.size(), "{optimizer:?}");
                // Three steps in float32, on values up to 16.
                let error = (actual - expected).abs().max().double_value(&[]);
                assert!(error < 1e-4, "part {part} of {optimizer:?} is off by {error}");
            }
        }
    }
    Ok(())
}

fn checkpoints(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let config = TablesConfig { optimizer: OptimType::PartialRowwiseAdam, ..Default::default() };
    let (ids, offsets) = (&ints(&[2, 0, 2]), &ints(&[0, 2, 3]));
    let step = |tables: &mut Tables| {
        tables.backward(&tables.forward(ids, offsets, None)?, ids, offsets, None)
    };
    let views = |tables: &Tables| {
        tables.optimizer_states().into_iter().flatten().chain(tables.weights()).collect::<Vec<_>>()
    };
    let mut saved = counting(&[[3, 2]], config.clone(), device)?;
    step(&mut saved)?;
    assert_eq!(Vec::from_iter(views(&saved).iter().map(Tensor::dim)), [2, 1, 2]);

    let mut loaded = Tables::new(&[[3, 2]], &config, device)?;
    (loaded.hyperparameters, loaded.num_steps) = (saved.hyperparameters, saved.num_steps);
    views(&loaded).iter_mut().zip(views(&saved)).for_each(|(target, source)| target.copy_(&source));
    step(&mut saved)?;
    let mut loaded = std::thread::spawn(|| loaded).join().unwrap();
    step(&mut loaded)?;
    assert_eq!(views(&loaded), views(&saved));
    Ok(())
}

fn narrow_rows(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (ids, offsets) = (&ints(&[1, 1]), &ints(&[0, 1, 2]));
    for (weights_kind, output_kind, width) in [
        (Kind::Half, Kind::BFloat16, 2),
        (Kind::BFloat16, Kind::Half, 2),
        (Kind::Uint8, Kind::Half, 10),
    ] {
        let config = TablesConfig {
            weights_kind,
            output_kind,
            stochastic_rounding: false,
            ..Default::default()
        };
        let mut tables = Tables::new(&[[2, 2]; 2], &config, device)?;
        tables.hyperparameters.learning_rate = -1.0;
        let gradient = floats(&[0, 255, 1, 256]).view([1, 4]).to_kind(output_kind);
        tables.backward(&gradient, ids, offsets, None)?;
        let (output, table) = (tables.forward(ids, offsets, None)?, &tables.weights()[1]);
        assert_holds(&output, &[0, 255, 1, 256]);
        assert_eq!((output.kind(), table.kind()), (output_kind, weights_kind));
        assert_eq!(table.size(), [2, width]);
    }
    Ok(())
}

fn rounding(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let _generator = lock_generator();
    let rounded = |seed| {
        tch::manual_seed(seed);
        let config = TablesConfig { weights_kind: Kind::BFloat16, ..Default::default() };
        let mut tables = Tables::new(&[[1, 1000]], &config, device)?;
        tables.hyperparameters.learning_rate = -1.0;
        // A quarter of the way from 256 to the next bfloat16.
        let gradient = Tensor::full([1, 1000], 256.5, (Kind::Float, device));
        tables.backward(&gradient, &ints(&[0]), &ints(&[0, 1]), None)?;
        Ok(tables.weights().remove(0))
    };
    let num_rounded_up = rounded(1)?.eq(258).sum(None).int64_value(&[]);
    assert!((180..320).contains(&num_rounded_up), "{num_rounded_up} of 1000");
    assert!(rounded(1)? == rounded(1)? && rounded(1)? != rounded(2)?);
    Ok(())
}

fn faults(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let (ids, offsets) = (&ints(&[1, 7]), &ints(&[0, 2]));
    let mut tables = counting(&[[2, 2]], TablesConfig::default(), device)?;
    assert_holds(&tables.forward(ids, offsets, None)?, &[2, 3]);
    assert_eq!(tables.num_faults(), 1);
    tables.backward(&floats(&[1, 1]).view([1, 2]), ids, offsets, None)?;
    assert_holds(&tables.weights()[0], &[0, 1, 1, 2]);
    let _ = tables.forward(&ints(&[1, 1]), offsets, None)?;
    assert_eq!(tables.num_faults(), 0);

    let config = TablesConfig { faults_are_fatal: true, ..Default::default() };
    let error = counting(&[[2, 2]], config, device)?.forward(ids, offsets, None).unwrap_err();
    let message = "Tables::forward: indices[1] is 7, but the table of feature 0 has 2 rows";
    assert_eq!(error.to_string(), message);
    Ok(())
}

#[expect(clippy::needless_borrows_for_generic_args, reason = "programs pass such references")]
fn borrowed_offsets(device: Device) -> Result<(), Error> {
    let (ints, _) = vectors_on(device);
    let tables = counting(&[[2, 2]], TablesConfig::default(), device)?;
    let (ids, offsets) = (&ints(&[1]), &ints(&[0, 1]));
    assert_holds(&tables.forward(ids, &offsets, None)?, &[2, 3]);
    assert_holds(&tables.forward(ids, &Rc::new(offsets.copy()), None)?, &[2, 3]);
    assert_holds(&tables.forward(ids, &mut offsets.copy(), None)?, &[2, 3]);
    Ok(())
}

fn dropped_settings(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let error_of = |change: fn(&mut Hyperparameters)| -> Result<String, Error> {
        let mut tables = counting(&[[1, 1]], TablesConfig::default(), device)?;
        change(&mut tables.hyperparameters);
        let gradient = floats(&[1]).view([1, 1]);
        let error = tables.backward(&gradient, &ints(&[0]), &ints(&[0, 1]), None).unwrap_err();
        assert_holds(&tables.weights()[0], &[0]);
        Ok(error.to_string())
    };
    assert!(error_of(|h| h.weight_decay = 0.5)?.contains("SGD has no weight decay"));
    assert!(error_of(|h| h.max_norm = 2.0)?.contains("SGD caps no norm, got max_norm=2.0"));
    assert!(error_of(|h| h.momentum = 0.9)?.contains("SGD has no momentum, got momentum=0.9"));
    Ok(())
}

fn refusals(device: Device) -> Result<(), Error> {
    let (ints, floats) = vectors_on(device);
    let refuses = |sizes: &[_], change: fn(&mut TablesConfig), words| {
        let mut config = TablesConfig::default();
        change(&mut config);
        let error = Tables::new(sizes, &config, device).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    refuses(&[], |_| (), "at least one table");
    refuses(&[[1, 1], [-1, 1]], |_| (), "sizes[1] must have no negative number of rows");
    refuses(&[[1, 8193]], |_| (), "a width from 1 to 8192, got 1 and 8193");
    refuses(&[[i64::MAX, 8192]; 3], |_| (), "at most 2^48 rows");
    refuses(&[[1 << 48, 16]], |_| (), "out of memory");
    refuses(&[[1, 1], [1, 2]], |c| c.pooling_mode = PoolingMode::None, "of the first table, 1");
    refuses(&[[1, 1]; 2], |c| c.feature_table_map = Some(vec![0, 0]), "the numbers from 0 to 1");
    refuses(&[[1, 1]], |c| c.feature_table_map = Some(vec![0, 1]), "from 0 to 0, got [0, 1]");
    refuses(&[[1, 1]], |c| c.weights_kind = Kind::Double, "weights_kind must be float32 or");
    refuses(&[[1, 1]], |c| c.output_kind = Kind::Uint8, "output_kind must be float32 or");
    refuses(&[[1, 1]], |c| c.optimizer = OptimType::KeepGradient, "Use DenseTables");

    let mut tables = counting(&[[1, 2]], TablesConfig::default(), device)?;
    let error = tables.backward(&floats(&[1, 1]), &ints(&[0]), &ints(&[0, 1]), None).unwrap_err();
    assert!(error.to_string().ends_with("grad_output must have shape [1, 2], got [2]"), "{error}");
    assert_eq!(tables.num_steps, 0);
    Ok(())
}
