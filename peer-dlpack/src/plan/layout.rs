//! A validated shape and strides.

use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{Error, Result};

pub(crate) const MAX_RANK: usize = 64;

pub(crate) type Dims<T> = SmallVec<[T; 4]>;

/// Where each element lies. Every size and offset in it, in elements or bytes, fits an `isize`.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    shape: Dims<usize>,
    /// In elements.
    strides: Dims<isize>,
    element_bits: usize,
    len: usize,
    /// The bytes that hold elements, counted from the first element.
    extent: Range<isize>,
    /// Nearly every tensor is, which settles what each move asks of its layout.
    is_row_major: bool,
}

impl Layout {
    /// No `strides` means row-major.
    pub(crate) fn new(
        shape: &[usize],
        strides: Option<&[isize]>,
        element_bits: usize,
    ) -> Result<Self> {
        if shape.len() > MAX_RANK {
            return Err(Error::tensor(format!(
                "ndim is {}, and the limit is {MAX_RANK}",
                shape.len()
            )));
        }
        if let Some(strides) = strides.filter(|strides| strides.len() != shape.len()) {
            return Err(Error::tensor(format!(
                "strides {strides:?} do not match shape {shape:?}"
            )));
        }
        if element_bits == 0 {
            return Err(Error::tensor("dtype has no bits or no lanes"));
        }
        let fits = |elements: i128| {
            let bits = elements.checked_mul(element_bits as i128)?;
            isize::try_from(elements)
                .and(isize::try_from(bits / 8 + bits.signum()))
                .ok()
                .map(|_| bits)
        };
        let is_empty = shape.contains(&0);
        let len = shape
            .iter()
            .try_fold(usize::from(!is_empty), |len, &axis| len.checked_mul(axis));
        let len = len
            .filter(|&len| {
                fits(len as i128).is_some()
                    && shape.iter().all(|&axis| isize::try_from(axis).is_ok())
            })
            .ok_or_else(|| Error::tensor(format!("shape {shape:?} overflows the address space")))?;
        let mut strides = match strides {
            Some(strides) if !is_empty => Dims::from_slice(strides),
            _ => row_major(shape),
        };
        let (mut lowest, mut highest) = (0_i128, 0_i128);
        for (&axis, stride) in shape.iter().zip(&mut strides).filter(|_| !is_empty) {
            if axis == 1 && *stride < 0 {
                // It means nothing, and a negative stride aborts PyTorch.
                *stride = 1;
            }
            let reach = (axis as i128 - 1) * *stride as i128;
            (lowest, highest) = (
                lowest.saturating_add(reach.min(0)),
                highest.saturating_add(reach.max(0)),
            );
        }
        let end = highest.saturating_add(i128::from(!is_empty));
        let (Some(start), Some(end), Some(_)) =
            (fits(lowest), fits(end), fits(end.saturating_sub(lowest)))
        else {
            return Err(Error::tensor(format!(
                "strides {strides:?} with shape {shape:?} overflow the address space"
            )));
        };
        let extent = start.div_euclid(8) as isize..((end + 7) / 8) as isize;
        let expected = row_major(shape);
        let mut axes = shape.iter().zip(strides.iter().zip(&expected));
        Ok(Self {
            is_row_major: axes.all(|(&len, (a, b))| len == 1 || a == b),
            shape: Dims::from_slice(shape),
            strides,
            element_bits,
            len,
            extent,
        })
    }

    /// As [`new`](Self::new), and quicker for the commonest layout: row-major, with elements.
    #[inline]
    pub(crate) fn of_dims(
        shape: Dims<usize>,
        strides: Dims<isize>,
        element_bits: usize,
    ) -> Result<Self> {
        let step = |len: usize, (&axis, &stride): (&usize, &isize)| {
            len.checked_mul(axis)
                .filter(|_| usize::try_from(stride) == Ok(len))
        };
        let len = shape.iter().zip(&strides).rev().try_fold(1, step);
        let bits = len.and_then(|len| isize::try_from(len.checked_mul(element_bits)?).ok());
        match (len, bits) {
            (Some(len), Some(bits @ 1..))
                if shape.len() == strides.len() && shape.len() <= MAX_RANK =>
            {
                Ok(Self {
                    shape,
                    strides,
                    element_bits,
                    len,
                    extent: 0..(bits - 1) / 8 + 1,
                    is_row_major: true,
                })
            }
            _ => Self::new(&shape, Some(&strides), element_bits),
        }
    }

    /// One dense axis, for memory that exists and so cannot overflow.
    pub(crate) fn of_slice<T>(len: usize) -> Self {
        Self {
            shape: Dims::from_slice(&[len]),
            strides: Dims::from_slice(&[1]),
            element_bits: 8 * size_of::<T>(),
            len,
            extent: 0..(len * size_of::<T>()) as isize,
            is_row_major: true,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub(crate) fn element_bits(&self) -> usize {
        self.element_bits
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The bytes that the elements take when packed: rounded up once, over all the bits.
    #[inline]
    pub(crate) fn byte_len(&self) -> usize {
        (self.len as u128 * self.element_bits as u128).div_ceil(8) as usize
    }

    /// The addresses that hold elements, if the first is at `address` and they do not wrap around.
    pub(crate) fn extent_at(&self, address: u64) -> Option<Range<u64>> {
        Some(
            address.checked_add_signed(self.extent.start as i64)?
                ..address.checked_add_signed(self.extent.end as i64)?,
        )
    }

    /// The axes longer than 1 as (step, length), smallest step first. Signs are dropped.
    pub(super) fn steps(&self) -> Dims<(usize, usize)> {
        let axes = self
            .strides
            .iter()
            .zip(&self.shape)
            .filter(|&(_, &len)| len > 1);
        let mut steps: Dims<_> = axes
            .map(|(stride, &len)| (stride.unsigned_abs(), len))
            .collect();
        steps.sort_unstable();
        steps
    }

    /// Whether the elements fill the bytes from the first one on, in some order of the axes.
    pub(crate) fn is_dense(&self) -> bool {
        let tiles = |filled, &(step, len): &(usize, usize)| (step == filled).then(|| filled * len);
        self.is_row_major
            || (self.extent.start == 0 && self.steps().iter().try_fold(1, tiles).is_some())
    }

    /// Whether the elements span more bytes than they take.
    pub(crate) fn has_gaps(&self) -> bool {
        self.extent.len() > self.byte_len()
    }

    pub(crate) fn is_row_major(&self) -> bool {
        self.is_row_major
    }

    /// The layout of a copy: the same if dense, so that it moves as flat bytes, else row-major.
    pub(crate) fn of_copy(&self) -> Self {
        if self.is_dense() {
            return self.clone();
        }
        Self {
            strides: row_major(&self.shape),
            extent: 0..self.byte_len() as isize,
            is_row_major: true,
            ..self.clone()
        }
    }
}

fn row_major(shape: &[usize]) -> Dims<isize> {
    let mut strides = Dims::from_elem(1_isize, shape.len());
    for axis in (1..shape.len()).rev() {
        // Only an empty tensor can saturate, and its strides mean nothing.
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1) as isize);
    }
    strides
}
