//! The twin of `Table` in `csrc/sparse/table.cuh`.

use std::mem::MaybeUninit;
use std::ptr;

use crate::cuda::upload_structs;
use crate::error::Result;
use crate::torch::Tensor;

const MAX_WORDS: usize = 448;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Table {
    uploaded: *const u8,
    size: usize,
    words: MaybeUninit<[i64; MAX_WORDS]>,
}

const _: () = assert!(size_of::<Table>() == 3600);

impl Table {
    /// The tensor, which only a long list has, must live until the last launch.
    pub fn of<Item: Copy>(items: &[Item], gpu: i32) -> Result<(Self, Option<Tensor>)> {
        let mut table =
            Self { uploaded: ptr::null(), size: items.len(), words: MaybeUninit::uninit() };
        if size_of_val(items) > size_of_val(&table.words) {
            let tensor = upload_structs(items, gpu)?;
            return Ok((Self { uploaded: tensor.as_ptr(), ..table }, Some(tensor)));
        }
        const { assert!(align_of::<Item>() <= align_of::<i64>()) };
        let words = table.words.as_mut_ptr().cast::<Item>();
        // SAFETY: the items fit, and the words are aligned for them.
        unsafe { words.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        Ok((table, None))
    }
}
