//! What holds for every function, since one macro declares them all.

use serrate::{Error, jagged};
use tch::Tensor;

use crate::support::assert_holds;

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
