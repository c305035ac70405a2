//! An owned reference to an `at::Tensor`.

mod copy;
mod create;
mod host;
mod in_place;
mod view;

use std::mem::ManuallyDrop;
use std::slice;

pub use copy::MaybeCopied;
pub use in_place::{InPlace, Undeclared};

use super::abi::{self, Handle};
use super::{DType, Device, Dim, collapse};
use crate::error::{Result, ensure, invalid};

/// A strided CPU or CUDA tensor whose elements all lie inside its storage.
///
/// Ops only borrow their arguments, and there is no `Clone`. So a `&mut Tensor` is always one that
/// the op has allocated, and that nobody else can see.
pub struct Tensor {
    handle: OwnedHandle,
    data: *mut u8,
    dtype: DType,
    device: Device,
    rank: usize,
    sizes: *const usize,
    strides: *const usize,
}

// SAFETY: PyTorch counts references atomically, and `&Tensor` only reads.
unsafe impl Sync for Tensor {}

struct OwnedHandle(Handle);

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        let _ = unsafe { abi::aoti_torch_delete_tensor_object(self.0) };
    }
}

impl Tensor {
    /// Reads the metadata once, so that no accessor can fail. An error completes a sentence that
    /// begins with the argument's name.
    ///
    /// # Safety
    /// `raw` is a tensor handle that the caller owns. It is consumed, on failure too.
    #[inline]
    pub(super) unsafe fn from_handle(raw: Handle) -> Result<Self> {
        let handle = OwnedHandle(raw);
        // SAFETY: `handle` keeps the tensor, with its sizes and strides, alive.
        unsafe {
            let Some(dtype) = abi::codes().dtype(abi::aoti_torch_get_dtype(raw)?) else {
                ensure!(abi::aoti_torch_is_defined(raw)?, "must be a tensor, got None");
                return Err(invalid!("has a dtype that no serrate op takes"));
            };
            let device = Device::from_code(
                abi::aoti_torch_get_device_type(raw)?,
                abi::aoti_torch_get_device_index(raw)?,
            );
            let tensor = Self {
                handle,
                dtype,
                device: device.ok_or_else(|| invalid!("must be a CPU or CUDA tensor"))?,
                rank: abi::aoti_torch_get_dim(raw)? as usize,
                sizes: abi::aoti_torch_get_sizes(raw)?.cast(),
                strides: abi::aoti_torch_get_strides(raw)?.cast(),
                data: std::ptr::null_mut(),
            };
            tensor.with_data()
        }
    }

    /// Wraps a tensor that we have just made, of which only the layout needs reading.
    ///
    /// # Safety
    /// The caller owns the tensor handle `raw`, and the other arguments describe that tensor.
    #[inline]
    unsafe fn from_new_handle(
        raw: Handle,
        like: &Self,
        rank: usize,
        data: *mut u8,
    ) -> Result<Self> {
        let (handle, dtype, device) = (OwnedHandle(raw), like.dtype, like.device);
        // SAFETY: `handle` keeps the tensor, with its sizes and strides, alive.
        let (sizes, strides) =
            unsafe { (abi::aoti_torch_get_sizes(raw)?, abi::aoti_torch_get_strides(raw)?) };
        Ok(Self { handle, data, dtype, device, rank, sizes: sizes.cast(), strides: strides.cast() })
    }

    /// Reads the address, if the elements fit the storage. Sharded training frees storages under
    /// live tensors, so a storage may be too small.
    #[inline(always)]
    fn with_data(mut self) -> Result<Self> {
        let span = self.span();
        if span > 0 {
            // SAFETY: the handle is a live, strided tensor.
            unsafe {
                let offset = abi::aoti_torch_get_storage_offset(self.raw())? as usize;
                let held = abi::aoti_torch_get_storage_size(self.raw())? as usize;
                let needed = (offset + span) * self.dtype.size();
                ensure!(needed <= held, "needs a storage of {needed} bytes, got one of {held}");
                self.data = abi::torch_get_const_data_ptr(self.raw())?.cast_mut().cast();
            }
        }
        Ok(self)
    }

    pub(super) fn into_handle(self) -> Handle {
        ManuallyDrop::new(self.handle).0
    }

    fn raw(&self) -> Handle {
        self.handle.0
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn sizes(&self) -> &[usize] {
        // SAFETY: the tensor owns `rank` sizes, none of them negative.
        unsafe { slice::from_raw_parts(self.sizes, self.rank) }
    }

    /// The sizes as an op takes them.
    pub fn shape(&self) -> &[i64] {
        bytemuck::cast_slice(self.sizes())
    }

    /// The strides are in elements.
    pub fn strides(&self) -> &[usize] {
        // SAFETY: the tensor owns `rank` strides, none of them negative.
        unsafe { slice::from_raw_parts(self.strides, self.rank) }
    }

    /// The stride of `dim` in bytes, or 0 if it has one index only and its stride means nothing.
    pub fn stride_bytes(&self, dim: usize) -> usize {
        if self.sizes()[dim] > 1 { self.strides()[dim] * self.dtype.size() } else { 0 }
    }

    pub fn numel(&self) -> usize {
        // Only the sizes in front of a zero can overflow.
        self.sizes().iter().fold(1, |count, &size| count.wrapping_mul(size))
    }

    pub fn is_empty(&self) -> bool {
        self.numel() == 0
    }

    /// All elements in row-major order as one dim, if the strides allow that.
    #[inline]
    pub fn flat(&self) -> Option<Dim> {
        match (self.sizes(), self.strides()) {
            // Ops on hundreds of columns feel the general case.
            (&[size], &[stride]) if size > 1 => Some(Dim { size, stride }),
            (sizes, strides) => collapse(sizes, strides).map(|[dim]| dim),
        }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.flat().is_some_and(|dim| dim.size <= 1 || dim.stride == 1)
    }

    pub fn check_is_contiguous(&self, name: &str) -> Result<()> {
        ensure!(
            self.is_contiguous(),
            "{name} must be contiguous, got strides {:?}",
            self.strides()
        );
        Ok(())
    }

    /// The first element's address on the tensor's device, or null if there is no element.
    pub fn as_ptr(&self) -> *const u8 {
        self.data
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.data
    }

    /// The number of elements from the first to the last in memory.
    pub fn span(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let dims = self.sizes().iter().zip(self.strides());
        1 + dims.map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }
}
