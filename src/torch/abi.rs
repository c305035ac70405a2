//! The functions of `torch/csrc/stable/c/shim.h` and `torch/csrc/inductor/aoti_torch/c/shim.h`.
//!
//! They are looked up in the libraries that `import torch` or tch has loaded, so that one build
//! serves every torch version and needs none at build time.

#![expect(non_snake_case, reason = "the names are PyTorch's")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::DType;
use crate::error::{Error, Reason, Result};

/// The number of torch 2.11, whose conventions for boxed values we follow.
pub const VERSION: u64 = 2 << 56 | 11 << 48;

/// A pointer to an object of PyTorch's.
pub type Handle = *mut c_void;
/// Takes its arguments from a stack of boxed values, and leaves its results there.
pub type Kernel = unsafe extern "C-unwind" fn(stack: *mut u64, num_inputs: u64, num_outputs: u64);
type RangeCallback = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);
type Deleter = unsafe extern "C" fn(data: *mut c_void, context: *mut c_void);

/// Declares a table of C functions that return a status, and a wrapper for each that returns a
/// `Result`. A function with `-> T` writes that `T` through one more, last, argument.
macro_rules! functions {
    ($Table:ident, found by $table:expr;
     $(fn $name:ident($($argument:ident: $Type:ty),*) $(-> $Output:ty)?;)*) => {
        struct $Table {
            $($name: unsafe extern "C" fn($($Type,)* $(*mut $Output)?) -> i32,)*
        }

        impl $Table {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: the declarations follow PyTorch's headers.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name))?,)* } })
            }
        }

        $(
            #[allow(unused_parens, unused_mut)]
            #[inline]
            #[allow(clippy::too_many_arguments, reason = "PyTorch's signatures")]
            pub unsafe fn $name($($argument: $Type),*) -> Result<($($Output)?)> {
                let mut output = MaybeUninit::<($($Output)?)>::uninit();
                let function = $table.$name;
                // SAFETY: the caller vouches for the arguments, and success writes the output.
                unsafe {
                    match function($($argument,)* $(output.as_mut_ptr() as *mut $Output)?) {
                        0 => Ok(output.assume_init()),
                        _ => Err(failure_of(stringify!($name))),
                    }
                }
            }
        )*
    };
}

functions! {
    Core, found by abi().core;

    fn aoti_torch_is_defined(tensor: Handle) -> bool;
    fn aoti_torch_get_dim(tensor: Handle) -> i64;
    fn aoti_torch_get_sizes(tensor: Handle) -> *const i64;
    fn aoti_torch_get_strides(tensor: Handle) -> *const i64;
    fn aoti_torch_get_dtype(tensor: Handle) -> i32;
    fn aoti_torch_get_device_type(tensor: Handle) -> i32;
    fn aoti_torch_get_device_index(tensor: Handle) -> i32;
    fn aoti_torch_get_storage_offset(tensor: Handle) -> i64;
    fn aoti_torch_get_storage_size(tensor: Handle) -> i64;
    fn torch_get_const_data_ptr(tensor: Handle) -> *const c_void;
    fn torch_get_mutable_data_ptr(tensor: Handle) -> *mut c_void;
    fn torch_from_blob(
        data: *mut c_void, rank: i64, sizes: *const i64, strides: *const i64, offset: i64,
        dtype: i32, device_type: i32, device_index: i32, result: *mut Handle,
        layout: i32, metadata: *const u8, metadata_len: i64, deleter: Deleter, context: *mut c_void
    );
    fn aoti_torch_empty_strided(
        rank: i64, sizes: *const i64, strides: *const i64,
        dtype: i32, device_type: i32, device_index: i32
    ) -> Handle;
    fn aoti_torch__reinterpret_tensor(
        tensor: Handle, rank: i64, sizes: *const i64, strides: *const i64, added_offset: i64
    ) -> Handle;
    fn aoti_torch_item_int64(tensor: Handle) -> i64;
    fn aoti_torch_copy_(target: Handle, source: Handle, non_blocking: i32);
    fn aoti_torch_zero_(tensor: Handle);
    fn aoti_torch_delete_tensor_object(tensor: Handle);

    fn torch_call_dispatcher(
        name: *const c_char, overload: *const c_char, stack: *mut u64, version: u64
    );

    fn torch_new_list_reserve_size(capacity: usize) -> Handle;
    fn torch_list_size(list: Handle) -> usize;
    fn torch_list_get_item(list: Handle, index: usize) -> u64;
    fn torch_list_push_back(list: Handle, item: u64);
    fn torch_delete_list(list: Handle);

    fn torch_string_length(string: Handle) -> usize;
    fn torch_string_c_str(string: Handle) -> *const u8;
    fn torch_delete_string(string: Handle);

    fn torch_get_num_threads() -> u32;
    fn torch_parallel_for(
        begin: i64, end: i64, grain: i64, callback: RangeCallback, context: *mut c_void
    );

    fn aoti_torch_library_init_impl(
        namespace: *const c_char, key: *const c_char, file: *const c_char, line: u32
    ) -> Handle;
    fn aoti_torch_library_init_fragment(
        namespace: *const c_char, file: *const c_char, line: u32
    ) -> Handle;
    fn aoti_torch_library_def(library: Handle, schema: *const c_char);
    fn aoti_torch_delete_library_object(library: Handle);
    fn torch_library_impl(library: Handle, name: *const c_char, kernel: Kernel, version: u64);
}

functions! {
    Cuda, found by cuda()?;

    fn aoti_torch_create_cuda_guard(device_index: i32) -> Handle;
    fn aoti_torch_delete_cuda_guard(guard: Handle);
    fn aoti_torch_get_current_cuda_stream(device_index: i32) -> *mut c_void;
}

/// The numbers by which this PyTorch knows devices, dtypes and the strided layout.
pub struct Codes {
    pub cpu: i32,
    pub cuda: i32,
    pub strided: i32,
    /// The codes are in the order of [`DType::ALL`].
    dtypes: Vec<i32>,
}

impl Codes {
    pub fn of(&self, dtype: DType) -> i32 {
        self.dtypes[dtype as usize]
    }

    pub fn dtype(&self, code: i32) -> Option<DType> {
        self.dtypes.iter().position(|&known| known == code).map(|index| DType::ALL[index])
    }

    fn resolve(library: &Library) -> Result<Self> {
        // SAFETY: every symbol passed in below is an `int32_t f()`.
        let code = |name: &str| Ok(unsafe { library.get::<extern "C" fn() -> i32>(name) }?());
        Ok(Self {
            cpu: code("aoti_torch_device_type_cpu")?,
            cuda: code("aoti_torch_device_type_cuda")?,
            strided: code("aoti_torch_layout_strided")?,
            dtypes: DType::ALL.iter().map(|dtype| code(dtype.symbol())).collect::<Result<_>>()?,
        })
    }
}

struct Abi {
    core: Core,
    #[cfg(feature = "tch")]
    is_grad_enabled: extern "C" fn() -> bool,
    /// Returns the message of the last failure. It exists from torch 2.13 on.
    last_failure: Option<extern "C" fn() -> *const c_char>,
    codes: Codes,
}

static ABI: OnceLock<Abi> = OnceLock::new();

fn abi() -> &'static Abi {
    ABI.get().expect("`load` runs before any op")
}

/// The error for the function that has just failed on this thread.
#[cold]
fn failure_of(function: &'static str) -> Error {
    // SAFETY: the string lasts until this thread's next failure, and is copied before that.
    let words = abi().last_failure.map(|words| unsafe { CStr::from_ptr(words()) });
    Error::Torch { function, reason: Reason(words.map(|words| words.to_string_lossy().into())) }
}

pub fn codes() -> &'static Codes {
    &abi().codes
}

#[cfg(feature = "tch")]
pub fn is_grad_enabled() -> bool {
    (abi().is_grad_enabled)()
}

/// Resolves the ABI, once. PyTorch must be in the process already, and it never leaves.
pub fn load() -> Result<()> {
    if ABI.get().is_none() {
        let core = loaded("libtorch_cpu.so")?;
        let abi = Abi {
            core: Core::resolve(&core)?,
            #[cfg(feature = "tch")]
            // SAFETY: the type follows PyTorch's header.
            is_grad_enabled: *unsafe { core.get("aoti_torch_grad_mode_is_enabled") }?,
            // SAFETY: the type follows PyTorch's header.
            last_failure: unsafe { core.get("torch_exception_get_what_without_backtrace") }
                .ok()
                .map(|symbol| *symbol),
            codes: Codes::resolve(&core)?,
        };
        ABI.get_or_init(|| abi);
    }
    Ok(())
}

/// Resolves the CUDA functions at the first launch, because a Rust program may load this library
/// late.
fn cuda() -> Result<&'static Cuda> {
    static CUDA: OnceLock<Option<Cuda>> = OnceLock::new();
    let resolve = || Cuda::resolve(&loaded("libtorch_cuda.so").ok()?).ok();
    CUDA.get_or_init(resolve).as_ref().ok_or(Error::NoCuda)
}

fn loaded(name: &str) -> Result<Library> {
    const RTLD_NOLOAD: c_int = 4;
    // SAFETY: a library that is loaded already runs no initialiser.
    Ok(unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_NOLOAD) }?)
}
