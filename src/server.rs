//! Makes the wheel's library register its ops as it loads, even in a program without Python.

use std::ffi::{CStr, c_char};
use std::mem;
use std::sync::Mutex;

use crate::error::Result;
use crate::ops;
use crate::torch::{self, Definitions};

pub const NAMESPACE: &str = "serrate";

static DEFINITIONS: Mutex<Option<Result<Definitions, String>>> = Mutex::new(None);

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

#[cfg_attr(test, expect(dead_code))]
extern "C" fn on_load() {
    let definitions = torch::load().and_then(|()| Definitions::of(NAMESPACE, ops()));
    // A loader cannot be told of a failure.
    if let Err(error) = &definitions {
        eprintln!(
            "serrate has registered no ops. It needs libtorch 2.11 or later, loaded first: {error}"
        );
    }
    *DEFINITIONS.lock().expect("no holder panics") = Some(definitions.map_err(|it| it.to_string()));
}

/// Lets Python define the same schemas with its own tags. The kernels stay, and so do all handles.
pub fn hand_over() -> Result<(), String> {
    DEFINITIONS.lock().expect("no holder panics").take().transpose().map(drop)
}

/// Defines the public ops in another namespace too, for a model that calls them by upstream's
/// names. Returns whether it could. It must not be called beside upstream's own library.
///
/// # Safety
/// `namespace` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn serrate_register_as(namespace: *const c_char) -> bool {
    // SAFETY: the caller vouches for the string.
    let namespace = unsafe { CStr::from_ptr(namespace) }.to_string_lossy();
    let public = ops().filter(|op| !op.schema.name().starts_with('_'));
    torch::load().and_then(|()| Definitions::of(&namespace, public)).map(mem::forget).is_ok()
}

macro_rules! weak {
    ($($symbol:ident)*) => {
        std::arch::global_asm!($(concat!(".weak ", stringify!($symbol))),*);
    };
}

// These are all that pyo3 takes from Python. A weak reference lets the library load without them.
// It holds only within one object file, so the release profile makes a single one.
weak! {
    PyBool_Type PyBytes_AsString PyBytes_Size PyCMethod_New PyDict_New PyDict_SetItem PyErr_Fetch
    PyErr_GivenExceptionMatches PyErr_NewExceptionWithDoc PyErr_NormalizeException PyErr_Occurred
    PyErr_PrintEx PyErr_Restore PyErr_SetObject PyErr_SetString PyErr_WriteUnraisable
    PyEval_RestoreThread PyEval_SaveThread PyExc_AssertionError PyExc_AttributeError
    PyExc_BaseException PyExc_ImportError PyExc_KeyError PyExc_OverflowError PyExc_RuntimeError
    PyExc_SystemError PyExc_TypeError PyExc_UnicodeDecodeError PyExc_ValueError
    PyException_GetTraceback PyException_SetCause PyException_SetTraceback PyFloat_AsDouble
    PyFloat_FromDouble PyGILState_Ensure PyGILState_GetThisThreadState PyGILState_Release
    PyImport_Import PyInterpreterState_Get PyInterpreterState_GetID PyIter_Next PyList_Append
    PyList_New PyList_SetItem PyList_Type PyLong_AsLong PyLong_AsUnsignedLongLong PyLong_FromLong
    PyLong_FromUnsignedLongLong PyLong_Type PyModuleDef_Init PyModule_ExecDef
    PyModule_FromDefAndSpec2 PyModule_GetNameObject PyModule_Type PyNumber_Index PyObject_Call
    PyObject_CallNoArgs PyObject_GetAttr PyObject_GetIter PyObject_IsTrue PyObject_Repr
    PyObject_SetAttr PyObject_Size PyObject_Str PySequence_Check PyTraceBack_Print PyTuple_GetItem
    PyTuple_New PyTuple_SetItem PyTuple_Size PyTuple_Type PyType_GetFlags PyType_GetSlot
    PyType_IsSubtype PyType_Type PyUnicodeDecodeError_Create PyUnicode_AsEncodedString
    PyUnicode_AsUTF8AndSize PyUnicode_FromStringAndSize PyUnicode_InternInPlace PyUnicode_Type
    Py_IsInitialized _Py_DecRef _Py_FalseStruct _Py_IncRef _Py_NoneStruct _Py_TrueStruct
}
