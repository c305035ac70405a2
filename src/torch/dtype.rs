//! PyTorch's dtypes, and the Rust types that hold their elements.

use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};

macro_rules! dtypes {
    ($($Variant:ident: $size:literal, $cpp_name:literal, $symbol:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DType { $($Variant,)* }

        impl DType {
            pub(super) const ALL: &[Self] = &[$(Self::$Variant,)*];

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self { $(Self::$Variant => $size,)* }
            }

            /// The name that error messages from C++ use.
            pub fn cpp_name(self) -> &'static str {
                match self { $(Self::$Variant => $cpp_name,)* }
            }

            /// The ABI function that returns this dtype's code.
            pub(super) fn symbol(self) -> &'static str {
                match self { $(Self::$Variant => $symbol,)* }
            }
        }
    };
}

dtypes! {
    I64: 8, "Long", "aoti_torch_dtype_int64";
    F32: 4, "Float", "aoti_torch_dtype_float32";
    I32: 4, "Int", "aoti_torch_dtype_int32";
    BF16: 2, "BFloat16", "aoti_torch_dtype_bfloat16";
    F16: 2, "Half", "aoti_torch_dtype_float16";
    F64: 8, "Double", "aoti_torch_dtype_float64";
    Bool: 1, "Bool", "aoti_torch_dtype_bool";
    I8: 1, "Char", "aoti_torch_dtype_int8";
    I16: 2, "Short", "aoti_torch_dtype_int16";
    U8: 1, "Byte", "aoti_torch_dtype_uint8";
    U16: 2, "UInt16", "aoti_torch_dtype_uint16";
    U32: 4, "UInt32", "aoti_torch_dtype_uint32";
    U64: 8, "UInt64", "aoti_torch_dtype_uint64";
    F8E4M3: 1, "Float8_e4m3fn", "aoti_torch_dtype_float8_e4m3fn";
    F8E5M2: 1, "Float8_e5m2", "aoti_torch_dtype_float8_e5m2";
    F8E4M3Uz: 1, "Float8_e4m3fnuz", "aoti_torch_dtype_float8_e4m3fnuz";
    F8E5M2Uz: 1, "Float8_e5m2fnuz", "aoti_torch_dtype_float8_e5m2fnuz";
    C32: 4, "ComplexHalf", "aoti_torch_dtype_complex32";
    C64: 8, "ComplexFloat", "aoti_torch_dtype_complex64";
    C128: 16, "ComplexDouble", "aoti_torch_dtype_complex128";
}

impl DType {
    /// The dtypes that ids and offsets may have.
    pub const INDICES: &[Self] = &[Self::I32, Self::I64];
    /// The floats that arithmetic takes.
    pub const FLOATS: &[Self] = &[Self::F64, Self::F32, Self::F16, Self::BF16];
    /// The dtypes that arithmetic takes.
    pub const NUMBERS: &[Self] =
        &[Self::F64, Self::F32, Self::F16, Self::BF16, Self::I32, Self::I64];
}

/// Writes Python's name for the dtype, without `torch.` in front.
impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.symbol().trim_start_matches("aoti_torch_dtype_"))
    }
}

/// A Rust type with the bits of one dtype.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($Type:ty: $Variant:ident),*) => {
        $(impl Element for $Type { const DTYPE: DType = DType::$Variant; })*
    };
}

elements!(i32: I32, i64: I64, f16: F16, bf16: BF16, f32: F32, f64: F64);
