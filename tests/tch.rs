//! The Rust API, as a program that depends on serrate would call it.

use serrate::{Error, embedding, features, fp8, jagged};
use tch::{Device, Kind, Tensor};

fn flat(tensor: &Tensor) -> Vec<f64> {
    tensor.to_device(Device::Cpu).to_kind(Kind::Double).flatten(0, -1).try_into().unwrap()
}

#[track_caller]
fn assert_holds(tensor: &Tensor, expected: &[i32]) {
    assert_eq!(flat(tensor), expected.iter().copied().map(f64::from).collect::<Vec<_>>());
}

fn every_function(device: Device) -> Result<(), Error> {
    let ids = |items: &[i64]| Tensor::from_slice(items).to_device(device);
    let floats = |items: &[i64], sizes: &[i64]| ids(items).to_kind(Kind::Float).reshape(sizes);
    let (lengths, level) = (ids(&[1, 3]), ids(&[0, 1, 4]));
    let (x, y) = (floats(&[1, 2, 3, 4], &[4, 1]), floats(&[10, 20, 30, 40], &[2, 2, 1]));
    let offsets = &[&level];

    let dense = jagged::jagged_to_padded_dense(&x, offsets, &[2], -1.0)?;
    assert_eq!((dense.size(), dense.device()), (vec![2, 2, 1], device));
    assert_holds(&dense, &[1, -1, 2, 3]);
    assert_holds(&jagged::jagged_2d_to_dense(&x, &level, 2)?, &[1, 0, 2, 3]);
    assert_holds(&jagged::jagged_1d_to_dense(&x.squeeze(), &level, 2, 9)?, &[1, 9, 2, 3]);
    assert_holds(&jagged::dense_to_jagged(&y, offsets, None)?, &[10, 30, 40, 0]);
    assert_holds(&jagged::dense_to_jagged(&y.transpose(0, 1), offsets, Some(2))?, &[10, 20]);

    assert_holds(&jagged::jagged_dense_elementwise_add(&x, offsets, &y)?, &[11, 20, 32, 43]);
    let sums = jagged::jagged_dense_elementwise_add_jagged_output(&x, offsets, &y)?;
    assert_holds(&sums, &[11, 32, 43, 4]);
    let sums = jagged::jagged_dense_dense_elementwise_add_jagged_output(&x, offsets, &y, &dense)?;
    assert_holds(&sums, &[12, 34, 46, 4]);
    assert_holds(&jagged::jagged_dense_elementwise_mul(&x, offsets, &y)?, &[10, 60, 120, 0]);
    let (for_x, for_y) = jagged::jagged_dense_elementwise_mul_backward(&(&x + 1), offsets, &y, &x)?;
    assert_holds(&for_x, &[20, 90, 160, 0]);
    assert_holds(&for_y, &[2, 0, 6, 12]);
    let products = jagged::jagged_to_dense_elementwise(&x, &y, offsets, &[2], 5.0, true)?;
    assert_holds(&products, &[10, 100, 60, 120]);
    assert_holds(&jagged::dense_to_jagged_elementwise(&y, &x, offsets, false)?, &[11, 32, 43, 4]);
    assert_holds(&jagged::jagged_jagged_elementwise(&x, &x, true)?, &[1, 4, 9, 16]);

    let v = y.squeeze();
    let sums = jagged::batched_dense_vec_jagged_2d_mul(&v, &x, &level)?;
    assert_holds(&sums, &[10, 180]);
    let (for_v, for_x) =
        jagged::batched_dense_vec_jagged_2d_mul_backward(&sums.ones_like(), &v, &x, &level)?;
    assert_holds(&for_v, &[1, 0, 2, 3]);
    assert_holds(&for_x, &[10, 30, 40, 0]);

    let indices = ids(&[0, 1, 0]);
    let (rows, selected) = jagged::jagged_index_select(&x, &lengths, &indices, None)?;
    assert_holds(&rows, &[1, 2, 3, 4, 1]);
    assert_holds(&selected, &[1, 3, 1]);
    assert_holds(
        &jagged::jagged_index_select_backward(&rows, &lengths, &indices, 4)?,
        &[2, 2, 3, 4],
    );

    assert_holds(&jagged::asynchronous_inclusive_cumsum(&lengths)?, &[1, 4]);
    assert_holds(&jagged::asynchronous_exclusive_cumsum(&lengths)?, &[0, 1]);
    assert_holds(&jagged::asynchronous_complete_cumsum(&lengths)?, &[0, 1, 4]);
    assert_holds(
        &jagged::asynchronous_batched_complete_cumsum(&lengths.view([2, 1]))?,
        &[0, 1, 0, 3],
    );
    assert_holds(&jagged::offsets_range(&level, 5)?, &[0, 0, 1, 2, 0]);

    let (column, values) = (&[&ids(&[13, -1])], &[&x.squeeze()]);
    assert_holds(&features::fused_bucketized(values, &[&floats(&[2, 4], &[2])])?[0], &[0, 1, 1, 2]);
    assert_holds(&features::fused_number_mask(values, &[&[3.0, 1.0]])?[0], &[0, 1, 0, 1]);
    assert_holds(&features::fused_uint64_mod(column, &[10])?[0], &[3, 5]);
    assert_eq!(features::ids_encode(column, &[1])?, ids(&[(1 << 52) + 13, (1 << 53) - 1]));
    let hashes =
        features::fused_multi_hash(column, &[&lengths], &[&ids(&[5, 7])], &[&ids(&[9, 3])])?;
    assert_holds(&Tensor::cat(&hashes, 0), &[3, 4, 1, 1]);
    let (texts, cuts) = features::fused_int64_to_string_int8(column)?;
    assert_holds(&texts[0], &[49, 51, 45, 49]);
    let (texts, cuts) = (&[&texts[0]], &[&cuts[0]]);
    assert_holds(&features::fused_string_mask(texts, cuts, &[&["-1", "1"]])?[0], &[1, 0]);
    assert_holds(
        &features::fused_hash(texts, cuts, "sdbm")?[0],
        &[49 * 65599 + 51, 45 * 65599 + 49],
    );

    let half = |value| Tensor::full([1, 64], value, (Kind::BFloat16, device));
    let (codes, scale) = fp8::fused_cat_fp8(&half(896), &half(2), false)?;
    assert_eq!(codes.kind(), Kind::Float8e4m3fn);
    assert_holds(&codes, &[[448; 64], [1; 64]].concat());
    assert_holds(&scale, &[2]);
    every_lookup(device)?;
    every_index_utility(device)
}

fn every_lookup(device: Device) -> Result<(), Error> {
    let ints = |items: &[i64]| Tensor::from_slice(items).to_device(device);
    let floats = |items: &[i64]| ints(items).to_kind(Kind::Float);
    let (table, start, dims) = (&floats(&[1, 256, 3, 4]), &ints(&[0]), &ints(&[0, 2]));
    let (ids, offsets, weights) = (&ints(&[1, 0, 1]), &ints(&[0, 2, 3]), &floats(&[2, 0, -1]));

    let pool = |weights, dtype| {
        embedding::dense_embedding_forward(table, start, dims, 2, ids, offsets, 0, weights, dtype)
    };
    assert_holds(&pool(Some(weights), 0)?, &[6, 8, -3, -4]);
    let rows = embedding::dense_embedding_nobag_forward(table, start, 2, ids, offsets, 1)?;
    assert_eq!(rows.kind(), Kind::Half);
    assert_holds(&rows, &[3, 4, 1, 256, 3, 4]);

    let coded = embedding::float_to_fused_8bit_rowwise_quantized(&rows.get(1))?;
    assert_holds(&embedding::fused_8bit_rowwise_quantized_to_float(&coded, 0)?, &[1, 256]);
    let (coded, bytes) = (&pool(None, 2)?, &ints(&[0, 10]));
    let sums = embedding::fused_8bit_rowwise_quantized_to_float_mixed_dim(coded, bytes, 1)?;
    assert_holds(&sums, &[4, 260, 3, 4]);

    let mut host = embedding::new_host_mapped_tensor(table, &[4])?;
    host.copy_(table);
    let (none, cache) = (&floats(&[]), &floats(&[10, 20]).view([1, 2]));
    let (places, hits) = (&ints(&[2]), &ints(&[0, -1, -1]));
    let sums = embedding::split_embedding_forward(
        none, &host, cache, places, start, dims, 2, ids, offsets, 0, None, hits, 0,
    )?;
    assert_holds(&sums, &[11, 276, 3, 4]);
    let rows = embedding::split_embedding_nobag_forward(
        none, &host, cache, places, start, 2, ids, offsets, hits, 0,
    )?;
    assert_holds(&rows, &[10, 20, 1, 256, 3, 4]);
    Ok(())
}

fn every_index_utility(device: Device) -> Result<(), Error> {
    let ints = |items: &[i64]| Tensor::from_slice(items).to_device(device);
    let (mut ids, mut offsets, mut warning) = (ints(&[4, 9, 4]), ints(&[0, 2, 5]), ints(&[0]));
    embedding::bounds_check_indices(&ints(&[5]), &mut ids, &mut offsets, 1, &mut warning)?;
    assert_holds(&Tensor::cat(&[&ids, &offsets, &warning], 0), &[4, 0, 4, 0, 2, 3, 2]);

    let (distinct, count, counts, positions) = embedding::get_unique_indices(&ids, 5, true, false)?;
    assert_holds(&distinct, &[0, 4, 0]);
    assert_holds(&counts.unwrap(), &[1, 2, 0]);
    assert!(positions.is_none());
    let (_, rows, bags, ..) =
        embedding::transpose_embedding_input(&ints(&[0, 5]), 3, &ids, &offsets, false)?;
    assert_holds(&rows, &[0, 4, 4]);
    assert_holds(&bags, &[0, 0, 1]);

    let lanes = Tensor::arange(32, (Kind::Int64, device));
    assert_holds(&embedding::radix_sort_pairs(&ids, &offsets, 0, None)?.1, &[2, 0, 3]);
    assert_eq!(embedding::warp_bitonic_sort(&lanes, &lanes, false)?.1, lanes.flip(0));

    let state = (lanes + 4).view([1, 32]);
    let mut stamps = state.zeros_like();
    let (sets, _) =
        embedding::lru_cache_find_uncached(&distinct, &count, 5, &state, 7, &mut stamps)?;
    assert_holds(&sets, &[0, 1, 1]);
    assert_holds(&stamps.narrow(1, 0, 2), &[7, 0]);
    Ok(())
}

#[test]
fn every_function_on_the_cpu() -> Result<(), Error> {
    every_function(Device::Cpu)
}

#[test]
#[ignore = "needs a GPU"]
fn every_function_on_the_gpu() -> Result<(), Error> {
    // SAFETY: it is PyTorch's own library, which the linker drops because nothing names it.
    std::mem::forget(unsafe { libloading::Library::new("libtorch_cuda.so") }.unwrap());
    every_function(Device::Cuda(0))
}

#[test]
fn no_input_is_copied() -> Result<(), Error> {
    // A copy of these 4 PiB could not be allocated.
    let values = Tensor::from_slice(&[7.0_f32]).expand([1 << 50], false);
    let offsets = Tensor::from_slice(&[(1_i64 << 50) - 1, 1 << 50]);
    assert_holds(&jagged::jagged_1d_to_dense(&values, &offsets, 2, 0)?, &[7, 0]);
    Ok(())
}

#[test]
fn a_lazily_negated_view_is_resolved() -> Result<(), Error> {
    let negated = Tensor::from_slice(&[1, 2]).internal_neg_view();
    assert_holds(&jagged::asynchronous_inclusive_cumsum(&negated)?, &[-1, -3]);
    Ok(())
}

#[test]
fn a_gradient_is_never_silently_dropped() {
    let x = Tensor::ones([2, 2], tch::kind::FLOAT_CPU).set_requires_grad(true);
    let square = || jagged::jagged_jagged_elementwise(&x, &x, true);
    assert!(square().unwrap_err().to_string().contains(": x requires a gradient"));
    assert_holds(&tch::no_grad(square).unwrap(), &[1; 4]);
}

#[test]
fn errors_name_the_op_and_the_argument() {
    let floats = Tensor::ones([2], tch::kind::FLOAT_CPU);
    let error_of = |offsets: &Tensor| jagged::offsets_range(offsets, 1).unwrap_err().to_string();
    assert_eq!(error_of(&floats), "offsets_range: offsets must be int32 or int64, got float32");
    assert!(error_of(&Tensor::new()).ends_with("offsets must be a tensor, got an undefined one"));
    assert!(error_of(&floats.to_sparse_sparse_dim(1)).contains("offsets must be strided"));

    let too_large = jagged::offsets_range(&Tensor::from_slice(&[0]), 1 << 58).unwrap_err();
    assert!(too_large.is_out_of_memory(), "{too_large}");
}
