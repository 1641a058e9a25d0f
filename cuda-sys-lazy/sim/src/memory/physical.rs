//! Physical memory, and the mappings of it that back a reservation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::storage::Storage;
use crate::clock::Uses;

/// What `cuMemCreate` or an import made. Its handle and each of its mappings hold it.
pub(crate) struct Physical {
    pub device: usize,
    pub size: u64,
    /// It counts as its exporter's memory, and cannot be exported again.
    pub is_imported: bool,
    pub storage: Mutex<Storage>,
}

pub(crate) struct Mapping {
    pub physical: Arc<Physical>,
    /// The devices that may read and write it.
    pub access: BTreeSet<usize>,
    pub uses: Uses,
}

/// The mappings of one reservation, by their offset in it.
#[derive(Default)]
pub(crate) struct Mappings(pub BTreeMap<u64, Mapping>);

impl Mappings {
    /// The offsets of the mappings that meet `bytes`, in order.
    pub fn meeting(&self, bytes: Range<u64>) -> Vec<u64> {
        let earlier = self.0.range(..bytes.end).rev();
        let mut starts: Vec<_> = earlier
            .take_while(|(start, it)| bytes.start < **start + it.physical.size)
            .map(|(start, _)| *start)
            .collect();
        starts.reverse();
        starts
    }

    /// Whether every byte lies in a mapping that is `wanted`.
    pub fn cover(&self, bytes: Range<u64>, wanted: impl Fn(&Mapping) -> bool) -> bool {
        let extend = |reached: u64, start: u64| {
            let mapping = &self.0[&start];
            (start <= reached && wanted(mapping)).then_some(start + mapping.physical.size)
        };
        let mut starts = self.meeting(bytes.clone()).into_iter();
        (starts.try_fold(bytes.start, extend)).is_some_and(|end| end >= bytes.end)
    }

    /// The offsets of the mappings that make up `bytes`, unless it has a hole or cuts one.
    pub fn exactly(&self, bytes: Range<u64>) -> Option<Vec<u64>> {
        let starts = self.meeting(bytes.clone());
        let total: u64 = starts.iter().map(|it| self.0[it].physical.size).sum();
        (total == bytes.end - bytes.start && self.cover(bytes, |_| true)).then_some(starts)
    }

    /// Whether `device` has access. A mapping that no device has yet is not in use.
    pub fn allow(&self, device: usize) -> bool {
        let mut open = self
            .0
            .values()
            .filter(|it| !it.access.is_empty())
            .peekable();
        open.peek().is_some() && open.all(|it| it.access.contains(&device))
    }

    /// Calls `visit` with the storage and offset of each mapped part of `length` bytes at `offset`,
    /// and with that part's place among them.
    pub fn each(
        &self,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(&Mutex<Storage>, u64, Range<usize>),
    ) {
        let end = offset + length as u64;
        for start in self.meeting(offset..end) {
            let physical = &self.0[&start].physical;
            let (from, to) = (start.max(offset), end.min(start + physical.size));
            let part = (from - offset) as usize..(to - offset) as usize;
            visit(&physical.storage, from - start, part);
        }
    }
}
