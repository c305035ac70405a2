//! Copies a batch's rows, for a backward pass that will come after an update of the tables.

use bytemuck::cast_slice;

use super::cached::{Cache, CachedRows, Home, Purpose};
use super::storage::{Storage, TableLayout};
use super::{Lookup, cuda, keys_of};
use crate::error::Result;
use crate::torch::{DType, Device, Tensor, parallel};

impl Lookup<'_> {
    /// float32 `[ids, max_dim]`, with zeros where an id has no row or a narrower one.
    pub(super) fn kept_rows(&self, weights: Storage) -> Result<Tensor> {
        let (keys, device) = (keys_of(&self.batch, None)?, self.batch.device);
        let mut rows =
            Tensor::empty(&[keys.numel(), self.batch.shape.max_dim], DType::F32, device)?;
        if rows.is_empty() {
            return Ok(rows);
        }
        let cached = &Cache::rows_of(self, &keys, Purpose::Reading)?;
        match device {
            Device::Cpu => self.copy_on_cpu(&keys.indices()?, weights, cached, rows.elements_mut()),
            Device::Cuda(gpu) => cuda::kept_rows(gpu, self, &keys, weights, cached, &mut rows)?,
        }
        Ok(rows)
    }

    fn copy_on_cpu(&self, keys: &[i64], weights: Storage, cached: &CachedRows, rows: &mut [f32]) {
        let (tables, locations) = (cast_slice(self.tables.bytes()), cached.locations_on_host());
        let (width, no_key) = (self.batch.shape.max_dim, self.batch.shape.num_rows as i64);
        let task_len = parallel::task_len(keys.len(), size_of::<f32>() * width);
        parallel::for_each(rows.chunks_mut(task_len * width).enumerate(), |(task, rows)| {
            rows.fill(0.0);
            let copies = (task * task_len..).zip(rows.chunks_mut(width));
            for (position, copy) in copies.filter(|(position, _)| keys[*position] != no_key) {
                let TableLayout { first_row, dim, places } =
                    tables[TableLayout::number_of(tables, keys[position])];
                let row = (keys[position] - first_row) as usize;
                let home = Home { storage: &weights, place: places[0], row, dim };
                if let Some((stored, format)) = cached.locate(locations.get(position), 0, home) {
                    // SAFETY: the row lies inside its buffer, which this op does not write.
                    format.decode(unsafe { &*stored }, &mut copy[..dim]);
                }
            }
        });
    }
}
