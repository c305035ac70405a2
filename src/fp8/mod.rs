//! TensorRT-LLM's indexer: it joins two bfloat16 halves into rows of 128, quantises each row, and
//! keeps the keys in a cache.

#[cfg(feature = "tch")]
mod api;
mod cpu;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod scatter;

#[cfg(feature = "tch")]
pub use api::*;

use self::cuda::ROW_WIDTH;
use crate::common::check;
use crate::common::layout::{Dim, collapse};
use crate::error::{Result, ensure};
use crate::torch::{DType, Device, MaybeCopied, Op, Tensor, op};

pub(crate) const OPS: &[Op] = &[FUSED_CAT_FP8, FUSED_CAT_FP4, scatter::SCATTER];

#[derive(Clone, Copy)]
enum Format {
    Fp8 { power_of_two_scale: bool },
    Fp4,
}

const FUSED_CAT_FP8: Op =
    op!("fused_cat_fp8(Tensor pe, Tensor nope, bool use_ue8m0=False) -> (Tensor, Tensor)", to_fp8,);

fn to_fp8(pe: &Tensor, nope: &Tensor, use_ue8m0: bool) -> Result<(Tensor, Tensor)> {
    fused_cat(pe, nope, Format::Fp8 { power_of_two_scale: use_ue8m0 })
}

const FUSED_CAT_FP4: Op = op!("fused_cat_fp4(Tensor pe, Tensor nope) -> (Tensor, Tensor)", to_fp4);

fn to_fp4(pe: &Tensor, nope: &Tensor) -> Result<(Tensor, Tensor)> {
    fused_cat(pe, nope, Format::Fp4)
}

fn fused_cat(pe: &Tensor, nope: &Tensor, format: Format) -> Result<(Tensor, Tensor)> {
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
    let (row_bytes, dtype, scale_dtype) = match format {
        Format::Fp8 { .. } => (ROW_WIDTH, DType::F8E4M3, DType::F32),
        Format::Fp4 => (ROW_WIDTH / 2, DType::I8, DType::I32),
    };
    let mut output = Tensor::empty(&[pe.len(), row_bytes], dtype, device)?;
    let mut scales = Tensor::empty(&[pe.len(), 1], scale_dtype, device)?;
    match device {
        _ if output.is_empty() => {}
        Device::Cpu => cpu::fused_cat(&pe, &nope, format, &mut output, &mut scales),
        Device::Cuda(gpu) => cuda::fused_cat(gpu, &pe, &nope, format, &mut output, &mut scales)?,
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
