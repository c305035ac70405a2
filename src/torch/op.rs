//! Turns a schema and a typed function into a kernel that PyTorch's dispatcher can call.

use std::any::Any;
use std::ffi::CString;
use std::panic::{self, AssertUnwindSafe};
use std::slice;

use super::abi;
use super::boxed::Results;
use super::parameter::Parameter;
use super::schema::{Schema, Signature};
use crate::error::{Error, Result, invalid};

unsafe extern "C-unwind" {
    fn serrate_throw(message: *const u8, length: usize) -> !;
}

/// Declares an [`Op`].
///
/// ```ignore
/// pub const REPEAT: Op = op!("repeat(Tensor input, SymInt times) -> Tensor", repeat);
///
/// fn repeat(input: &Tensor, times: i64) -> Result<Tensor> { ... }
/// ```
macro_rules! op {
    ($schema:literal, $function:expr $(,)?) => {{
        use $crate::torch::expansion::{Schema, call, signature_of};

        // A kernel gets no context pointer, so each op needs an entry point of its own.
        #[allow(unsafe_code)]
        unsafe extern "C-unwind" fn kernel(stack: *mut u64, num_inputs: u64, num_outputs: u64) {
            let depth = num_inputs.max(num_outputs) as usize;
            // SAFETY: `Op::implement` registers this kernel only where the types match.
            unsafe { call(Schema($schema), $function, stack, depth) }
        }
        $crate::torch::Op { schema: Schema($schema), kernel, signature: || signature_of($function) }
    }};
}

pub(crate) use op;

pub struct Op {
    pub schema: Schema,
    pub kernel: abi::Kernel,
    pub signature: fn() -> Signature,
}

impl Op {
    /// The schema as PyTorch takes it, with the fields of each structure spelled out.
    pub fn definition(&self) -> String {
        self.schema.expanded(&(self.signature)())
    }

    /// Fails unless the function takes and returns what the schema says.
    pub fn check_signature(&self) -> Result<()> {
        let function = (self.signature)();
        if function.matches(&self.schema.signature()) {
            return Ok(());
        }
        Err(Error::Bug(format!("the function of `{}` has {function:?}", self.schema.0)))
    }

    /// Becomes the CPU and CUDA kernel of the op of the same name in `namespace`, for good.
    ///
    /// # Safety
    /// That op's schema has the types of ours.
    pub unsafe fn implement(&self, namespace: &str) -> Result<()> {
        self.check_signature()?;
        let (namespace, name) = (c_string(namespace)?, c_string(self.schema.name())?);
        for key in [c"CPU", c"CUDA"] {
            let (namespace, key, file) = (namespace.as_ptr(), key.as_ptr(), c"serrate".as_ptr());
            // SAFETY: PyTorch copies the names, and keeps `file`, which is static. The library is
            // never deleted, because that would remove the kernel.
            unsafe {
                let library = abi::aoti_torch_library_init_impl(namespace, key, file, 0)?;
                abi::torch_library_impl(library, name.as_ptr(), self.kernel, abi::VERSION)?;
            }
        }
        Ok(())
    }
}

/// Schemas that the dispatcher knows for as long as this lives.
pub struct Definitions(abi::Handle);

// SAFETY: PyTorch's dispatcher has a lock for registrations.
unsafe impl Send for Definitions {}

impl Definitions {
    /// Defines the ops in `namespace`, and gives them their kernels for good.
    pub fn of<'a>(namespace: &str, ops: impl Iterator<Item = &'a Op>) -> Result<Self> {
        let name = c_string(namespace)?;
        // SAFETY: PyTorch copies the name, and keeps the static one of the file.
        let library = Self(unsafe {
            abi::aoti_torch_library_init_fragment(name.as_ptr(), c"serrate".as_ptr(), 0)
        }?);
        for op in ops {
            // SAFETY: PyTorch parses the schema at once, and it is the op's own.
            unsafe {
                abi::aoti_torch_library_def(library.0, c_string(&op.definition())?.as_ptr())?;
                op.implement(namespace)?;
            }
        }
        Ok(library)
    }
}

impl Drop for Definitions {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        let _ = unsafe { abi::aoti_torch_delete_library_object(self.0) };
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| invalid!("{error}"))
}

/// Runs `function` on a kernel's stack, and throws its error or panic as a C++ exception.
///
/// # Safety
/// `stack` has `depth` words, of which the first are owned values of `function`'s parameters.
pub unsafe fn call<P>(schema: Schema, function: impl Function<P>, stack: *mut u64, depth: usize) {
    // SAFETY: the caller vouches for the stack.
    let run = || unsafe { function.call(schema, slice::from_raw_parts_mut(stack, depth)) };
    let outcome = panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|p| Err(bug(&*p)));
    if let Err(error) = outcome {
        let message = format!("{}: {error}", schema.public_name());
        // SAFETY: C++ copies the message. Its exception drops our locals as it passes.
        unsafe { serrate_throw(message.as_ptr(), message.len()) }
    }
}

/// Drops a call's arguments. PyTorch takes the GIL for each tensor that Python owns, which for
/// hundreds costs more than the op, and far more while other threads run. So this takes it once.
fn release<T>(num_tensors: usize, arguments: T) {
    const MANY: usize = 8;
    match num_tensors {
        #[cfg(feature = "python")]
        MANY.. => super::gil::drop_holding_the_gil(arguments),
        _ => drop(arguments),
    }
}

fn bug(panic: &(dyn Any + Send)) -> Error {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied());
    Error::Bug(message.unwrap_or("a panic without a message").to_owned())
}

pub fn signature_of<P, F: Function<P>>(_: F) -> Signature {
    F::signature()
}

/// A Rust function that can be an op. `Parameters` is the tuple of its parameter types.
pub trait Function<Parameters> {
    fn signature() -> Signature;

    /// # Safety
    /// `stack` begins with owned values of the parameters.
    unsafe fn call(&self, schema: Schema, stack: &mut [u64]) -> Result<()>;
}

/// Implements [`Function`] for every number of parameters up to the length of the list.
macro_rules! functions {
    ([$($done:tt)*]) => {};
    ([$($done:tt)*] $next:tt $($rest:tt)*) => {
        functions!(@implement $($done)* $next);
        functions!([$($done)* $next] $($rest)*);
    };
    (@implement $(($position:tt $A:ident))*) => {
        impl<Func, R: Results, $($A: Parameter),*> Function<($($A,)*)> for Func
        where
            // The first bound infers the parameter types, and the second lends them for the call.
            Func: Fn($($A),*) -> Result<R> + Fn($($A::Lent<'_>),*) -> Result<R>,
        {
            fn signature() -> Signature {
                Signature { arguments: vec![$($A::schema()),*], results: R::types() }
            }

            unsafe fn call(&self, schema: Schema, stack: &mut [u64]) -> Result<()> {
                let words = &mut stack.iter();
                // SAFETY: the caller vouches for the types. Every word is taken, and so freed,
                // before the first failure may return.
                let taken = unsafe { ($($A::take(words, || schema.argument_name($position)),)*) };
                let owners = ($(taken.$position?,)*);
                let function: &dyn Fn($($A::Lent<'_>),*) -> Result<R> = self;
                function($($A::lend(&owners.$position)),*)?.store(stack);
                release(0 $(+ $A::num_tensors(&owners.$position))*, owners);
                Ok(())
            }
        }
    };
}

functions!([]
    (0 A) (1 B) (2 C) (3 D) (4 E) (5 F) (6 G) (7 H) (8 I) (9 J) (10 K) (11 L) (12 M) (13 N) (14 O)
    (15 P) (16 Q)
);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::torch::{InPlace, Tensor, structure};

    fn repeat(_input: &Tensor, _times: Option<i64>) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }

    #[test]
    fn a_schema_that_disagrees_with_its_function_is_refused() {
        assert!(op!("f(Tensor x, SymInt? n=None) -> Tensor[]", repeat).check_signature().is_ok());
        assert!(op!("f(Tensor x, int n) -> Tensor[]", repeat).check_signature().is_err());
        assert!(op!("f(Tensor(a!) x, int? n) -> Tensor[]", repeat).check_signature().is_err());
        assert!(op!("f(Tensor x) -> Tensor[]", repeat).check_signature().is_err());
        assert!(op!("f(Tensor x, int? n) -> Tensor", repeat).check_signature().is_err());
    }

    structure! {
        pub struct Span<'a> {
            pub values: Option<&'a InPlace>,
            pub length: i64,
        }
    }

    #[test]
    fn a_structure_stands_for_its_fields() {
        let fill = op!("f(..span, bool value) -> bool", |span: Span, value: bool| {
            Ok(span.values.is_none() && span.length > 0 && value)
        });
        assert!(fill.check_signature().is_ok());
        assert_eq!(fill.definition(), "f(Tensor!? values, int length, bool value) -> bool");
        assert!(op!("f(..input, int? n) -> Tensor[]", repeat).check_signature().is_err());
    }

    #[test]
    fn a_panic_keeps_its_message() {
        let formatted = panic::catch_unwind(|| panic!("row {}", line!())).unwrap_err();
        assert!(bug(&*formatted).to_string().contains("please report it: row "));
        assert!(bug(&"plain").to_string().ends_with(": plain"));
    }
}
