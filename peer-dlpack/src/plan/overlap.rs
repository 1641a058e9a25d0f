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

/// Where the copies of a batch get in each other's way. Each list is in the order of places.
#[derive(Debug, Default)]
pub(crate) struct Conflicts {
    /// The places of sources that meet a destination.
    pub(crate) overwritten: Vec<usize>,
    /// The place and turn of each destination whose turn is not 0.
    turns: Vec<(usize, usize)>,
}

impl Conflicts {
    /// Of the extents that are `written` and `read`. Destinations that meet share a turn if each
    /// `has_gaps`: they may only interleave, and are in no batch of the driver's.
    pub(crate) fn new(
        written: impl Iterator<Item = Range<u64>>,
        read: impl Iterator<Item = Range<u64>>,
        has_gaps: impl Fn(usize) -> bool,
    ) -> Self {
        let written = written.enumerate().filter(|(_, it)| !it.is_empty());
        let mut written: SmallVec<[_; 1]> = written.collect();
        written.sort_unstable_by_key(|(_, extent)| extent.start);
        // Each end becomes the farthest so far, so that one search answers for all that start earlier.
        for index in 1..written.len() {
            written[index].1.end = written[index].1.end.max(written[index - 1].1.end);
        }
        let mut turns = Vec::new();
        for chain in written.chunk_by(|(_, earlier), (_, extent)| extent.start < earlier.end) {
            if chain.len() > 1 && !chain.iter().all(|&(place, _)| has_gaps(place)) {
                let mut places: Vec<_> = chain.iter().map(|&(place, _)| place).collect();
                places.sort_unstable();
                turns.extend(places.into_iter().zip(0..).skip(1));
            }
        }
        turns.sort_unstable();
        let is_met = |extent: &Range<u64>| {
            let earlier = &written[..written.partition_point(|(_, it)| it.start < extent.end)];
            !extent.is_empty() && earlier.last().is_some_and(|(_, it)| extent.start < it.end)
        };
        let met = read.enumerate().filter(|(_, extent)| is_met(extent));
        Self {
            overwritten: met.map(|(place, _)| place).collect(),
            turns,
        }
    }

    /// A destination is written after those of earlier turns, and meets none of its own turn.
    pub(crate) fn turn(&self, place: usize) -> usize {
        let found = self.turns.binary_search_by_key(&place, |it| it.0);
        found.map_or(0, |index| self.turns[index].1)
    }

    pub(crate) fn is_overwritten(&self, place: usize) -> bool {
        self.overwritten.binary_search(&place).is_ok()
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
