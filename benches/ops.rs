//! The wall time of an op of each family, beside plain tch, on the GPU if there is one.
//!
//! Run it with `cargo bench --features tch`.

use std::cell::RefCell;
use std::hint::black_box;
use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use serrate::embedding::{Tables, TablesConfig};
use serrate::{Error, embedding, features, fp8, jagged, sparse};
use tch::{Device, Kind, Tensor};

/// A build without optimisation only checks the answers.
const BATCH_SIZE: i64 = if cfg!(debug_assertions) { 8 } else { 4096 };
const NUM_FEATURES: i64 = 26;
const DIM: i64 = 64;

fn synchronize(device: Device) {
    if let Device::Cuda(gpu) = device {
        tch::Cuda::synchronize(gpu as i64);
    }
}

/// Checks that both give the same tensors, and then times calls of each, back to back.
fn compare<Outputs: AsRef<[Tensor]>>(
    criterion: &mut Criterion,
    name: &str,
    ours: impl Fn() -> Result<Outputs, Error>,
    plain: impl Fn() -> Outputs,
) {
    let ours = || ours().unwrap();
    let (actual, expected) = (ours(), plain());
    let widened = |outputs: &Outputs| -> Vec<_> {
        outputs.as_ref().iter().map(|output| output.to_kind(Kind::Double)).collect()
    };
    assert!(widened(&actual) == widened(&expected), "{name} differs from plain tch");

    let device = actual.as_ref()[0].device();
    let mut group = criterion.benchmark_group(format!("{name} on {device:?}"));
    for (side, call) in [("serrate", &ours as &dyn Fn() -> Outputs), ("tch", &plain)] {
        group.bench_function(side, |bencher| {
            bencher.iter_custom(|num_calls| {
                synchronize(device);
                let start = Instant::now();
                (0..num_calls).for_each(|_| drop(black_box(call())));
                synchronize(device);
                start.elapsed()
            });
        });
    }
}

/// Whole numbers, so that the order of additions changes no bit.
fn random_floats(sizes: &[i64], device: Device) -> Tensor {
    Tensor::randint(100, sizes, (Kind::Float, device))
}

/// The offsets of segments of up to `max_length`, and the last of them.
fn random_offsets(count: i64, max_length: i64, device: Device) -> (Tensor, i64) {
    let lengths = Tensor::randint(max_length + 1, [count], (Kind::Int64, device));
    let offsets = jagged::asynchronous_complete_cumsum(&lengths).unwrap();
    let total = offsets.int64_value(&[count]);
    (offsets, total)
}

fn padding(criterion: &mut Criterion) {
    const MAX_LENGTH: i64 = 50;
    let device = serrate::cuda_if_available();
    let (offsets, num_rows) = random_offsets(BATCH_SIZE, MAX_LENGTH, device);
    let values = random_floats(&[num_rows, DIM], device);
    let (starts, ends) = (offsets.narrow(0, 0, BATCH_SIZE), offsets.narrow(0, 1, BATCH_SIZE));
    compare(
        criterion,
        "jagged_2d_to_dense",
        || Ok([jagged::jagged_2d_to_dense(&values, &offsets, MAX_LENGTH)?]),
        || {
            let rows = starts.unsqueeze(1) + Tensor::arange(MAX_LENGTH, (Kind::Int64, device));
            let is_padding = rows.ge_tensor(&ends.unsqueeze(1)).unsqueeze(2);
            let rows = rows.clamp_max(num_rows - 1);
            [Tensor::embedding(&values, &rows, -1, false, false).masked_fill_(&is_padding, 0)]
        },
    );
}

fn pooled_lookup(criterion: &mut Criterion) {
    const NUM_ROWS: i64 = 8 * BATCH_SIZE;
    let device = serrate::cuda_if_available();
    let tables = random_floats(&[NUM_FEATURES, NUM_ROWS, DIM], device);
    let (offsets, num_ids) = random_offsets(NUM_FEATURES * BATCH_SIZE, 20, device);
    let ids = Tensor::randint(NUM_ROWS, [num_ids], (Kind::Int64, device));
    let dim_offsets = Tensor::arange(NUM_FEATURES + 1, (Kind::Int64, device)) * DIM;
    let (weights, starts) = (tables.view(-1), dim_offsets.narrow(0, 0, NUM_FEATURES) * NUM_ROWS);

    let of_feature = |feature| {
        let offsets = offsets.narrow(0, feature * BATCH_SIZE, BATCH_SIZE + 1);
        let (start, end) = (offsets.int64_value(&[0]), offsets.int64_value(&[BATCH_SIZE]));
        (tables.get(feature), ids.narrow(0, start, end - start), offsets - start)
    };
    let features: Vec<_> = (0..NUM_FEATURES).map(of_feature).collect();
    let pool = |(table, ids, offsets): &(Tensor, Tensor, Tensor)| {
        Tensor::embedding_bag(table, ids, offsets, false, 0, false, None::<Tensor>, true).0
    };
    let total_dim = NUM_FEATURES * DIM;
    compare(
        criterion,
        "dense_embedding_forward",
        || {
            Ok([embedding::dense_embedding_forward(
                &weights,
                &starts,
                &dim_offsets,
                total_dim,
                &ids,
                &offsets,
                0,
                None,
                0,
            )?])
        },
        || [Tensor::cat(&features.iter().map(pool).collect::<Vec<_>>(), 1)],
    );
}

/// The backward pass of one id to a bag, with SGD.
fn update(criterion: &mut Criterion) {
    const NUM_ROWS: i64 = 8 * BATCH_SIZE;
    let device = serrate::cuda_if_available();
    let sizes = [[NUM_ROWS, DIM]; NUM_FEATURES as usize];
    let mut tables = Tables::new(&sizes, &TablesConfig::default(), device).unwrap();
    tables.hyperparameters.learning_rate = -1.0;
    let (tables, plain_tables) =
        (RefCell::new(tables), Tensor::zeros([NUM_FEATURES, NUM_ROWS, DIM], (Kind::Float, device)));
    let ids = Tensor::randint(NUM_ROWS, [NUM_FEATURES, BATCH_SIZE], (Kind::Int64, device));
    let offsets = Tensor::arange(NUM_FEATURES * BATCH_SIZE + 1, (Kind::Int64, device));
    let gradient = random_floats(&[BATCH_SIZE, NUM_FEATURES * DIM], device);
    compare(
        criterion,
        "Tables::backward",
        || {
            tables.borrow_mut().backward(&gradient, &ids.view(-1), &offsets, None)?;
            Ok(tables.borrow().weights())
        },
        || {
            let add = |feature| {
                let columns = gradient.narrow(1, feature * DIM, DIM);
                plain_tables.get(feature).index_add_(0, &ids.get(feature), &columns)
            };
            (0..NUM_FEATURES).map(add).collect()
        },
    );
}

fn row_selection(criterion: &mut Criterion) {
    let device = serrate::cuda_if_available();
    let matrices = random_floats(&[NUM_FEATURES, BATCH_SIZE, DIM], device).unbind(0);
    let picks = Tensor::randint(BATCH_SIZE, [NUM_FEATURES, BATCH_SIZE], (Kind::Int64, device));
    let picks = picks.unbind(0);
    let (matrices, picks) = (Vec::from_iter(&matrices), Vec::from_iter(&picks));
    compare(
        criterion,
        "group_index_select_dim0",
        || sparse::group_index_select_dim0(&matrices, &picks),
        || matrices.iter().zip(&picks).map(|(rows, picks)| rows.index_select(0, picks)).collect(),
    );
}

fn bucketize(criterion: &mut Criterion) {
    let device = serrate::cuda_if_available();
    let columns = random_floats(&[NUM_FEATURES, BATCH_SIZE], device).unbind(0);
    let bounds = Tensor::linspace(0, 100, 32, (Kind::Float, device));
    let columns = Vec::from_iter(&columns);
    compare(
        criterion,
        "fused_bucketized",
        || features::fused_bucketized(&columns, &[&bounds; NUM_FEATURES as usize]),
        || columns.iter().map(|column| column.bucketize(&bounds, false, true)).collect(),
    );
}

/// With scales that are powers of two, by which both sides divide exactly.
fn quantisation(criterion: &mut Criterion) {
    let device = serrate::cuda_if_available();
    let half = || random_floats(&[16 * BATCH_SIZE, 64], device).to_kind(Kind::BFloat16);
    let (pe, nope) = (half(), half());
    compare(
        criterion,
        "fused_cat_fp8",
        || fp8::fused_cat_fp8(&pe, &nope, true).map(<[_; 2]>::from),
        || {
            let rows = Tensor::cat(&[&pe, &nope], 1).to_kind(Kind::Float);
            let scale = (rows.abs().amax(1, true) / 448).log2().ceil().exp2();
            [(rows / &scale).to_kind(Kind::Float8e4m3fn), scale]
        },
    );
}

criterion_group!(ops, padding, pooled_lookup, update, row_selection, bucketize, quantisation);
criterion_main!(ops);
