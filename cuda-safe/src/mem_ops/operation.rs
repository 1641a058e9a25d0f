//! The vocabulary of memory operations, and the capability that each needs.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bytemuck::Pod;
use cuda_sys_lazy::sys::CUstreamWaitValue_flags as WaitFlags;

use crate::context::Context;
use crate::error::Result;

/// A generic bound reaches these items, but they are no part of the interface and may change.
pub(crate) mod sealed {
    pub trait Word: Copy + Into<u64> {
        #[doc(hidden)]
        const IS_WIDE: bool;

        #[doc(hidden)]
        fn truncate(value: u64) -> Self;

        /// # Safety
        ///
        /// `word` must be live, aligned, and only ever accessed atomically.
        #[doc(hidden)]
        unsafe fn load(word: *mut Self) -> Self;

        /// # Safety
        ///
        /// As for `load`.
        #[doc(hidden)]
        unsafe fn store(word: *mut Self, value: Self);
    }
}

/// The value of a flag: `u32` or `u64`.
///
/// It is sealed. The items of its hidden supertrait are no part of the interface.
pub trait FlagValue: sealed::Word + Pod + Eq + Debug + Send + Sync {}

macro_rules! flag_value {
    ($word:ty, $atomic:ty) => {
        impl sealed::Word for $word {
            const IS_WIDE: bool = <$word>::BITS == 64;

            fn truncate(value: u64) -> Self {
                value as $word
            }

            unsafe fn load(word: *mut Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { <$atomic>::from_ptr(word) }.load(Ordering::SeqCst)
            }

            unsafe fn store(word: *mut Self, value: Self) {
                // SAFETY: the caller's promise.
                unsafe { <$atomic>::from_ptr(word) }.store(value, Ordering::SeqCst);
            }
        }

        impl FlagValue for $word {}
    };
}

flag_value!(u32, AtomicU32);
flag_value!(u64, AtomicU64);

/// What a stream waits for in a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until<T> {
    /// `flag - value`, taken as signed, is not negative. So a counter may wrap around, and
    /// `u32::MAX` comes before 1.
    AtLeast(T),
    /// The flag equals the value.
    Equal(T),
    /// `flag & mask` is not zero: CUDA's AND.
    AnySet(T),
    /// `!(flag | mask)` is not zero, so a bit outside the mask is clear: CUDA's NOR.
    AnyClear(T),
}

impl<T: FlagValue> Until<T> {
    /// Whether a flag that holds `flag` lets the wait pass.
    pub fn is_met_by(self, flag: T) -> bool {
        let (flag, all): (u64, u64) = (flag.into(), T::truncate(u64::MAX).into());
        match self {
            Self::AtLeast(value) => flag.wrapping_sub(value.into()) & all <= all / 2,
            Self::Equal(value) => flag == value.into(),
            Self::AnySet(mask) => flag & mask.into() != 0,
            Self::AnyClear(mask) => flag | mask.into() != all,
        }
    }

    /// A value that meets the condition, if any does, close to `flag`.
    pub(crate) fn value_that_meets(self, flag: T) -> Option<T> {
        let value = match self {
            Self::AtLeast(value) | Self::Equal(value) => value,
            Self::AnySet(mask) => T::truncate(flag.into() | mask.into()),
            Self::AnyClear(mask) => T::truncate(flag.into() & mask.into()),
        };
        self.is_met_by(value).then_some(value)
    }

    /// The operand and the driver's selector, if `context` supports the condition.
    pub(crate) fn encode(self, context: &Context) -> Result<(u64, u32)> {
        ensure_width::<T>(context)?;
        let (value, selector) = match self {
            Self::AtLeast(value) => (value, WaitFlags::CU_STREAM_WAIT_VALUE_GEQ),
            Self::Equal(value) => (value, WaitFlags::CU_STREAM_WAIT_VALUE_EQ),
            Self::AnySet(mask) => (mask, WaitFlags::CU_STREAM_WAIT_VALUE_AND),
            Self::AnyClear(mask) => {
                context.ensure_supports(
                    context.capabilities().wait_nor,
                    "waiting for a clear bit (NOR)",
                )?;
                (mask, WaitFlags::CU_STREAM_WAIT_VALUE_NOR)
            }
        };
        Ok((value.into(), selector.0))
    }
}

/// An atomic change to a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction<T> {
    /// Adds the value, wrapping around.
    Add(T),
    /// Keeps only these bits.
    And(T),
    /// Sets these bits.
    Or(T),
}

/// Who sees earlier writes before later ones, across a barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BarrierScope {
    /// The stream's own GPU.
    Device,
    /// The host and every GPU.
    System,
}

pub(crate) fn ensure_width<T: FlagValue>(context: &Context) -> Result<()> {
    let capabilities = context.capabilities();
    context.ensure_supports(capabilities.flags, "stream memory operations")?;
    context.ensure_supports(capabilities.wide_flags || !T::IS_WIDE, "64-bit flags")
}
