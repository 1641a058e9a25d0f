//! What can be lent to cudarc at once: a view, or a tuple of them.

use bytemuck::Pod;
use cudarc::driver::{CudaView, CudaViewMut};
use smallvec::SmallVec;

use super::CudarcStream;
use super::loan::Loan;
use crate::error::Result;
use crate::memory::{Readable, View, ViewMut};
use crate::track::{Access, Operand};

type Operands<'a> = SmallVec<[Operand<'a>; 4]>;

/// A generic bound reaches these items, but they are no part of the interface and may change.
mod sealed {
    use super::{CudarcStream, Operands, Result};

    pub trait Views {
        #[doc(hidden)]
        type Loans<'s>;

        #[doc(hidden)]
        fn declare<'a>(&'a self, stream: &CudarcStream, operands: &mut Operands<'a>) -> Result<()>;

        /// # Safety
        ///
        /// As for `Loan::new`.
        #[doc(hidden)]
        unsafe fn lend<'s>(&self, stream: &'s CudarcStream) -> Result<Self::Loans<'s>>;
    }
}

/// A [`View`], a [`ViewMut`], or a tuple of up to eight of these, for [`CudarcStream::lend_all`].
///
/// It is sealed. Its hidden items are no part of the interface.
pub trait Lendable: sealed::Views {
    /// The same as cudarc's views.
    type Lent<'a>;

    #[doc(hidden)]
    fn lent<'a>(loans: &'a mut Self::Loans<'_>) -> Self::Lent<'a>;
}

macro_rules! lendable_view {
    ($ours:ident, $access:ident, $theirs:ident, $convert:ident) => {
        impl<T: Pod> sealed::Views for $ours<'_, T> {
            type Loans<'s> = Loan<'s, T>;

            fn declare<'a>(
                &'a self,
                stream: &CudarcStream,
                operands: &mut Operands<'a>,
            ) -> Result<()> {
                operands.push(self.view().operand(Access::$access));
                stream.ensure_reaches(self.view().allocation)
            }

            unsafe fn lend<'s>(&self, stream: &'s CudarcStream) -> Result<Loan<'s, T>> {
                // SAFETY: the caller's promise.
                unsafe { Loan::new(stream, self.address(), self.len()) }
            }
        }

        impl<T: Pod> Lendable for $ours<'_, T> {
            type Lent<'a> = $theirs<'a, T>;

            fn lent<'a>(loan: &'a mut Loan<'_, T>) -> $theirs<'a, T> {
                loan.slice().$convert()
            }
        }
    };
}

lendable_view!(View, Read, CudaView, as_view);
lendable_view!(ViewMut, Write, CudaViewMut, as_view_mut);

macro_rules! lendable_tuple {
    ($($name:ident $index:tt),+) => {
        impl<$($name: Lendable),+> sealed::Views for ($($name,)+) {
            type Loans<'s> = ($($name::Loans<'s>,)+);

            fn declare<'a>(
                &'a self,
                stream: &CudarcStream,
                operands: &mut Operands<'a>,
            ) -> Result<()> {
                $(self.$index.declare(stream, operands)?;)+
                Ok(())
            }

            unsafe fn lend<'s>(&self, stream: &'s CudarcStream) -> Result<Self::Loans<'s>> {
                // SAFETY: the caller's promise.
                unsafe { Ok(($(self.$index.lend(stream)?,)+)) }
            }
        }

        impl<$($name: Lendable),+> Lendable for ($($name,)+) {
            type Lent<'a> = ($($name::Lent<'a>,)+);

            fn lent<'a>(loans: &'a mut Self::Loans<'_>) -> Self::Lent<'a> {
                ($($name::lent(&mut loans.$index),)+)
            }
        }
    };
}

lendable_tuple!(A 0, B 1);
lendable_tuple!(A 0, B 1, C 2);
lendable_tuple!(A 0, B 1, C 2, D 3);
lendable_tuple!(A 0, B 1, C 2, D 3, E 4);
lendable_tuple!(A 0, B 1, C 2, D 3, E 4, F 5);
lendable_tuple!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
lendable_tuple!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
