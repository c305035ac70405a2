//! A tensor of any strides that the cache writes in place.

use std::marker::PhantomData;
use std::ptr;

use super::tags::{Strided, WAYS};
use crate::common::check;
use crate::error::Result;
use crate::torch::{Device, Element, InPlace};

/// A value for each location, or a vector. The default has no cell.
#[derive(Clone, Copy)]
pub struct Cells<'a, T>(pub Strided<T>, PhantomData<&'a InPlace>);

// SAFETY: every access is `unsafe`, and its caller keeps other threads away.
unsafe impl<T> Sync for Cells<'_, T> {}

impl<T> Default for Cells<'_, T> {
    fn default() -> Self {
        Self(Strided { data: ptr::null_mut(), set_stride: 0, way_stride: 0, size: 0 }, PhantomData)
    }
}

impl<'a, T: Element> Cells<'a, T> {
    pub fn of_vector(name: &str, tensor: &'a InPlace, len: usize, on: Device) -> Result<Self> {
        Self::of(name, tensor, &[len], on)
    }

    pub fn of_ways(name: &str, tensor: &'a InPlace, num_sets: usize, on: Device) -> Result<Self> {
        Self::of(name, tensor, &[num_sets, WAYS], on)
    }

    fn of(name: &str, tensor: &'a InPlace, sizes: &[usize], on: Device) -> Result<Self> {
        check::device(name, tensor, on)?;
        check::dtype(name, tensor, &[T::DTYPE])?;
        check::sizes(name, tensor, sizes)?;
        check::writable(name, tensor)?;
        let (data, strides) = tensor.as_strided_target();
        let way_stride = strides[sizes.len() - 1];
        let set_stride = if sizes.len() == 2 { strides[0] } else { way_stride.wrapping_mul(WAYS) };
        Ok(Self(
            Strided { data: data.cast(), set_stride, way_stride, size: tensor.numel() },
            PhantomData,
        ))
    }

    pub fn len(&self) -> usize {
        self.0.size
    }

    pub fn exists(&self) -> bool {
        self.len() > 0
    }

    /// # Safety
    /// They are on the CPU, and no other thread writes this one.
    pub unsafe fn get(&self, index: usize) -> Option<T> {
        // SAFETY: the cell is the tensor's.
        self.address(index).map(|cell| unsafe { cell.read_unaligned() })
    }

    /// Does nothing if there is no such cell.
    ///
    /// # Safety
    /// They are on the CPU, no other thread uses this one, and no slice of the op's arguments that
    /// is in use could overlap it.
    pub unsafe fn update(&self, index: usize, change: impl FnOnce(T) -> T) {
        if let Some(cell) = self.address(index) {
            // SAFETY: the cell is the tensor's, and the caller vouches that nothing borrows it.
            unsafe { cell.write_unaligned(change(cell.read_unaligned())) }
        }
    }

    fn address(&self, index: usize) -> Option<*mut T> {
        let Strided { data, set_stride, way_stride, size } = self.0;
        let offset = || index / WAYS * set_stride + index % WAYS * way_stride;
        (index < size).then(|| data.wrapping_add(offset()))
    }
}
