//! Which GPUs a build covers. Cargo runs no tests in a build script, so this includes its module.

#[path = "../build/architectures.rs"]
mod architectures;

use architectures::{choose, gencode_flags};

const CUDA_12_4: &[u32] = &[50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90];
const CUDA_13_0: &[u32] = &[75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121];

#[test]
fn a_build_that_sees_no_gpu_covers_all_in_use_that_its_toolkit_can() {
    assert_eq!(choose(None, CUDA_13_0).unwrap(), [80, 89, 90, 100, 120]);
    assert_eq!(choose(None, CUDA_12_4).unwrap(), [80, 89, 90]);
}

#[test]
fn a_list_gives_just_its_gpus() {
    assert_eq!(choose(Some("9.0\n9.0\n"), CUDA_13_0).unwrap(), [90]);
    assert_eq!(choose(Some("12.0f;9.0a+PTX 8.6"), CUDA_13_0).unwrap(), [86, 90, 120]);
}

#[test]
fn a_list_that_cannot_be_built_is_refused() {
    let error = |list| choose(Some(list), CUDA_12_4).unwrap_err();
    assert!(error("9.0;10.0").contains("cannot compile for sm_100"));
    assert!(error("Hopper").contains("a list like \"8.0;9.0\", not \"Hopper\""));
    assert!(error(";").contains("a list like"));
}

#[test]
fn each_gpu_gets_machine_code_and_the_newest_ptx_too() {
    let expected = [
        "-gencode=arch=compute_89,code=sm_89",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ];
    assert_eq!(gencode_flags(&[89, 120]), expected);
}
