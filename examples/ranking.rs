//! Takes the raw features of three users through a ranking model, and trains its embeddings.
//!
//! Run it with `cargo run --features tch --example ranking`.

use serrate::embedding::{OptimType, Tables, TablesConfig};
use serrate::{features, jagged, sparse};
use tch::{Kind, Reduction, Tensor};

const NUM_ROWS: i64 = 100;
const DIM: i64 = 4;
const MAX_HISTORY: i64 = 3;

fn main() -> Result<(), serrate::Error> {
    let device = serrate::cuda_if_available();
    let ints = |items: &[i64]| Tensor::from_slice(items).to(device);
    tch::manual_seed(0);

    // Each user has clicked on some items and has searched for some words. Two have bought something.
    let (clicks, num_clicks) = (ints(&[1017, 52, 9003, 52, 640, 7]), ints(&[2, 0, 4]));
    let (words, num_words) = (["red", "shoes", "tent", "red"], ints(&[2, 1, 1]));
    let has_bought = ints(&[1, 1, 0]).to_kind(Kind::Float);

    // Both features become rows of their tables, in one launch for all columns.
    let text = Tensor::from_slice(words.concat().as_bytes()).to_kind(Kind::Int8).to(device);
    let cuts = jagged::asynchronous_complete_cumsum(&ints(&words.map(|word| word.len() as i64)))?;
    let hashes = features::fused_hash(&[&text], &[&cuts], "farm")?;
    let rows = features::fused_uint64_mod(&[&clicks, &hashes[0]], &[NUM_ROWS; 2])?;
    let ids = Tensor::cat(&rows, 0);
    let offsets =
        jagged::asynchronous_complete_cumsum(&Tensor::cat(&[&num_clicks, &num_words], 0))?;

    let config = TablesConfig { optimizer: OptimType::RowwiseAdagrad, ..Default::default() };
    let mut tables = Tables::new(&[[NUM_ROWS, DIM]; 2], &config, device)?;
    tables.hyperparameters.learning_rate = 0.1;
    for mut table in tables.weights() {
        let _ = table.uniform_(-0.1, 0.1);
    }

    // One lookup pools every bag of both features, and one call updates the rows that it has read.
    let mut losses = Vec::new();
    for _ in 0..50 {
        let pooled = tables.forward(&ids, &offsets, None)?.set_requires_grad(true);
        let loss = pooled.sum_dim_intlist(1, false, None).sigmoid().binary_cross_entropy(
            &has_bought,
            None::<Tensor>,
            Reduction::Mean,
        );
        loss.backward();
        tables.backward(&pooled.grad(), &ids, &offsets, None)?;
        losses.push(loss.double_value(&[]));
    }
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    println!("On {device:?}, the loss has fallen from {first:.3} to {last:.3}.");
    assert!(last < first / 10.0);

    // Each tower of a larger model would get the features that it names.
    let towers = sparse::regroup_keyed_tensor(
        &[&tables.forward(&ids, &offsets, None)?],
        &[&["clicks", "words"]],
        &[&[DIM, DIM]],
        &[&["words"], &["words", "clicks"]],
    )?;
    println!("The first tower gets\n{}", towers[0]);

    // Attention needs a rectangle, so the histories are cut or padded.
    let offsets = jagged::asynchronous_complete_cumsum(&num_clicks)?;
    let histories = jagged::jagged_1d_to_dense(&rows[0], &offsets, MAX_HISTORY, -1)?;
    println!("The histories are\n{histories}");
    Ok(())
}
