//! Borrowed ranges of device or pinned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use super::Allocation;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::stream::Operand;
use crate::track::Access;

/// One seal for each trait and element type. With fewer, another crate could implement
/// `Writable<ItsOwnType>` for a shared view.
pub(crate) mod sealed {
    pub trait Shared<T> {}
    pub trait Exclusive<T> {}
}

/// Memory that GPU work can read: a buffer or a view.
pub trait Readable<T: Pod>: sealed::Shared<T> {
    /// All of it, for reading.
    fn view(&self) -> View<'_, T>;
}

/// Memory that GPU work can write: a buffer or a mutable view.
pub trait Writable<T: Pod>: Readable<T> + sealed::Exclusive<T> {
    /// All of it, for writing.
    fn view_mut(&mut self) -> ViewMut<'_, T>;
}

/// A shared range of a device or pinned buffer.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) allocation: &'a Allocation,
    /// In elements, as `len` is.
    start: usize,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// An exclusive range of a device or pinned buffer.
///
/// ```
/// # fn main() -> cuda_safe::Result<()> {
/// # let rig = cuda_sim::Rig::new();
/// # let cuda = cuda_safe::Cuda::with_driver(rig.driver())?;
/// # let stream = cuda.device(0)?.primary_context()?.create_stream()?;
/// let mut buffer = stream.alloc::<u32>(8)?;
/// let (mut front, mut back) = buffer.split_at_mut(4)?;
/// stream.fill(&mut front, 7)?;
/// stream.copy(&mut back, &front)?;
/// # Ok(()) }
/// ```
pub struct ViewMut<'a, T>(View<'a, T>);

impl<'a, T: Pod> View<'a, T> {
    #[inline]
    pub(crate) fn whole(allocation: &'a Allocation, len: usize) -> Self {
        Self {
            allocation,
            start: 0,
            len,
            element: PhantomData,
        }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element's address, as GPUs see it.
    #[inline]
    pub fn address(&self) -> u64 {
        self.allocation.address + (self.start * size_of::<T>()) as u64
    }

    /// The context that allocated the memory.
    pub fn context(&self) -> &'a Context {
        &self.allocation.context
    }

    /// A part of this view.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match start.zip(end) {
            Some((start, end)) if start <= end && end <= self.len => Ok(Self {
                start: self.start + start,
                len: end - start,
                ..*self
            }),
            _ => Err(Error::invalid(format!(
                "the range {}..{} does not lie within {} elements",
                start.unwrap_or(usize::MAX),
                end.unwrap_or(usize::MAX),
                self.len
            ))),
        }
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at(&self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    /// The same memory as bytes.
    pub fn as_bytes(&self) -> View<'a, u8> {
        let start = self.start * size_of::<T>();
        View {
            allocation: self.allocation,
            start,
            len: self.byte_len(),
            element: PhantomData,
        }
    }

    pub(crate) fn location(&self) -> (&'a Context, u64) {
        (self.context(), self.address())
    }

    #[inline]
    pub(crate) fn byte_len(&self) -> usize {
        self.len * size_of::<T>()
    }

    #[inline]
    pub(crate) fn operand(&self, access: Access) -> Operand<'a> {
        let start = self.start * size_of::<T>();
        Operand {
            usage: &self.allocation.usage,
            access,
            bytes: start..start + self.byte_len(),
            is_on_host: self.allocation.is_pinned(),
        }
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// The caller must have exclusive access to `view`'s range for `'a`.
    #[inline]
    pub(crate) fn exclusive(view: View<'a, T>) -> Self {
        Self(view)
    }

    /// The same memory as bytes.
    pub fn into_bytes(self) -> ViewMut<'a, u8> {
        ViewMut(self.0.as_bytes())
    }
}

/// Gives a type that implements [`Readable`] the traits and methods of writable memory.
macro_rules! writable_memory {
    ($name:ident $(<$lifetime:lifetime>)?) => {
        impl<$($lifetime,)? T: Pod> $crate::memory::view::sealed::Shared<T> for $name<$($lifetime,)? T> {}
        impl<$($lifetime,)? T: Pod> $crate::memory::view::sealed::Exclusive<T> for $name<$($lifetime,)? T> {}

        impl<$($lifetime,)? T: Pod> $crate::Writable<T> for $name<$($lifetime,)? T> {
            #[inline]
            fn view_mut(&mut self) -> $crate::ViewMut<'_, T> {
                $crate::ViewMut::exclusive(Readable::view(self))
            }
        }

        impl<$($lifetime,)? T: Pod> $name<$($lifetime,)? T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.view().len()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.view().is_empty()
            }

            /// The first element's address, as GPUs see it.
            pub fn address(&self) -> u64 {
                self.view().address()
            }

            /// The context that allocated the memory.
            pub fn context(&self) -> &$crate::Context {
                self.view().context()
            }

            /// A part, for reading.
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> Result<View<'_, T>> {
                self.view().slice(range)
            }

            /// A part, for writing.
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> Result<$crate::ViewMut<'_, T>> {
                self.slice(range).map($crate::ViewMut::exclusive)
            }

            /// The elements before `middle`, and the rest, both for writing.
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> Result<($crate::ViewMut<'_, T>, $crate::ViewMut<'_, T>)> {
                let (front, back) = Readable::view(self).split_at(middle)?;
                Ok(($crate::ViewMut::exclusive(front), $crate::ViewMut::exclusive(back)))
            }
        }

        impl<$($lifetime,)? T: Pod> std::fmt::Debug for $name<$($lifetime,)? T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.view().describe(stringify!($name), f)
            }
        }
    };
}

pub(crate) use writable_memory;

writable_memory!(ViewMut<'a>);

impl<T: Pod> Readable<T> for ViewMut<'_, T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        self.0
    }
}

impl<T: Pod> sealed::Shared<T> for View<'_, T> {}

impl<T: Pod> Readable<T> for View<'_, T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        *self
    }
}

impl<T: Pod> View<'_, T> {
    pub(crate) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("address", &format_args!("{:#x}", self.address()))
            .field("len", &self.len)
            .field("device", &self.context().device())
            .finish()
    }
}

impl<T: Pod> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("View", f)
    }
}
