//! Turns the list of each bag's rows into the list of each row's bags, for a backward pass.

#[allow(unsafe_code)]
mod cuda;

use self::cuda::Info;
use super::runs::{RunOutputs, Runs};
use crate::common::check;
use crate::common::offsets::SegmentPosition;
use crate::common::sort::Sort;
use crate::embedding::batch::{Bags, count_features};
use crate::error::{Result, ensure, invalid};
use crate::torch::{DType, Device, Op, Tensor, op, parallel};

/// Each id's row; the rows and the infos in sorted order; and the runs' rows, lengths, number and
/// starts.
type Transposed = (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor);

pub const TRANSPOSE: Op = op!(
    "transpose_embedding_input(Tensor hash_size_cumsum, int total_hash_size_bits, Tensor indices, \
     Tensor offsets, bool nobag=False, Tensor? vbe_b_t_map=None, int info_B_num_bits=26, \
     int info_B_mask=0x2FFFFFF, int total_unique_indices=-1, bool is_index_select=False, \
     Tensor? total_L_offsets=None, int fixed_L_per_warp=0, int num_warps_per_feature=0) \
     -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    transpose,
);

/// The mask follows from the number of bits, and the last two only divide FBGEMM's work.
#[expect(clippy::too_many_arguments, reason = "FBGEMM's schema")]
pub fn transpose(
    first_rows: &Tensor,
    row_bits: i64,
    ids: &Tensor,
    offsets: &Tensor,
    is_unpooled: bool,
    bag_infos: Option<&Tensor>,
    sample_bits: i64,
    _sample_mask: i64,
    num_runs: i64,
    is_index_select: bool,
    feature_offsets: Option<&Tensor>,
    _ids_per_warp: i64,
    _warps_per_feature: i64,
) -> Result<Transposed> {
    let device = ids.device();
    let num_features = count_features("hash_size_cumsum", first_rows, 1, device)?;
    ensure!(
        (0..=32).contains(&sample_bits),
        "info_B_num_bits must be from 0 to 32, got {sample_bits}"
    );
    let bag_infos = bag_infos.filter(|_| !is_index_select);
    let bags = if is_index_select {
        let offsets =
            feature_offsets.ok_or_else(|| invalid!("is_index_select needs total_L_offsets"))?;
        check::indices("total_L_offsets", offsets, device)?;
        check::sizes("total_L_offsets", offsets, first_rows.sizes())?;
        Bags::new(ids, offsets, num_features, device)?
    } else if let Some(bag_infos) = bag_infos {
        let bags = Bags::of_any_features(ids, offsets, device)?;
        check::indices("vbe_b_t_map", bag_infos, device)?;
        check::sizes("vbe_b_t_map", bag_infos, &[bags.count()])?;
        bags
    } else {
        Bags::new(ids, offsets, num_features, device)?
    };
    let (info, info_stride) = match bag_infos {
        _ if is_index_select => (Info::PositionInBag, num_features),
        _ if is_unpooled => (Info::Position, num_features),
        Some(_) => (Info::Mapped, 0),
        None => {
            ensure!(
                bags.batch_size <= 1 << sample_bits && num_features <= 1 << (32 - sample_bits),
                "info_B_num_bits must leave room for B = {} and T = {num_features} in 32 bits, got \
                 {sample_bits}. get_infos_metadata chooses it",
                bags.batch_size
            );
            (Info::Sample, 1 << sample_bits)
        }
    };
    let capacity = match num_runs {
        -1 => ids.numel(),
        _ => check::size("total_unique_indices", num_runs)?,
    };
    let bag_infos = bag_infos.map(|infos| (infos, sample_bits as u32));
    Origins { bags, first_rows, bag_infos, info, info_stride }.transpose(row_bits, capacity)
}

pub const TRANSPOSE_WITH_BAG_NUMBERS: Op = op!(
    "_transpose_embedding_input__2022(Tensor hash_size_cumsum, int total_hash_size_bits, \
     Tensor indices, Tensor offsets, bool nobag) \
     -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    transpose_with_bag_numbers,
);

pub fn transpose_with_bag_numbers(
    first_rows: &Tensor,
    row_bits: i64,
    ids: &Tensor,
    offsets: &Tensor,
    is_unpooled: bool,
) -> Result<Transposed> {
    let num_features = count_features("hash_size_cumsum", first_rows, 1, ids.device())?;
    let bags = Bags::new(ids, offsets, num_features, ids.device())?;
    let (info, info_stride) = match is_unpooled {
        true => (Info::Position, num_features),
        false => (Info::Sample, bags.batch_size),
    };
    Origins { bags, first_rows, bag_infos: None, info, info_stride }
        .transpose(row_bits, ids.numel())
}

/// The bags that the ids come from, and how an id's info names its bag.
struct Origins<'a> {
    bags: Bags<'a>,
    first_rows: &'a Tensor,
    /// Each bag's info, and the shift that leaves the feature of one.
    bag_infos: Option<(&'a Tensor, u32)>,
    info: Info,
    info_stride: usize,
}

impl Origins<'_> {
    fn transpose(&self, row_bits: i64, capacity: usize) -> Result<Transposed> {
        let Bags { ids, offsets, .. } = self.bags;
        check::countable("indices", ids)?;
        check::countable("offsets", offsets)?;
        let (dtype, device) = (ids.dtype(), ids.device());
        let max_bits = if dtype == DType::I32 { 31 } else { 64 };
        ensure!(
            (0..=max_bits).contains(&row_bits),
            "total_hash_size_bits must be from 0 to {max_bits} for {dtype} indices, got {row_bits}"
        );

        let is_pooled = matches!(self.info, Info::Sample | Info::Mapped);
        let mut rows = Tensor::empty(ids.sizes(), dtype, device)?;
        let mut infos =
            Tensor::empty(ids.sizes(), if is_pooled { DType::I32 } else { DType::I64 }, device)?;
        match device {
            _ if ids.is_empty() => {}
            Device::Cpu => self.linearize_on_cpu(&mut rows, &mut infos)?,
            Device::Cuda(gpu) => cuda::linearize(gpu, self, &mut rows, &mut infos)?,
        }
        let (sorted_rows, infos) = Sort::on_low_bits(&rows, row_bits as u32).pairs(&infos)?;
        let all = RunOutputs { lengths: true, starts: true, keys: true };
        let Runs { values, lengths: Some(lengths), starts: Some(starts), count, keys: Some(keys) } =
            Runs::of(sorted_rows, capacity, dtype, all)?
        else {
            unreachable!("all were wanted");
        };
        Ok((rows, keys, infos, values, lengths, count, starts))
    }

    fn linearize_on_cpu(&self, rows: &mut Tensor, infos: &mut Tensor) -> Result<()> {
        const ITEM_BYTES: usize = 32;
        let Bags { ids, offsets, batch_size, .. } = self.bags;
        let (ids, offsets, first_rows) =
            (ids.indices()?, offsets.indices()?, self.first_rows.indices()?);
        let bag_infos = self.bag_infos.map(|(infos, _)| infos.indices()).transpose()?;
        let num_features = first_rows.len() - 1;

        // An id's feature and its info, if it is in a bag and is no padding.
        let origin = |position: usize| {
            let (bag, index) = SegmentPosition::of(position, &offsets).inside()?;
            let (feature, bag_info) = match bag_infos.as_deref().zip(self.bag_infos) {
                Some((infos, (_, shift))) => (infos[bag] as u32 as usize >> shift, infos[bag]),
                None => (bag / batch_size, 0),
            };
            let (major, minor) = match self.info {
                Info::Sample => (feature, bag % batch_size),
                Info::Mapped => (0, bag_info as usize),
                Info::Position => (position, feature),
                Info::PositionInBag => (index, feature),
            };
            let info = major.wrapping_mul(self.info_stride).wrapping_add(minor);
            (feature < num_features && ids[position] >= 0).then_some((feature, info as i64))
        };
        parallel::fill_indices(rows, ITEM_BYTES, |position| match origin(position) {
            Some((feature, _)) => first_rows[feature].wrapping_add(ids[position]),
            None => first_rows[num_features],
        });
        parallel::fill_indices(infos, ITEM_BYTES, |position| {
            origin(position).map_or(-1, |(_, info)| info)
        });
        Ok(())
    }
}
