//! Two layouts of one shape, reduced to the fewest and longest runs of bytes.

use std::ops::Range;

use smallvec::SmallVec;

use super::Layout;
use crate::error::{Error, Result};

/// One loop of a copy. Strides are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    pub(crate) dst: isize,
    pub(crate) src: isize,
}

/// The side that a copy walks in address order. The host pays most for jumps, so it leads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lead {
    Dst,
    Src,
}

/// A copy as nested loops around a run of bytes that is contiguous on both sides.
///
/// Walking the loops numbers every byte. That is its *position*: where it lies when packed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CopyPlan {
    pub(crate) dst: u64,
    pub(crate) src: u64,
    pub(crate) run: usize,
    /// Innermost first, and each longer than 1.
    pub(crate) axes: SmallVec<[Axis; 2]>,
}

/// Some positions of a plan, with the addresses of position 0.
#[derive(Clone, Debug)]
pub(crate) struct Segment<'a> {
    pub(crate) dst: u64,
    pub(crate) src: u64,
    pub(crate) run: usize,
    pub(crate) axes: &'a [Axis],
    pub(crate) positions: Range<usize>,
}

impl CopyPlan {
    /// The layouts must have one shape and element size, and at least one element.
    pub(crate) fn new(dst: (u64, &Layout), src: (u64, &Layout), lead: Lead) -> Result<Self> {
        if dst.1.is_row_major() && src.1.is_row_major() {
            return Ok(Self::flat(dst.0, src.0, dst.1.byte_len()));
        }
        let bits = dst.1.element_bits();
        let to_bytes = |elements: isize| {
            let bits = elements as i128 * bits as i128;
            (bits % 8 == 0).then_some((bits / 8) as isize).ok_or_else(|| {
                Error::unsupported(format!(
                    "strides {:?} and {:?} would split a byte between {}-bit elements; make the rows whole bytes",
                    dst.1.strides(),
                    src.1.strides(),
                    dst.1.element_bits(),
                ))
            })
        };
        // In elements, until the end.
        let mut plan = Self::flat(dst.0, src.0, 1);
        for ((&len, &dst), &src) in dst
            .1
            .shape()
            .iter()
            .zip(dst.1.strides())
            .zip(src.1.strides())
        {
            if len == 1 {
                continue;
            }
            let mut axis = Axis { len, dst, src };
            if axis.stride(lead) < 0 {
                let last = len as isize - 1;
                plan.dst = plan.dst.wrapping_add_signed((to_bytes(dst)? * last) as i64);
                plan.src = plan.src.wrapping_add_signed((to_bytes(src)? * last) as i64);
                axis = Axis {
                    len,
                    dst: -dst,
                    src: -src,
                };
            }
            plan.axes.push(axis);
        }
        // A broadcast axis goes outermost, where it breaks no run.
        plan.axes.sort_unstable_by_key(|axis| {
            (
                axis.stride(lead) == 0,
                axis.stride(lead),
                axis.dst.unsigned_abs(),
            )
        });
        plan.merge();
        plan.run = if plan.is_flat() {
            dst.1.byte_len()
        } else {
            to_bytes(plan.run as isize)? as usize
        };
        for axis in &mut plan.axes {
            (axis.dst, axis.src) = (to_bytes(axis.dst)?, to_bytes(axis.src)?);
        }
        Ok(plan)
    }

    /// One run of bytes.
    pub(crate) fn flat(dst: u64, src: u64, run: usize) -> Self {
        let axes = SmallVec::new();
        Self {
            dst,
            src,
            run,
            axes,
        }
    }

    /// The most that a clone of any of `plans` allocates.
    pub(crate) fn heap_bytes(plans: &[Self]) -> usize {
        let spilled = plans.iter().filter(|plan| plan.axes.spilled());
        let axes = spilled.map(|plan| plan.axes.capacity()).max();
        2 * axes.unwrap_or(0) * size_of::<Axis>()
    }

    pub(crate) fn is_flat(&self) -> bool {
        self.axes.is_empty()
    }

    /// Whether every byte would be copied onto itself.
    pub(crate) fn is_identity(&self) -> bool {
        self.dst == self.src && self.axes.iter().all(|axis| axis.dst == axis.src)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.axes
            .iter()
            .fold(self.run, |bytes, axis| bytes * axis.len)
    }

    /// The first half of a staged copy: from the source to its positions, counted from address 0.
    pub(crate) fn gather(&self) -> Self {
        self.packing((0, self.src), |axis| &mut axis.dst)
    }

    /// The second half: from positions, counted from address 0, to the destination.
    pub(crate) fn scatter(&self) -> Self {
        self.packing((self.dst, 0), |axis| &mut axis.src)
    }

    pub(crate) fn segment(&self, positions: Range<usize>) -> Segment<'_> {
        Segment {
            dst: self.dst,
            src: self.src,
            run: self.run,
            axes: &self.axes,
            positions,
        }
    }

    pub(crate) fn whole(&self) -> Segment<'_> {
        self.segment(0..self.bytes())
    }

    fn packing(&self, (dst, src): (u64, u64), side: impl Fn(&mut Axis) -> &mut isize) -> Self {
        let (mut half, mut inner) = (Self::flat(dst, src, self.run), self.run);
        if !self.is_flat() {
            half.axes.clone_from(&self.axes);
            for axis in &mut half.axes {
                *side(axis) = inner as isize;
                inner *= axis.len;
            }
            half.merge();
        }
        half
    }

    /// Joins each loop to the one inside it where it carries straight on. Positions stay the same.
    fn merge(&mut self) {
        let mut merged = SmallVec::<[Axis; 2]>::new();
        for axis in self.axes.drain(..) {
            let carries_on = |inner: &Axis| {
                let past = |stride: isize| stride.checked_mul(inner.len as isize);
                past(inner.dst) == Some(axis.dst) && past(inner.src) == Some(axis.src)
            };
            match merged.last_mut() {
                None if axis.dst == self.run as isize && axis.src == self.run as isize => {
                    self.run *= axis.len
                }
                Some(inner) if carries_on(inner) => inner.len *= axis.len,
                _ => merged.push(axis),
            }
        }
        self.axes = merged;
    }
}

impl Axis {
    fn stride(&self, side: Lead) -> isize {
        match side {
            Lead::Dst => self.dst,
            Lead::Src => self.src,
        }
    }
}

impl Segment<'_> {
    pub(crate) fn is_flat(&self) -> bool {
        self.axes.is_empty()
    }

    /// The destination and source addresses of a position.
    pub(crate) fn addresses(&self, position: usize) -> (u64, u64) {
        let (mut rest, within) = (position / self.run, (position % self.run) as u64);
        let (mut dst, mut src) = (self.dst.wrapping_add(within), self.src.wrapping_add(within));
        for axis in self.axes {
            let index = (rest % axis.len) as isize;
            dst = dst.wrapping_add_signed((index * axis.dst) as i64);
            src = src.wrapping_add_signed((index * axis.src) as i64);
            rest /= axis.len;
        }
        (dst, src)
    }

    /// The positions before the first whole run, in whole runs, and after them.
    pub(crate) fn split_at_runs(&self) -> [Range<usize>; 3] {
        let Range { start, end } = self.positions;
        let first = start.next_multiple_of(self.run).min(end);
        let last = (end - end % self.run).max(first);
        [start..first, first..last, last..end]
    }
}
