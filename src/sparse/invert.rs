//! The inverse of a permutation.

use crate::common::check::{self, Item};
use crate::cuda::{self, Indices, Status, Stream};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, Element, Op, Tensor, op};

/// The twin of the struct in `csrc/sparse/invert.cu`.
#[repr(C)]
struct InvertArgs {
    permute: Indices,
    inverse: *mut u8,
}

const _: () = assert!(size_of::<InvertArgs>() == 40);

unsafe extern "C" {
    fn serrate_invert(args: &InvertArgs, stream: Stream) -> Status;
}

pub const INVERT: Op = op!("invert_permute(Tensor permute) -> Tensor", invert);

pub fn invert(permute: &Tensor) -> Result<Tensor> {
    let (dtype, device) = (permute.dtype(), permute.device());
    check::indices("permute", permute, device)?;
    if dtype == DType::I32 {
        check::countable("permute", permute)?;
    }
    let mut inverse = Tensor::empty(permute.sizes(), dtype, device)?;
    match device {
        _ if inverse.is_empty() => {}
        Device::Cpu if dtype == DType::I32 => scatter(permute, &mut inverse, |i| i as i32)?,
        Device::Cpu => scatter(permute, &mut inverse, |i| i)?,
        Device::Cuda(gpu) => {
            let args = InvertArgs { permute: Indices::of(permute), inverse: inverse.as_mut_ptr() };
            // SAFETY: both are on `gpu`, and have one dtype and one size, which is not zero.
            unsafe { cuda::launch(gpu, serrate_invert, &args) }?;
        }
    }
    Ok(inverse)
}

fn scatter<T>(permute: &Tensor, inverse: &mut Tensor, cast: impl Fn(i64) -> T) -> Result<()>
where
    T: Element + PartialEq + Into<i64>,
{
    let (permute, inverse) = (permute.contiguous()?, inverse.elements_mut::<T>());
    let places = (0..).zip(permute.elements::<T>().iter().map(|&place| place.into()));
    let unnamed = cast(-1);
    inverse.fill(unnamed);
    for (i, place) in places.clone() {
        inverse[check::below(Item("permute", i as usize), place, inverse.len())?] = cast(i);
    }
    // A repeated entry leaves a gap, which is cheaper to look for than to read before each store.
    if inverse.contains(&unnamed) {
        for (i, place) in places {
            let is_last = inverse[place as usize] == cast(i);
            ensure!(is_last, "permute must not repeat an entry, got {place} twice");
        }
    }
    Ok(())
}
