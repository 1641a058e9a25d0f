//! Shared addresses: within a destination, which is refused, and between it and a source.

use std::ops::Range;

use smallvec::SmallVec;

use super::Layout;
use crate::error::{Error, Result};

/// The most elements of interleaved axes that are checked one by one.
const MAX_ENUMERATED: usize = 1 << 20;

impl Layout {
    pub(crate) fn ensure_no_self_overlap(&self) -> Result<()> {
        if self.is_row_major() {
            return Ok(());
        }
        // An axis that steps over everything inside it adds no overlap. Only the axes up to the
        // last that does not are in doubt.
        let steps = self.steps();
        let (mut reach, mut in_doubt) = (0, 0);
        for (index, &(step, len)) in steps.iter().enumerate() {
            if step <= reach {
                in_doubt = index + 1;
            }
            reach += step * (len - 1);
        }
        let verdict = match overlaps(&steps[..in_doubt]) {
            Some(false) => return Ok(()),
            Some(true) => "put several elements at one address",
            None => "interleave too many elements to prove them distinct",
        };
        Err(Error::argument(format!(
            "the destination's strides {:?} with shape {:?} {verdict}; copy into a dense tensor",
            self.strides(),
            self.shape()
        )))
    }
}

/// Where the copies of a batch get in each other's way. Each list is of places, in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Conflicts {
    /// Sources that meet a destination.
    pub(crate) overwritten: Vec<usize>,
    /// Destinations that meet another one.
    pub(crate) rewritten: Vec<usize>,
}

impl Conflicts {
    /// Of the extents that are `written` and `read`.
    pub(crate) fn new(
        written: impl Iterator<Item = Range<u64>>,
        read: impl Iterator<Item = Range<u64>>,
    ) -> Self {
        let written = written.enumerate().filter(|(_, it)| !it.is_empty());
        let mut written: SmallVec<[_; 1]> = written.collect();
        written.sort_unstable_by_key(|(_, extent)| extent.start);
        let mut rewritten = Vec::new();
        // Each end becomes the farthest so far, so that one search answers for all that start earlier.
        for index in 1..written.len() {
            let ((before, earlier), (place, extent)) = (&written[index - 1], &written[index]);
            if extent.start < earlier.end {
                rewritten.extend([*before, *place]);
            }
            written[index].1.end = extent.end.max(earlier.end);
        }
        rewritten.sort_unstable();
        rewritten.dedup();
        let is_met = |extent: &Range<u64>| {
            let earlier = &written[..written.partition_point(|(_, it)| it.start < extent.end)];
            !extent.is_empty() && earlier.last().is_some_and(|(_, it)| extent.start < it.end)
        };
        let met = read.enumerate().filter(|(_, extent)| is_met(extent));
        Self {
            overwritten: met.map(|(place, _)| place).collect(),
            rewritten,
        }
    }
}

fn overlaps(steps: &[(usize, usize)]) -> Option<bool> {
    if steps.is_empty() {
        return Some(false);
    }
    let count: usize = steps.iter().map(|&(_, len)| len).product();
    let reach: usize = steps.iter().map(|&(step, len)| step * (len - 1)).sum();
    if steps[0].0 == 0 || count > reach + 1 {
        return Some(true);
    }
    if count > MAX_ENUMERATED {
        return None;
    }
    let mut offsets = vec![0];
    for &(step, len) in steps {
        offsets = (0..len)
            .flat_map(|index| offsets.iter().map(move |offset| offset + index * step))
            .collect();
    }
    offsets.sort_unstable();
    Some(offsets.windows(2).any(|pair| pair[0] == pair[1]))
}
