//! Where each streamed weight lies on the GPU. No driver call here.

use std::collections::BTreeMap;
use std::ops::Range;

/// Space is taken in address order, round and round, so the weights that make way are the oldest.
pub(super) struct Ring {
    bytes: usize,
    /// Where the next search begins.
    head: usize,
    /// The weight that starts at each offset, and its end.
    taken: BTreeMap<usize, (usize, usize)>,
}

impl Ring {
    pub(super) fn new(bytes: usize) -> Self {
        Self {
            bytes,
            head: 0,
            taken: BTreeMap::new(),
        }
    }

    /// The next place for `bytes` where no weight `is_kept`.
    pub(super) fn find(&self, bytes: usize, is_kept: impl Fn(usize) -> bool) -> Option<usize> {
        let search_from = |mut start: usize| {
            while start + bytes <= self.bytes {
                match self.within(start..start + bytes).find(|it| is_kept(it.0)) {
                    Some((_, end)) => start = end,
                    None => return Some(start),
                }
            }
            None
        };
        search_from(self.head).or_else(|| search_from(0))
    }

    /// The weights that meet `range` and their ends, last first.
    pub(super) fn within(&self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let earlier = self.taken.range(..range.end).rev().map(|it| *it.1);
        earlier.take_while(move |(_, end)| range.start < *end)
    }

    /// `range` must be free.
    pub(super) fn insert(&mut self, weight: usize, range: Range<usize>) {
        self.taken.insert(range.start, (weight, range.end));
        self.head = range.end;
    }

    pub(super) fn remove(&mut self, offset: usize) {
        self.taken.remove(&offset);
    }

    pub(super) fn rewind(&mut self) {
        self.head = 0;
    }
}
