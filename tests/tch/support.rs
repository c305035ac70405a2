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
