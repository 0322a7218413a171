//! Element types, and what each container calls them.

use std::fmt::{self, Display};

macro_rules! dtypes {
    ($($variant:ident: $size:literal, $short:literal, $torch:literal, $storage:literal, $safetensors:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Dtype { $($variant),* }

        const TABLE: &[Row] = &[$(Row {
            dtype: Dtype::$variant, size: $size, short: $short, torch: $torch, storage: $storage,
            safetensors: $safetensors,
        }),*];
    };
}

/// An empty name means that the container has none.
struct Row {
    dtype: Dtype,
    size: usize,
    short: &'static str,
    torch: &'static str,
    storage: &'static str,
    safetensors: &'static str,
}

dtypes! {
    F64: 8, "fp64", "float64", "DoubleStorage", "F64";
    F32: 4, "fp32", "float32", "FloatStorage", "F32";
    F16: 2, "fp16", "float16", "HalfStorage", "F16";
    Bf16: 2, "bf16", "bfloat16", "BFloat16Storage", "BF16";
    I64: 8, "int64", "int64", "LongStorage", "I64";
    I32: 4, "int32", "int32", "IntStorage", "I32";
    I16: 2, "int16", "int16", "ShortStorage", "I16";
    I8: 1, "int8", "int8", "CharStorage", "I8";
    U64: 8, "uint64", "uint64", "", "U64";
    U32: 4, "uint32", "uint32", "", "U32";
    U16: 2, "uint16", "uint16", "", "U16";
    U8: 1, "uint8", "uint8", "ByteStorage", "U8";
    Bool: 1, "bool", "bool", "BoolStorage", "BOOL";
    C32: 4, "complex32", "complex32", "", "";
    C64: 8, "complex64", "complex64", "ComplexFloatStorage", "C64";
    C128: 16, "complex128", "complex128", "ComplexDoubleStorage", "";
    F8E4M3: 1, "fp8_e4m3", "float8_e4m3fn", "", "F8_E4M3";
    F8E5M2: 1, "fp8_e5m2", "float8_e5m2", "", "F8_E5M2";
    F8E4M3Fnuz: 1, "fp8_e4m3fnuz", "float8_e4m3fnuz", "", "F8_E4M3FNUZ";
    F8E5M2Fnuz: 1, "fp8_e5m2fnuz", "float8_e5m2fnuz", "", "F8_E5M2FNUZ";
    F8E8M0: 1, "fp8_e8m0", "float8_e8m0fnu", "", "F8_E8M0";
    F4Pair: 1, "fp4_pair", "float4_e2m1fn_x2", "", "F4";
    Unknown: 1, "unknown", "", "", "";
}

impl Dtype {
    fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    fn find(name: &str, column: fn(&Row) -> &str) -> Option<Self> {
        TABLE.iter().find(|row| column(row) == name && !name.is_empty()).map(|row| row.dtype)
    }

    pub fn from_torch(name: &str) -> Option<Self> {
        Self::find(name, |row| row.torch)
    }

    pub fn from_storage_class(name: &str) -> Option<Self> {
        Self::find(name, |row| row.storage)
    }

    pub fn from_safetensors(name: &str) -> Option<Self> {
        Self::find(name, |row| row.safetensors)
    }

    pub fn size(self) -> usize {
        self.row().size
    }

    pub fn torch_name(self) -> &'static str {
        self.row().torch
    }

    pub fn storage_class(self) -> Option<&'static str> {
        Some(self.row().storage).filter(|name| !name.is_empty())
    }

    pub fn safetensors_name(self) -> Option<&'static str> {
        Some(self.row().safetensors).filter(|name| !name.is_empty())
    }

    /// The floats that a model can run in, which are also those that the engine can cast to.
    pub fn is_wide_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }

    /// The floats that the engine can cast from.
    pub fn is_float(self) -> bool {
        use Dtype::*;
        self.is_wide_float() || matches!(self, F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F8E8M0)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::C32 | Self::C64 | Self::C128)
    }
}

impl Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.row().short)
    }
}
