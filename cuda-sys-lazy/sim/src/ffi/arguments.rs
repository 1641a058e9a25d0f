//! Pointer arguments. They are made only by C callers, whose contract says that they are null or valid.

use std::ffi::CStr;

use crate::api::SharedForBlock;
use crate::status::{Outcome, check_argument};
use crate::work::{HostFunction, StreamCallback};

/// A pointer to a value that the call writes.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

/// A pointer to values that the call reads.
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

impl<T> Out<T> {
    /// For a result that an older form of a function lacks.
    pub const UNWANTED: Self = Self(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn offset(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
    }

    pub fn set(self, value: T) -> Outcome {
        check_argument(!self.0.is_null(), "a null pointer for a result")?;
        self.set_if_wanted(value);
        Ok(())
    }

    pub fn set_if_wanted(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: valid by the function's C contract.
            unsafe { self.0.write_unaligned(value) };
        }
    }

    pub fn get(self) -> Outcome<T>
    where
        T: Copy,
    {
        In(self.0).at(0)
    }

    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits in `capacity` bytes with its terminator.
    pub fn set_text(self, text: &str, capacity: i32) -> Outcome {
        check_argument(capacity > 0 && !self.0.is_null(), "no room for the text")?;
        let bytes = text.bytes().take(capacity as usize - 1).chain([0]);
        bytes
            .enumerate()
            .try_for_each(|(index, byte)| Out(self.0.wrapping_add(index)).set(byte))
    }
}

impl<T> In<T> {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn at(self, index: usize) -> Outcome<T>
    where
        T: Copy,
    {
        check_argument(!self.0.is_null(), "a null pointer")?;
        // SAFETY: valid for the count that came with it, by the function's C contract.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn offset(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// The field that lies `offset` bytes into the struct.
    pub fn field<U>(self, offset: usize) -> In<U> {
        self.cast::<u8>().offset(offset).cast()
    }

    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }
}

impl In<u8> {
    pub fn bytes(self, count: usize) -> Outcome<Vec<u8>> {
        (0..count).map(|index| self.at(index)).collect()
    }

    /// The bytes before the first zero.
    pub fn terminated(self) -> Outcome<Vec<u8>> {
        check_argument(!self.0.is_null(), "a null string")?;
        // SAFETY: terminated, by the function's C contract.
        Ok(unsafe { CStr::from_ptr(self.0.cast()) }.to_bytes().to_vec())
    }

    pub fn text(self) -> Outcome<String> {
        Ok(String::from_utf8_lossy(&self.terminated()?).into_owned())
    }
}

/// An argument as the trace shows it.
pub(crate) trait Traced: Copy {
    fn word(self) -> u64;
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<T> Clone for $pointer<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $pointer<T> {}

        impl<T> Traced for $pointer<T> {
            fn word(self) -> u64 {
                self.0 as u64
            }
        }
    )*};
}

macro_rules! traced {
    ($($type:ty),* => |$value:ident| $word:expr) => {$(
        impl Traced for $type {
            fn word(self) -> u64 {
                let $value = self;
                $word
            }
        }
    )*};
}

pointers!(In, Out);
traced!(u64 => |value| value);
traced!(u8, u16, u32 => |value| u64::from(value));
traced!(i32, usize => |value| value as u64);
traced!(Option<HostFunction>, Option<StreamCallback>, Option<SharedForBlock> => |function| function.map_or(0, |function| function as usize as u64));
