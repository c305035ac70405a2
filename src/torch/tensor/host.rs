//! The memory of CPU tensors as slices.
//!
//! A slice runs from the first element to the last in memory, so the tensor's strides index it.

use std::borrow::Cow;
use std::ptr::{self, NonNull};

use super::Tensor;
use crate::error::Result;
use crate::list;
use crate::torch::{DType, Device, Dim, Element};

impl Tensor {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the span lies inside the storage, which lives as long as `self`.
        unsafe { &*self.host_span() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and nobody else can see a tensor that we may borrow mutably.
        unsafe { &mut *self.host_span() }
    }

    pub fn elements<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice(self.bytes())
    }

    pub fn elements_mut<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    /// Returns ids or offsets as int64, with a copy unless they are contiguous int64 already. They
    /// must be one stride apart.
    pub fn indices(&self) -> Result<Cow<'_, [i64]>> {
        let Dim { size: len, stride } = self.flat().expect("the indices are one stride apart");
        match self.dtype {
            DType::I64 if stride == 1 || len <= 1 => Ok(Cow::Borrowed(self.elements())),
            DType::I64 => widened::<i64>(self.elements(), len, stride),
            _ => widened::<i32>(self.elements(), len, stride),
        }
    }

    fn host_span(&self) -> *mut [u8] {
        assert_eq!(self.device, Device::Cpu);
        // Even an empty slice must be aligned for the type that it is cast to.
        let data = NonNull::new(self.data).unwrap_or(NonNull::<u128>::dangling().cast());
        ptr::slice_from_raw_parts_mut(data.as_ptr(), self.span() * self.dtype.size())
    }
}

fn widened<T>(elements: &[T], len: usize, stride: usize) -> Result<Cow<'static, [i64]>>
where
    T: Copy + Into<i64>,
{
    let mut copy = list::with_capacity(len)?;
    match stride {
        1 => copy.extend(elements.iter().map(|&element| element.into())),
        _ => copy.extend((0..len).map(|index| elements[index * stride].into())),
    }
    Ok(Cow::Owned(copy))
}
