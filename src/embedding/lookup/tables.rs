//! Where a lookup finds its rows.

use crate::common::check;
use crate::embedding::bags::Bags;
use crate::embedding::format::Format;
use crate::error::{Result, ensure};
use crate::torch::{DType, MaybeCopied, Tensor};

/// The tensors that hold rows, as they arrive.
pub struct Storage<'a> {
    pub dev_weights: &'a Tensor,
    split: Option<Split<'a>>,
}

struct Split<'a> {
    uvm_weights: &'a Tensor,
    placements: &'a Tensor,
    /// Its rows, and the location of each id.
    cache: Option<(&'a Tensor, &'a Tensor)>,
}

impl<'a> Storage<'a> {
    pub fn dense(dev_weights: &'a Tensor) -> Self {
        Self { dev_weights, split: None }
    }

    pub fn split(
        [dev_weights, uvm_weights, cache_weights]: [&'a Tensor; 3],
        placements: &'a Tensor,
        cache_locations: &'a Tensor,
    ) -> Self {
        let cache = (!cache_weights.is_empty()).then_some((cache_weights, cache_locations));
        Self { dev_weights, split: Some(Split { uvm_weights, placements, cache }) }
    }

    /// `cache` is its rows and the location of each id, or nothing.
    pub fn of_module(
        [dev_weights, uvm_weights]: [&'a Tensor; 2],
        placements: &'a Tensor,
        cache: &'a [Tensor],
    ) -> Result<Self> {
        ensure!(
            matches!(cache.len(), 0 | 2),
            "cache must be two tensors or none, got {}",
            cache.len()
        );
        let cache = cache.first().zip(cache.last());
        Ok(Self { dev_weights, split: Some(Split { uvm_weights, placements, cache }) })
    }
}

/// The same once they are checked, with all rows and weights contiguous.
pub struct Tables<'a> {
    pub format: Format,
    pub device: MaybeCopied<'a>,
    pub host: Option<MaybeCopied<'a>>,
    /// Without these, every table is on the device.
    pub placements: Option<&'a Tensor>,
    pub weights_offsets: &'a Tensor,
    pub cache: Option<Cache<'a>>,
    /// In the format of the sums.
    pub sample_weights: Option<MaybeCopied<'a>>,
}

pub struct Cache<'a> {
    pub rows: MaybeCopied<'a>,
    pub format: Format,
    pub locations: &'a Tensor,
}

impl<'a> Tables<'a> {
    /// Callers pass any empty tensor for one that they do not use. `dev_weights` gives the device.
    pub fn new(
        Storage { dev_weights, split }: Storage<'a>,
        weights_offsets: &'a Tensor,
        bags: &Bags,
        sample_weights: Option<&'a Tensor>,
    ) -> Result<Self> {
        let device = dev_weights.device();
        let host = split.as_ref().map(|split| split.uvm_weights).filter(|host| !host.is_empty());
        let format = match host {
            Some(host) if dev_weights.is_empty() => {
                Format::of("uvm_weights", host, Format::DTYPES)?
            }
            _ => Format::of("dev_weights", dev_weights, Format::DTYPES)?,
        };
        if let Some(host) = host {
            check::device("uvm_weights", host, device)?;
            check::dtype("uvm_weights", host, &[format.dtype()])?;
        }
        let placements = split.as_ref().map(|split| split.placements);
        if let Some(placements) = placements {
            check::indices("weights_placements", placements, device)?;
            check::sizes("weights_placements", placements, weights_offsets.sizes())?;
        }
        let cache = split.and_then(|split| split.cache);
        Ok(Self {
            format,
            device: dev_weights.contiguous()?,
            host: host.map(Tensor::contiguous).transpose()?,
            placements,
            weights_offsets,
            cache: cache.map(|cache| Cache::new(cache, format, bags.ids)).transpose()?,
            sample_weights: sample_weights.map(|w| as_sums(w, format, bags.ids)).transpose()?,
        })
    }
}

impl<'a> Cache<'a> {
    fn new(
        (rows, locations): (&'a Tensor, &'a Tensor),
        table_format: Format,
        ids: &Tensor,
    ) -> Result<Self> {
        check::device("lxu_cache_weights", rows, ids.device())?;
        let allowed = if table_format == Format::F64 { &[DType::F64] } else { Format::FLOATS };
        let format = Format::of("lxu_cache_weights", rows, allowed)?;
        check::rank("lxu_cache_weights", rows, 2)?;
        check::indices("lxu_cache_locations", locations, ids.device())?;
        check::sizes("lxu_cache_locations", locations, ids.sizes())?;
        Ok(Self { rows: rows.contiguous()?, format, locations })
    }
}

/// The weights of the ids, contiguous.
pub fn as_sums<'a>(
    weights: &'a Tensor,
    table_format: Format,
    ids: &Tensor,
) -> Result<MaybeCopied<'a>> {
    check::device("indice_weights", weights, ids.device())?;
    check::dtype("indice_weights", weights, &[DType::F32, DType::F16, DType::BF16, DType::F64])?;
    check::sizes("indice_weights", weights, ids.sizes())?;
    weights.contiguous_as(table_format.of_sums().dtype())
}
