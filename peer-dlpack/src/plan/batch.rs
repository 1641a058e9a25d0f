//! Many copies laid end to end, so that a batch streams as one tensor does.

use std::ops::Range;

use smallvec::SmallVec;

use super::{CopyPlan, Segment};
use crate::error::Result;
use crate::headroom::ensure_headroom;

/// Every copy starts on such a boundary, so that kernels can move it in wide words.
const ALIGNMENT: usize = 64;

/// Which side of a batch's copies is staging memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packed {
    /// The sources are gathered.
    Dst,
    /// The destinations are scattered to.
    Src,
    /// Each source goes straight to its destination.
    Neither,
}

/// Copies, each at an offset in one run of positions.
#[derive(Debug)]
pub(crate) struct BatchLayout {
    parts: SmallVec<[(usize, CopyPlan); 1]>,
    packed: Packed,
    bytes: usize,
}

impl BatchLayout {
    /// The same plans give the same offsets, whichever side is packed.
    pub(crate) fn new(plans: &[CopyPlan], packed: Packed) -> Result<Self> {
        ensure_headroom(
            plans.len(),
            size_of::<(usize, CopyPlan)>() + CopyPlan::heap_bytes(plans),
        )?;
        let mut bytes = 0_usize;
        let place = |plan: &CopyPlan| {
            let offset = bytes.next_multiple_of(ALIGNMENT);
            bytes = offset + plan.bytes();
            match packed {
                Packed::Dst => (offset, plan.gather()),
                Packed::Src => (offset, plan.scatter()),
                Packed::Neither => (offset, plan.clone()),
            }
        };
        let mut parts = SmallVec::with_capacity(plans.len());
        parts.extend(plans.iter().map(place));
        Ok(Self {
            parts,
            packed,
            bytes,
        })
    }

    /// Makes one copy of flat ones that follow each other on both sides, as tensors do that were
    /// allocated in turn. No copy may leave its allocation, whose end `end_of` gives.
    pub(crate) fn join_neighbours(
        &mut self,
        mut end_of: impl FnMut(u64) -> Result<Option<u64>>,
    ) -> Result<()> {
        let is_gather = self.packed == Packed::Dst;
        let address = |plan: &CopyPlan| if is_gather { plan.src } else { plan.dst };
        let (mut last, mut allocation_end) = (0, None);
        for next in 1..self.parts.len() {
            let ((offset, plan), (next_offset, next_plan)) = (&self.parts[last], &self.parts[next]);
            let (start, run) = (address(plan), next_plan.run);
            let is_neighbour = plan.is_flat()
                && next_plan.is_flat()
                && offset + plan.run == *next_offset
                && start + plan.run as u64 == address(next_plan);
            if is_neighbour && allocation_end.is_none() {
                allocation_end = end_of(start)?;
            }
            if is_neighbour && Some(address(next_plan) + run as u64) <= allocation_end {
                self.parts[last].1.run += run;
            } else {
                (last, allocation_end) = (last + 1, None);
                self.parts.swap(last, next);
            }
        }
        self.parts.truncate(last + 1);
        Ok(())
    }

    /// The length that a batch of `plans` has.
    pub(crate) fn bytes_of(plans: &[CopyPlan]) -> usize {
        plans.iter().fold(0, |bytes, plan| {
            bytes.next_multiple_of(ALIGNMENT) + plan.bytes()
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn copies(&self) -> usize {
        self.parts.len()
    }

    pub(crate) fn packed(&self) -> Packed {
        self.packed
    }

    /// The copies that move `window`, whose first position is staged at `staging`.
    pub(crate) fn segments(
        &self,
        window: Range<usize>,
        staging: u64,
    ) -> impl Iterator<Item = Segment<'_>> + Clone {
        let Range { start, end } = window;
        let first = self
            .parts
            .partition_point(|(offset, _)| *offset <= start)
            .saturating_sub(1);
        self.parts[first..]
            .iter()
            .take_while(move |(offset, _)| *offset < end)
            .filter_map(move |(offset, plan)| {
                let mut segment =
                    plan.segment(start.saturating_sub(*offset)..(end - offset).min(plan.bytes()));
                let origin = staging
                    .wrapping_add(*offset as u64)
                    .wrapping_sub(start as u64);
                match self.packed {
                    Packed::Dst => segment.dst = origin,
                    Packed::Src => segment.src = origin,
                    Packed::Neither => {}
                }
                (!segment.positions.is_empty()).then_some(segment)
            })
    }
}
