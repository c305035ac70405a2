//! Finds the weights of each feature's table, for an op that only reads them.

use std::borrow::Cow;
use std::ptr;

use super::descriptor::{Buffers, Location, Region, Table, TableSet};
use super::format::Format;
use super::minifloat::Minifloat;
use super::served::{CpuServedTables, ServedFormat, ServedTables};
use super::storage::{OwnBuffers, Storage};
use crate::common::check;
use crate::common::number::Wide;
use crate::cuda::{self, Indices};
use crate::error::Result;
use crate::torch::{DType, MaybeCopied, Tensor, structure};

cuda::declarations!("embedding/tables/features.cuh");

structure! {
    /// The buffers of weights. One that no table uses is empty.
    pub struct WeightsArgs<'a> {
        pub dev_weights: &'a Tensor,
        pub uvm_weights: &'a Tensor,
        /// Either each table has an entry, or none has a buffer of its own.
        pub own_weights: &'a [Tensor],
    }
}

/// The weights of all features, in contiguous buffers on one device.
pub struct Weights<'a> {
    /// For served tables, this only says that the buffers hold bytes.
    pub format: Format,
    pub served: Option<ServedTables<'a>>,
    device: MaybeCopied<'a>,
    host: Option<MaybeCopied<'a>>,
    own: OwnBuffers<'a>,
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
        let dtype = tables.format.dtype();
        check::dtype("the weights", filled, &[dtype])?;
        let own = OwnBuffers::to_read("the weights", buffers.own_weights, dtype, tables.device())?;
        Ok(Self { own, ..weights })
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

    /// Makes these the buffers of served tables.
    pub fn serving(self, tables: ServedTables<'a>) -> Result<Self> {
        check::dtype("the weights", self.host.as_ref().unwrap_or(&self.device), &[DType::U8])?;
        Ok(Self { served: Some(tables), ..self })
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
        Ok(Self {
            format,
            served: None,
            device: device.contiguous()?,
            host,
            own: OwnBuffers::default(),
            starts,
        })
    }

    pub fn storage(&self) -> Storage<'_> {
        Storage::to_read(&self.device, self.host.as_deref(), self.format.dtype())
            .with_own(&self.own, 0..self.own.count())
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
        let served = self.served.as_ref().map(ServedTables::on_cpu).transpose()?;
        Ok(CpuWeights { format: self.format, served, storage: self.storage(), starts })
    }
}

/// [`Weights`] that are on the CPU.
pub struct CpuWeights<'a> {
    format: Format,
    served: Option<CpuServedTables<'a>>,
    storage: Storage<'a>,
    starts: CpuStarts<'a>,
}

enum CpuStarts<'a> {
    Descriptors(Cow<'a, [Table]>),
    Fbgemm { placements: Option<Cow<'a, [i64]>>, offsets: Cow<'a, [i64]> },
}

/// Rows that lie `stride` bytes apart, up to the end of their buffer.
pub struct StoredRows<'a> {
    pub bytes: &'a [u8],
    pub format: AnyFormat,
    pub stride: usize,
}

#[derive(Clone, Copy)]
pub enum AnyFormat {
    Plain(Format),
    Served(ServedFormat, Minifloat),
}

impl AnyFormat {
    /// Decodes the values of a row of `dim` from `column` on. `S` is the type of the format's sums.
    #[inline(always)]
    pub fn decode<S: Wide>(self, row: &[u8], dim: usize, column: usize, values: &mut [S]) {
        match self {
            Self::Plain(format) => format.decode(row, dim, column, values),
            Self::Served(format, fp8) => {
                format.decode(fp8, row, column, bytemuck::cast_slice_mut(values))
            }
        }
    }

    /// The dtype of a row's bytes, if they are its values as they are.
    pub fn as_dtype(self) -> Option<DType> {
        match self {
            Self::Plain(format) => Some(format.dtype()),
            Self::Served(ServedFormat::F32, _) => Some(DType::F32),
            Self::Served(ServedFormat::F16, _) => Some(DType::F16),
            Self::Served(..) => None,
        }
    }
}

impl<'a> CpuWeights<'a> {
    /// The rows of a feature of this width, and whether the row cache may hold some of them.
    #[allow(unsafe_code)]
    pub fn of(&self, feature: usize, dim: usize) -> (StoredRows<'a>, bool) {
        let region = match &self.starts {
            CpuStarts::Descriptors(tables) => *tables[feature].weights(),
            CpuStarts::Fbgemm { placements, offsets } => {
                let location = match placements.as_ref().map(|all| all[feature]) {
                    None => Location::Device,
                    Some(code) if code == Location::Device as i64 => Location::Device,
                    Some(code) if code == Location::Cached as i64 => Location::Cached,
                    // The served tables of a module on the CPU travel as the device's.
                    Some(code) if self.served.is_some() && code != Location::Managed as i64 => {
                        Location::Device
                    }
                    Some(_) => Location::Host,
                };
                let start = (offsets[feature] as usize).saturating_mul(self.format.dtype().size());
                // Only its start is read, since these rows may be wider than a module's.
                Region::new(self.format, 0, location, start)
            }
        };
        // SAFETY: an op that has `Weights` writes no table.
        let (bytes, format) = (unsafe { self.storage.bytes_from(&region) }, region.format());
        let rows = match &self.served {
            Some(served) => {
                let (bytes, stride) = served.rows_of(feature, dim, bytes);
                StoredRows {
                    bytes,
                    format: AnyFormat::Served(served.formats[feature], served.fp8),
                    stride,
                }
            }
            None => StoredRows {
                bytes,
                format: AnyFormat::Plain(format),
                stride: format.row_bytes(dim),
            },
        };
        (rows, region.is_at(Location::Cached))
    }
}
