//! PyTorch's own ops, where they are faster than ours.

use super::boxed::{FromWord, IntoWord};
use super::{Tensor, abi};
use crate::error::Result;

impl Tensor {
    /// Multiplies the rows before each of the int32 `ends` by their own matrix. The rows after the
    /// last end stay unwritten. With one matrix for all, the ends cut the inner dim, and each part
    /// gets a product of its own.
    ///
    /// # Safety
    /// The ends ascend, from 0 to at most the size of the dim that they cut.
    pub unsafe fn grouped_product(&self, matrices: &Self, ends: &Self) -> Result<Self> {
        // SAFETY: each alias is all of its tensor, which PyTorch only reads.
        let share = |tensor: &Self| unsafe { tensor.alias(tensor.sizes(), tensor.strides(), 0) };
        let (rows, matrices, ends) = (share(self)?, share(matrices)?, share(ends)?);
        let mut stack = [rows.into_word(), matrices.into_word(), Some(ends).into_word(), 0, 0];
        let (name, overload) = (c"aten::_grouped_mm".as_ptr(), c"".as_ptr());
        // SAFETY: the stack fits the schema, whose last two arguments are optional, and the call
        // leaves one new tensor there.
        unsafe {
            abi::torch_call_dispatcher(name, overload, stack.as_mut_ptr(), abi::VERSION)?;
            Self::take(stack[0])
        }
    }
}
