//! Table-batched embeddings: one call looks up and pools the bags of many features.

mod cpu;
mod cuda;

use crate::check;
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op};

pub const OPS: &[Op] = &[DENSE_FORWARD];

const MAX_TOTAL_DIM: usize = i32::MAX as usize;

const DENSE_FORWARD: Op = op!(
    "dense_embedding_codegen_forward_unweighted_cuda(Tensor dev_weights, Tensor weights_offsets, \
     Tensor D_offsets, SymInt total_D, SymInt max_D, Tensor indices, Tensor offsets, \
     int pooling_mode, int output_dtype, bool is_experimental) -> Tensor",
    dense_forward,
);

/// One kernel serves every width, so it needs neither `max_D` nor `is_experimental`.
#[expect(clippy::too_many_arguments, reason = "FBGEMM's schema")]
fn dense_forward(
    weights: &Tensor,
    weights_offsets: &Tensor,
    dim_offsets: &Tensor,
    total_dim: i64,
    _max_dim: i64,
    ids: &Tensor,
    offsets: &Tensor,
    pooling_mode: i64,
    output_dtype: i64,
    _is_experimental: bool,
) -> Result<Tensor> {
    let device = weights.device();
    let features = Features::new(weights_offsets, dim_offsets, total_dim, device)?;
    let bags = Bags::new(ids, offsets, &features, device)?;
    let pooling = Pooling::from_mode(pooling_mode)?;
    let table_precision = Precision::of_tables(weights)?;
    let output_precision = Precision::from_sparse_type(output_dtype)?;
    let weights = &weights.contiguous()?;
    let lookup = Lookup { weights, table_precision, features, bags, pooling, output_precision };

    let sizes = [lookup.bags.batch_size, lookup.features.total_dim];
    let mut output = Tensor::empty(&sizes, output_precision.dtype(), device)?;
    match device {
        _ if output.is_empty() => {}
        Device::Cpu => cpu::forward(&lookup, &mut output)?,
        Device::Cuda(gpu) => cuda::forward(gpu, &lookup, &mut output)?,
    }
    Ok(output)
}

/// The checked arguments of a pooled lookup, all on one device.
struct Lookup<'a> {
    /// Every table, back to back and contiguous.
    weights: &'a Tensor,
    table_precision: Precision,
    features: Features<'a>,
    bags: Bags<'a>,
    pooling: Pooling,
    output_precision: Precision,
}

/// For each feature, where its table begins and which output columns it has.
struct Features<'a> {
    count: usize,
    weights_offsets: &'a Tensor,
    dim_offsets: &'a Tensor,
    total_dim: usize,
}

impl<'a> Features<'a> {
    fn new(
        weights_offsets: &'a Tensor,
        dim_offsets: &'a Tensor,
        total_dim: i64,
        device: Device,
    ) -> Result<Self> {
        check::indices("weights_offsets", weights_offsets, device)?;
        check::indices("D_offsets", dim_offsets, device)?;
        let count = weights_offsets.numel();
        ensure!(count > 0, "weights_offsets must have at least one entry, got none");
        ensure!(
            dim_offsets.numel() == count + 1,
            "D_offsets must have {} entries, one more than weights_offsets, got {}",
            count + 1,
            dim_offsets.numel()
        );
        let total_dim = check::size("total_D", total_dim)?;
        ensure!(total_dim <= MAX_TOTAL_DIM, "total_D must be below 2^31, got {total_dim}");
        Ok(Self { count, weights_offsets, dim_offsets, total_dim })
    }
}

/// Bag `(feature, sample)` is `ids[offsets[i]..offsets[i + 1]]`, `i = feature * batch_size + sample`.
struct Bags<'a> {
    ids: &'a Tensor,
    offsets: &'a Tensor,
    batch_size: usize,
}

impl<'a> Bags<'a> {
    fn new(ids: &'a Tensor, offsets: &'a Tensor, features: &Features, on: Device) -> Result<Self> {
        check::indices("indices", ids, on)?;
        check::indices("offsets", offsets, on)?;
        let (len, count) = (offsets.numel(), features.count);
        ensure!(
            len > 0 && (len - 1) % count == 0,
            "offsets must have T * B + 1 entries for the T = {count} features, got {len}"
        );
        Ok(Self { ids, offsets, batch_size: (len - 1) / count })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    Sum,
    Mean,
}

impl Pooling {
    fn from_mode(mode: i64) -> Result<Self> {
        match mode {
            0 => Ok(Self::Sum),
            1 => Ok(Self::Mean),
            _ => Err(invalid!("pooling_mode must be 0 (SUM) or 1 (MEAN), got {mode}")),
        }
    }
}

/// FBGEMM's `SparseType`, and the twin of the enum in `csrc/embedding/output.cuh`.
#[repr(i32)]
#[derive(Clone, Copy)]
enum Precision {
    F32 = 0,
    F16 = 1,
    BF16 = 5,
}

impl Precision {
    const ALL: [Self; 3] = [Self::F32, Self::F16, Self::BF16];

    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }

    fn of_tables(weights: &Tensor) -> Result<Self> {
        let dtype = weights.dtype();
        Self::ALL.into_iter().find(|precision| precision.dtype() == dtype).ok_or_else(|| {
            invalid!("dev_weights must be float32 or float16 or bfloat16, got {dtype}")
        })
    }

    fn from_sparse_type(code: i64) -> Result<Self> {
        Self::ALL.into_iter().find(|&precision| precision as i64 == code).ok_or_else(|| {
            invalid!("output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got {code}")
        })
    }
}
