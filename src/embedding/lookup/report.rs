//! Counts a module's bad ids and offsets, and raises for the first if that is wanted.

use std::borrow::Cow;

use super::cuda;
use crate::common::check;
use crate::cuda::upload;
use crate::embedding::batch::{Bags, Block, FaultCounter, Faults, Repaired};
use crate::error::{Error, Result};
use crate::torch::{DType, Device, InPlace, Tensor, structure};

structure! {
    /// What becomes of a batch's faults.
    pub struct ReportArgs<'a> {
        /// Whether the first fault is an error. That makes the host wait for a GPU.
        pub is_fatal: bool,
        /// This int64 gets the number of faults.
        pub fault_count: Option<&'a InPlace>,
        /// If there is a fault and a count, this int64 becomes the number of its feature plus 1.
        pub fault_flag: Option<&'a InPlace>,
    }
}

impl ReportArgs<'_> {
    pub fn check(&self, on: Device) -> Result<()> {
        let mut counters = self.fault_count.iter().chain(&self.fault_flag);
        counters.try_for_each(|counter| check::counter("bounds_check_warning", counter, on))
    }

    /// The kernel counts the faults. The host repeats its repairs only to describe a fatal one.
    pub fn on_gpu<'b>(
        &self,
        gpu: i32,
        launch: impl FnOnce(FaultCounter) -> Result<()>,
        repair: impl FnOnce() -> Result<Repaired<'b>>,
    ) -> Result<()> {
        let own_count = self.is_fatal.then(|| Tensor::zeros(&[1], DType::I64, Device::Cuda(gpu)));
        let mut own_count = own_count.transpose()?;
        launch(cuda::fault_counter(gpu, own_count.as_mut(), self.fault_count, self.fault_flag)?)?;
        match own_count {
            Some(count) if count.last_index()? > 0 => raise_first(&repair()?.faults),
            _ => Ok(()),
        }
    }

    /// `look_up` gets the repaired bags.
    #[allow(unsafe_code)]
    pub fn on_cpu(
        &self,
        bags: Bags,
        Repaired { ids, offsets, blocks, faults, .. }: Repaired,
        look_up: impl FnOnce(Bags, &[Block]) -> Result<()>,
    ) -> Result<()> {
        if self.is_fatal {
            raise_first(&faults)?;
        }
        let copy = |values: Cow<[i64]>| (faults.count > 0).then(|| upload(&values, Device::Cpu));
        let (ids, offsets) = (copy(ids).transpose()?, copy(offsets).transpose()?);
        let (ids, offsets) = ids.as_ref().zip(offsets.as_ref()).unwrap_or((bags.ids, bags.offsets));
        look_up(Bags { ids, offsets, ..bags }, &blocks)?;
        if let Some(count) = self.fault_count {
            let flag = self.fault_flag.filter(|_| faults.count > 0);
            // SAFETY: the kernels have returned, and with them every slice of an argument.
            unsafe {
                count.store_index(&[0], faults.count as i64);
                flag.inspect(|flag| flag.store_index(&[0], faults.feature as i64 + 1));
            }
        }
        Ok(())
    }
}

fn raise_first(faults: &Faults) -> Result<()> {
    faults.first.clone().map(Error::Invalid).map_or(Ok(()), Err)
}
