//! CPU work on PyTorch's own thread pool, so that `torch.set_num_threads` holds for our ops.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use bytemuck::cast_slice_mut;

use super::{Tensor, abi};

/// With less to move than this, waking another thread costs more than it saves.
const MIN_TASK_BYTES: usize = 128 << 10;
/// A thread gets several tasks, so that threads that finish early can help the others.
const TASKS_PER_THREAD: usize = 4;

/// How many of `num_items` items one task should take, if each moves `item_bytes`.
pub fn task_len(num_items: usize, item_bytes: usize) -> usize {
    let fewest = MIN_TASK_BYTES.div_ceil(item_bytes.max(1));
    num_items.div_ceil(num_threads() * TASKS_PER_THREAD).max(fewest)
}

/// The longest task that leaves no thread without one.
pub fn share_len(num_items: usize) -> usize {
    num_items.div_ceil(num_threads())
}

/// Hands each task to whichever thread is free. Tasks own disjoint parts of the output, as
/// `chunks_mut` yields them.
pub fn for_each<I>(tasks: I, work: impl Fn(I::Item) + Sync)
where
    I: ExactSizeIterator + Send,
{
    let num_workers = tasks.len().min(num_threads());
    if num_workers <= 1 {
        return tasks.for_each(work);
    }
    let queue = Mutex::new(tasks);
    let next = || queue.lock().ok()?.next();
    // A panic must not unwind into PyTorch, so it waits here until the pool is done.
    let caught = Mutex::new(None);
    let worker = || {
        let drain = || std::iter::from_fn(next).for_each(&work);
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(drain)) {
            *caught.lock().expect("nothing panics under this lock") = Some(payload);
        }
    };
    on_threads(num_workers, &worker);
    if let Ok(Some(payload)) = caught.into_inner() {
        panic::resume_unwind(payload);
    }
}

/// Sets each item to `value(position)`, which moves `item_bytes`.
pub fn fill<T: Send>(items: &mut [T], item_bytes: usize, value: impl Fn(usize) -> T + Sync) {
    let task_len = task_len(items.len(), item_bytes);
    for_each(items.chunks_mut(task_len).enumerate(), |(task, items)| {
        items
            .iter_mut()
            .zip(task * task_len..)
            .for_each(|(item, position)| *item = value(position));
    });
}

/// Fills a new tensor as [`fill`] does. Its elements have 4 or 8 bytes, and keep the low bits.
pub fn fill_indices(target: &mut Tensor, item_bytes: usize, value: impl Fn(usize) -> i64 + Sync) {
    match target.dtype().size() {
        4 => {
            fill(cast_slice_mut(target.bytes_mut()), item_bytes, |position| value(position) as i32)
        }
        _ => fill(cast_slice_mut(target.bytes_mut()), item_bytes, value),
    }
}

fn on_threads<F: Fn() + Sync>(count: usize, worker: &F) {
    unsafe extern "C" fn callback<F: Fn()>(_begin: i64, _end: i64, worker: *mut c_void) {
        // SAFETY: this is the `&F` from below, which outlives the call.
        unsafe { (*worker.cast::<F>())() }
    }
    let context = std::ptr::from_ref(worker).cast_mut().cast();
    // SAFETY: `F` is `Sync`, and PyTorch returns only when every callback has.
    unsafe { abi::torch_parallel_for(0, count as i64, 1, callback::<F>, context) }
        .expect("the callback throws nothing");
}

fn num_threads() -> usize {
    // SAFETY: takes no argument.
    unsafe { abi::torch_get_num_threads() }.map_or(1, |count| count.max(1) as usize)
}
