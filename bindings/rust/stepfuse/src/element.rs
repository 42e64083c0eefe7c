//! The types that a tensor's elements can have.

use crate::sealed::Sealed;
use crate::sys;

/// The bits of a bfloat16. [`Context::copy`](crate::Context::copy) converts whole tensors.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

impl Bf16 {
    /// The nearest value, or on a tie the even one, as the library rounds. A NaN stays a NaN.
    pub fn from_f32(value: f32) -> Self {
        let bits = value.to_bits();
        if value.is_nan() {
            // The quiet bit is set, since the rest of the payload may all be in the low half.
            return Self((bits >> 16) as u16 | 0x40);
        }
        Self(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    /// The same value, exactly.
    pub fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

/// The bits of an IEEE half. [`Context::copy`](crate::Context::copy) converts to and from `f32`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of an FP8 value with 4 of exponent.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct E4m3(pub u8);

/// The bits of an FP8 value with 5 of exponent.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct E5m2(pub u8);

/// A type that the library stores. Every bit pattern is a value of it, which rules out `bool`.
pub trait Element: Sealed + Copy + Default + Send + Sync + 'static {
    /// The type as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident($element:ty) = $constant:ident,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum DType {
            $(#[doc = concat!("[`", stringify!($element), "`]")] $variant = sys::$constant,)*
        }

        impl DType {
            /// Bytes an element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => std::mem::size_of::<$element>(),)*
                }
            }
        }

        $(
            impl Sealed for $element {}
            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements! {
    F32(f32) = STEPFUSE_DTYPE_F32,
    Bf16(Bf16) = STEPFUSE_DTYPE_BF16,
    F16(F16) = STEPFUSE_DTYPE_F16,
    I32(i32) = STEPFUSE_DTYPE_I32,
    I64(i64) = STEPFUSE_DTYPE_I64,
    U8(u8) = STEPFUSE_DTYPE_U8,
    I8(i8) = STEPFUSE_DTYPE_I8,
    E4m3(E4m3) = STEPFUSE_DTYPE_E4M3,
    E5m2(E5m2) = STEPFUSE_DTYPE_E5M2,
}
