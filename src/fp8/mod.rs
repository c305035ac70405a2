//! `fused_cat_fp8`: joins two bfloat16 halves into rows of 128, and quantises each row to FP8.

#[cfg(feature = "tch")]
mod api;
mod cpu;
#[allow(unsafe_code)]
mod cuda;

#[cfg(feature = "tch")]
pub use api::*;

use self::cuda::ROW_WIDTH;
use crate::common::check;
use crate::common::layout::{Dim, collapse};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

pub(crate) const OPS: &[Op] = &[FUSED_CAT_FP8];

const FUSED_CAT_FP8: Op = op!(
    "fused_cat_fp8(Tensor pe, Tensor nope, bool use_ue8m0=False) -> (Tensor, Tensor)",
    fused_cat,
);

fn fused_cat(pe: &Tensor, nope: &Tensor, use_ue8m0: bool) -> Result<(Tensor, Tensor)> {
    check_halves(pe, nope)?;
    let (pe, nope) = (InputHalf::of(pe)?, InputHalf::of(nope)?);
    let width = pe.width + nope.width;
    ensure!(width == ROW_WIDTH, "head_dim (pe_dim + nope_dim) must be 128, got {width}");
    ensure!(
        pe.len() == nope.len(),
        "pe and nope must have same number of rows. pe: {}, nope: {}",
        pe.len(),
        nope.len()
    );

    let device = pe.tensor.device();
    let mut output = Tensor::empty(&[pe.len(), ROW_WIDTH], DType::F8E4M3, device)?;
    let mut scales = Tensor::empty(&[pe.len(), 1], DType::F32, device)?;
    match device {
        _ if output.is_empty() => {}
        Device::Cpu => cpu::fused_cat(&pe, &nope, use_ue8m0, &mut output, &mut scales),
        Device::Cuda(gpu) => cuda::fused_cat(gpu, &pe, &nope, use_ue8m0, &mut output, &mut scales)?,
    }
    Ok((output, scales))
}

/// Makes TensorRT-LLM's checks, in its order and with its words.
fn check_halves(pe: &Tensor, nope: &Tensor) -> Result<()> {
    let halves = [("pe", pe), ("nope", nope)];
    if pe.device() != nope.device() {
        for (name, half) in halves {
            ensure!(half.device() != Device::Cpu, "{name} must be a CUDA tensor, got one on cpu");
        }
        check::device("nope", nope, pe.device())?;
    }
    for (name, half) in halves {
        let dtype = half.dtype();
        ensure!(dtype == DType::BF16, "{name} must be BF16, got {}", dtype.cpp_name());
    }
    for (name, half) in halves {
        ensure!(half.rank() >= 2, "{name} must be >= 2D, got {}D", half.rank());
    }
    for (name, half) in halves {
        let (width, stride) = (half.sizes()[half.rank() - 1], half.strides()[half.rank() - 1]);
        ensure!(
            stride == 1 || width == 1 || half.is_empty(),
            "{name} must have contiguous innermost dim (stride(-1)==1), got {stride}"
        );
    }
    Ok(())
}

/// `pe` or `nope`, seen as groups of evenly spaced rows. That covers a slice of
/// `[tokens, heads, width]`.
struct InputHalf<'a> {
    tensor: MaybeCopied<'a>,
    groups: Dim,
    rows_of_group: Dim,
    width: usize,
}

impl<'a> InputHalf<'a> {
    fn of(half: &'a Tensor) -> Result<Self> {
        let last = half.rank() - 1;
        let leading =
            |tensor: &Tensor| collapse(&tensor.sizes()[..last], &tensor.strides()[..last]);
        let tensor = half.copy_unless(leading(half).is_some())?;
        let [groups, rows_of_group] = leading(&tensor).expect("a contiguous copy collapses");
        Ok(Self { tensor, groups, rows_of_group, width: half.sizes()[last] })
    }

    fn len(&self) -> usize {
        self.groups.size * self.rows_of_group.size
    }
}
