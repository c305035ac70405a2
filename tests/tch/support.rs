use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tch::{Device, Kind, Tensor};

/// Makes two tests of each function that takes a device. `--ignored` runs those on the GPU.
macro_rules! on_each_device {
    ($($name:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $name() -> Result<(), serrate::Error> {
                super::$name(tch::Device::Cpu)
            }
        )*}

        mod gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() -> Result<(), serrate::Error> {
                let device = serrate::cuda_if_available();
                assert!(device.is_cuda(), "there is no GPU");
                super::$name(device)
            }
        )*}
    };
}

pub(crate) use on_each_device;

/// Two functions that make vectors on `device`, of int64 and of float32.
pub fn vectors_on(device: Device) -> (impl Fn(&[i64]) -> Tensor, impl Fn(&[i64]) -> Tensor) {
    let ints = move |items: &[i64]| Tensor::from_slice(items).to(device);
    (ints, move |items| ints(items).to_kind(Kind::Float))
}

/// A test holds this while it draws from libtorch's generators, which all threads share.
pub fn lock_generator() -> MutexGuard<'static, ()> {
    static GENERATOR: Mutex<()> = Mutex::new(());
    GENERATOR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whatever its shape, its dtype and its device.
#[track_caller]
pub fn assert_holds(tensor: &Tensor, expected: &[i32]) {
    let flat = tensor.to(Device::Cpu).to_kind(Kind::Double).flatten(0, -1);
    let expected: Vec<_> = expected.iter().copied().map(f64::from).collect();
    assert_eq!(Vec::<f64>::try_from(flat).unwrap(), expected);
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, serrate::Error>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// Makes float32 integers from -5 to 5, whose sums and products are exact.
pub fn pattern(sizes: &[i64], seed: i64, device: Device) -> Tensor {
    let counting = Tensor::arange(sizes.iter().product::<i64>(), (Kind::Float, device));
    ((counting * 7_i64 + seed).remainder(11) - 5_i64).view(sizes)
}

/// Makes ids below 5 and their offsets. A bag has 0, 1, 2 or 4 ids, so its mean is exact.
pub fn bags(count: i64, device: Device) -> (Tensor, Tensor) {
    let mut offsets = vec![0];
    for bag in 0..count as usize {
        offsets.push(offsets[bag] + [2, 0, 4, 1, 2][bag % 5]);
    }
    let ids: Vec<i64> = (0..offsets[count as usize]).map(|i| (i * i + i / 3) % 5).collect();
    (Tensor::from_slice(&ids).to(device), Tensor::from_slice(&offsets).to(device))
}

/// Fills each table with a pattern, and returns float32 copies that require a gradient.
pub fn fill(tables: Vec<Tensor>) -> Vec<Tensor> {
    let fill = |(seed, mut table): (i64, Tensor)| {
        let values = pattern(&table.size(), seed, table.device());
        table.copy_(&values);
        values.detach().set_requires_grad(true)
    };
    (0..).zip(tables).map(fill).collect()
}

/// Joins tensors as the dense tables' variable does.
pub fn flat(tensors: impl IntoIterator<Item = Tensor>) -> Tensor {
    Tensor::cat(&Vec::from_iter(tensors.into_iter().map(|each| each.flatten(0, -1))), 0)
}
