//! Finds the weights of each feature's table, for an op that only reads them.

use std::borrow::Cow;
use std::ptr;

use super::descriptor::{Buffers, Location, Table, TableSet};
use super::format::Format;
use super::storage::Storage;
use crate::common::check;
use crate::cuda::{self, Indices};
use crate::error::Result;
use crate::torch::{MaybeCopied, Tensor, structure};

cuda::declarations!("embedding/tables/features.cuh");

structure! {
    /// The two buffers of weights. One that no table uses is empty.
    pub struct WeightsArgs<'a> {
        pub dev_weights: &'a Tensor,
        pub uvm_weights: &'a Tensor,
    }
}

/// The weights of all features, in contiguous buffers on one device.
pub struct Weights<'a> {
    pub format: Format,
    device: MaybeCopied<'a>,
    host: Option<MaybeCopied<'a>>,
    starts: Starts<'a>,
}

/// The tensors that say where each feature's table begins.
enum Starts<'a> {
    Descriptors(TableSet<'a>),
    /// Without placements, every table is on the device. The offsets count elements.
    Fbgemm {
        placements: Option<&'a Tensor>,
        offsets: &'a Tensor,
    },
}

impl<'a> Weights<'a> {
    pub fn of_module(buffers: WeightsArgs<'a>, tables: TableSet<'a>) -> Result<Self> {
        check::device("the weights", buffers.dev_weights, tables.device())?;
        let weights =
            Self::new(buffers.dev_weights, Some(buffers.uvm_weights), Starts::Descriptors(tables))?;
        let filled = weights.host.as_ref().unwrap_or(&weights.device);
        check::dtype("the weights", filled, &[tables.format.dtype()])?;
        Ok(weights)
    }

    /// Takes FBGEMM's tensors. The split ops add the host's buffer and each table's placement.
    pub fn of_fbgemm(
        dev_weights: &'a Tensor,
        split: Option<(&'a Tensor, &'a Tensor)>,
        offsets: &'a Tensor,
    ) -> Result<Self> {
        let (uvm_weights, placements) = split.unzip();
        let weights = Self::new(dev_weights, uvm_weights, Starts::Fbgemm { placements, offsets })?;
        if let Some(placements) = placements {
            check::indices("weights_placements", placements, dev_weights.device())?;
            check::sizes("weights_placements", placements, offsets.sizes())?;
        }
        Ok(weights)
    }

    fn new(device: &'a Tensor, host: Option<&'a Tensor>, starts: Starts<'a>) -> Result<Self> {
        let host = host.filter(|host| !host.is_empty());
        let format = match host {
            Some(host) if device.is_empty() => Format::of("uvm_weights", host, Format::DTYPES)?,
            _ => Format::of("dev_weights", device, Format::DTYPES)?,
        };
        if let Some(host) = host {
            check::device("uvm_weights", host, device.device())?;
            check::dtype("uvm_weights", host, &[format.dtype()])?;
        }
        let host = host.map(Tensor::contiguous).transpose()?;
        Ok(Self { format, device: device.contiguous()?, host, starts })
    }

    pub fn storage(&self) -> Storage<'_> {
        Storage::to_read(&self.device, self.host.as_deref(), self.format.dtype())
    }

    pub fn on_device(&self) -> FeatureTables {
        let (descriptors, placements, offsets) = match self.starts {
            Starts::Descriptors(tables) => (tables.feature_list(), None, None),
            Starts::Fbgemm { placements, offsets } => (ptr::null(), placements, Some(offsets)),
        };
        FeatureTables {
            buffers: self.storage().buffers,
            descriptors,
            placements: Indices::optional(placements),
            weights_offsets: Indices::optional(offsets),
            format: self.format,
        }
    }

    pub fn on_cpu(&self) -> Result<CpuWeights<'_>> {
        let starts = match self.starts {
            Starts::Descriptors(tables) => CpuStarts::Descriptors(tables.features_on_host()?),
            Starts::Fbgemm { placements, offsets } => CpuStarts::Fbgemm {
                placements: placements.map(Tensor::indices).transpose()?,
                offsets: offsets.indices()?,
            },
        };
        let buffers = [self.device.bytes(), self.host.as_deref().map_or(&[][..], Tensor::bytes)];
        Ok(CpuWeights { format: self.format, buffers, starts })
    }
}

/// [`Weights`] that are on the CPU, as slices.
pub struct CpuWeights<'a> {
    format: Format,
    buffers: [&'a [u8]; 2],
    starts: CpuStarts<'a>,
}

enum CpuStarts<'a> {
    Descriptors(Cow<'a, [Table]>),
    Fbgemm { placements: Option<Cow<'a, [i64]>>, offsets: Cow<'a, [i64]> },
}

/// Rows that lie `stride` bytes apart, up to the end of their buffer.
pub struct StoredRows<'a> {
    pub bytes: &'a [u8],
    pub format: Format,
    pub stride: usize,
}

impl<'a> CpuWeights<'a> {
    /// The rows of a feature of this width, and whether the row cache may hold some of them.
    pub fn of(&self, feature: usize, dim: usize) -> (StoredRows<'a>, bool) {
        let (placement, start, format) = match &self.starts {
            CpuStarts::Descriptors(tables) => {
                let region = tables[feature].weights();
                (region.location.into(), region.start, region.format())
            }
            CpuStarts::Fbgemm { placements, offsets } => (
                placements.as_ref().map_or(Location::Device as i64, |all| all[feature]),
                (offsets[feature] as usize).saturating_mul(self.format.dtype().size()),
                self.format,
            ),
        };
        let buffer = self.buffers[usize::from(placement != Location::Device as i64)];
        let bytes = buffer.get(start..).unwrap_or_default();
        let rows = StoredRows { bytes, format, stride: format.row_bytes(dim) };
        (rows, placement == Location::Cached as i64)
    }
}
