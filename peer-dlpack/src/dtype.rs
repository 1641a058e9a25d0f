//! Element types. A move only needs their width, so unknown ones move too.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::ffi::DLDataType;

/// The type of a tensor's elements: any DLPack code, width and number of lanes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType(DLDataType);

impl DType {
    /// IEEE half precision.
    pub const F16: Self = Self::new(2, 16, 1);
    /// bfloat16.
    pub const BF16: Self = Self::new(4, 16, 1);
    /// A boolean in a byte.
    pub const BOOL: Self = Self::new(6, 8, 1);

    /// The type with this DLPack code, of `lanes` values of `bits` each.
    pub const fn new(code: u8, bits: u8, lanes: u16) -> Self {
        Self(DLDataType { code, bits, lanes })
    }

    /// The DLPack code of the family.
    pub const fn code(self) -> u8 {
        self.0.code
    }

    /// The width of one lane.
    pub const fn bits(self) -> u8 {
        self.0.bits
    }

    /// The lanes in an element.
    pub const fn lanes(self) -> u16 {
        self.0.lanes
    }

    /// The bits that an element takes in memory.
    pub(crate) fn stored_bits(self, is_padded: bool) -> usize {
        let bits = usize::from(self.bits());
        usize::from(self.lanes())
            * if is_padded {
                bits.next_multiple_of(8)
            } else {
                bits
            }
    }
}

impl From<DLDataType> for DType {
    fn from(dtype: DLDataType) -> Self {
        Self(dtype)
    }
}

impl From<DType> for DLDataType {
    fn from(dtype: DType) -> Self {
        dtype.0
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const FAMILIES: [&str; 6] = ["int", "uint", "float", "handle", "bfloat", "complex"];
        const NARROW_FLOATS: [&str; 11] = [
            "e3m4",
            "e4m3",
            "e4m3b11fnuz",
            "e4m3fn",
            "e4m3fnuz",
            "e5m2",
            "e5m2fnuz",
            "e8m0fnu",
            "e2m3fn",
            "e3m2fn",
            "e2m1fn",
        ];
        let DLDataType { code, bits, lanes } = self.0;
        match usize::from(code) {
            family @ 0..6 => write!(f, "{}{bits}", FAMILIES[family]),
            6 if bits == 8 => f.write_str("bool"),
            6 => write!(f, "bool{bits}"),
            float @ 7..18 => write!(f, "float{bits}_{}", NARROW_FLOATS[float - 7]),
            _ => write!(f, "code{code}_{bits}"),
        }?;
        if lanes == 1 {
            Ok(())
        } else {
            write!(f, "_x{lanes}")
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads the name that a type prints as, such as `bfloat16` or `float4_e2m1fn_x2`.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let digits = |it: &str| it.parse::<u16>().ok().filter(|&it| it > 0);
        let numbers = || {
            name.split(|it: char| !it.is_ascii_digit())
                .filter_map(digits)
        };
        let lanes = name.rsplit_once("_x").and_then(|it| digits(it.1));
        // The widths that the name could give, under every code.
        let widths = numbers().take(2).filter_map(|it| u8::try_from(it).ok());
        let types = |bits| (0..=u8::MAX).map(move |code| Self::new(code, bits, lanes.unwrap_or(1)));
        (widths.chain([8]).flat_map(types))
            .find(|it| it.to_string() == name)
            .ok_or_else(|| {
                Error::argument(format!(
                    "{text:?} is no dtype; name one with its width, such as float32, bfloat16, \
                     int64, bool or float8_e4m3fn"
                ))
            })
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that is a DLPack type too. For others, such as bfloat16, use an integer of the same
/// width and [`Tensor::set_dtype`](crate::Tensor::set_dtype).
pub trait Element: sealed::Sealed + bytemuck::Pod + Send + Sync {
    /// The matching DLPack type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($name:ident: $rust:ty = $code:literal),*) => {$(
        impl DType {
            #[doc = concat!("The type of `", stringify!($rust), "`.")]
            pub const $name: Self = Self::new($code, 8 * size_of::<$rust>() as u8, 1);
        }

        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const DTYPE: DType = DType::$name;
        }
    )*};
}

elements!(
    I8: i8 = 0, I16: i16 = 0, I32: i32 = 0, I64: i64 = 0,
    U8: u8 = 1, U16: u16 = 1, U32: u32 = 1, U64: u64 = 1,
    F32: f32 = 2, F64: f64 = 2
);

#[cfg(test)]
mod tests {
    use super::DType;

    #[test]
    fn each_type_has_a_name_and_a_width_packed_and_padded() {
        for (dtype, name, bits) in [
            (DType::BF16, "bfloat16", [16, 16]),
            (DType::BOOL, "bool", [8, 8]),
            (DType::new(5, 128, 1), "complex128", [128, 128]),
            (DType::new(10, 8, 1), "float8_e4m3fn", [8, 8]),
            (DType::new(15, 6, 1), "float6_e2m3fn", [6, 8]),
            (DType::new(17, 4, 2), "float4_e2m1fn_x2", [8, 16]),
            (DType::new(18, 24, 3), "code18_24_x3", [72, 72]),
        ] {
            assert_eq!(dtype.to_string(), name);
            assert_eq!(name.parse::<DType>().unwrap(), dtype);
            assert_eq!([false, true].map(|padded| dtype.stored_bits(padded)), bits);
        }
    }
}
