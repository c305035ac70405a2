//! Tensors that share the storage of another.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr;

use smallvec::SmallVec;

use super::create::{checked_numel, contiguous_strides};
use super::{MaybeCopied, Tensor};
use crate::error::Result;
use crate::torch::abi;

/// A read-only part of another tensor.
pub struct View<'a>(Tensor, PhantomData<&'a Tensor>);

impl Deref for View<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl Tensor {
    /// A view with these sizes, which repeats dims of size 1, and dims that are missing at the end.
    pub fn expanded(&self, sizes: &[usize]) -> Result<impl Deref<Target = Self> + use<'_>> {
        if sizes == self.sizes() {
            return Ok(MaybeCopied::Original(self));
        }
        let mut strides = vec![0; sizes.len()];
        for (dim, &size) in self.sizes().iter().enumerate().filter(|&(_, &size)| size != 1) {
            assert_eq!(size, sizes[dim]);
            strides[dim] = self.strides()[dim];
        }
        checked_numel(sizes, self.dtype)?;
        // SAFETY: the caller can only read the view.
        unsafe { self.alias(sizes, &strides, 0) }.map(MaybeCopied::Copy)
    }

    /// A range of the first dim.
    pub fn part(&self, range: Range<usize>) -> Result<View<'_>> {
        assert!(range.start <= range.end && range.end <= self.sizes()[0]);
        let mut sizes = SmallVec::<[usize; 4]>::from_slice(self.sizes());
        sizes[0] = range.len();
        let start = range.start * self.strides()[0];
        // SAFETY: the view is inside, and can only be read.
        Ok(View(unsafe { self.alias(&sizes, self.strides(), start) }?, PhantomData))
    }

    /// One row (`dim` 0) or column (`dim` 1) of a matrix.
    pub fn line(&self, dim: usize, index: usize) -> Result<View<'_>> {
        assert!(self.rank == 2 && index < self.sizes()[dim]);
        let (size, stride) = (self.sizes()[1 - dim], self.strides()[1 - dim]);
        // SAFETY: the view is inside, and can only be read.
        Ok(View(
            unsafe { self.alias(&[size], &[stride], index * self.strides()[dim]) }?,
            PhantomData,
        ))
    }

    /// A matrix with its two dims swapped.
    pub fn transposed(&self) -> Result<View<'_>> {
        let swapped = |pair: &[usize]| [pair[1], pair[0]];
        assert_eq!(self.rank, 2);
        // SAFETY: the view has the same elements, and can only be read.
        Ok(View(
            unsafe { self.alias(&swapped(self.sizes()), &swapped(self.strides()), 0) }?,
            PhantomData,
        ))
    }

    /// The elements of a contiguous tensor, with other sizes.
    pub fn reshaped(&self, sizes: &[usize]) -> Result<View<'_>> {
        assert!(self.is_contiguous() && checked_numel(sizes, self.dtype)? == self.numel());
        // SAFETY: the view is inside, and can only be read.
        Ok(View(unsafe { self.alias(sizes, &contiguous_strides(sizes), 0) }?, PhantomData))
    }

    /// The first elements of a contiguous tensor, with these sizes.
    pub fn into_front(self, sizes: &[usize]) -> Result<Self> {
        if sizes == self.sizes() {
            return Ok(self);
        }
        assert!(self.is_contiguous() && checked_numel(sizes, self.dtype)? <= self.numel());
        // SAFETY: the alias is inside, and replaces `self`.
        unsafe { self.alias(sizes, &contiguous_strides(sizes), 0) }
    }

    /// The last element of a tensor of ids or offsets. On a GPU, this waits for the stream.
    pub fn last_index(&self) -> Result<i64> {
        let last = self.span().checked_sub(1).expect("the tensor is not empty");
        // SAFETY: the alias is one element of `self`, and is only read.
        unsafe { abi::aoti_torch_item_int64(self.alias(&[], &[], last)?.raw()) }
    }

    /// A tensor on the same storage, `start` elements further on.
    ///
    /// # Safety
    /// The result lies inside `self`. It is not written while another tensor reads or writes the
    /// same elements.
    #[inline]
    pub(in crate::torch) unsafe fn alias(
        &self,
        sizes: &[usize],
        strides: &[usize],
        start: usize,
    ) -> Result<Self> {
        let data = match sizes.contains(&0) {
            true => ptr::null_mut(),
            false => self.data.wrapping_add(start * self.dtype.size()),
        };
        // SAFETY: both arrays have `sizes.len()` entries, and the handle is new.
        unsafe {
            let handle = abi::aoti_torch__reinterpret_tensor(
                self.raw(),
                sizes.len() as i64,
                sizes.as_ptr().cast(),
                strides.as_ptr().cast(),
                start as i64,
            )?;
            Self::from_new_handle(handle, self, sizes.len(), data)
        }
    }
}
