//! Running copies and fills.

use crate::clock::{Actor, Clock};
use crate::memory::Place;
use crate::state::State;
use crate::violation::Kind;

const CHUNK: u64 = 256 << 10;

/// What the path between two devices does to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Sound,
    Corrupts,
    Drops,
    Hangs,
}

impl Link {
    /// Swaps neighbouring words, which only a position-dependent pattern shows, and flips a bit now and then.
    pub fn scramble(bytes: &mut [u8]) {
        bytes
            .chunks_exact_mut(16)
            .for_each(|words| words.rotate_left(8));
        bytes
            .iter_mut()
            .step_by(4099)
            .for_each(|byte| *byte ^= 0x10);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

impl Shape {
    pub fn flat(width: u64) -> Self {
        Self {
            width,
            height: 1,
            depth: 1,
        }
    }

    pub fn bytes(self) -> u64 {
        self.width
            .saturating_mul(self.height)
            .saturating_mul(self.depth)
    }

    pub fn rows(self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.depth).flat_map(move |z| (0..self.height).map(move |y| (y, z)))
    }
}

#[derive(Clone)]
pub(crate) enum Buffer {
    Tracked(Place),
    /// The caller's pageable memory, valid because the caller is blocked until the copy has run, or has captured
    /// the copy and so vouches for the memory at every launch.
    Pageable(u64),
    Staged(Vec<u8>),
}

#[derive(Clone)]
pub(crate) struct Side {
    pub buffer: Buffer,
    pub pitch: u64,
    pub slice_pitch: u64,
}

impl Side {
    pub fn row(&self, (y, z): (u64, u64)) -> u64 {
        y * self.pitch + z * self.slice_pitch
    }

    pub fn place(&self) -> Option<Place> {
        match self.buffer {
            Buffer::Tracked(place) => Some(place),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Transfer {
    pub source: Side,
    pub target: Side,
    pub shape: Shape,
    /// The state of the path when the copy was queued.
    pub link: Link,
    /// A pinned source's count of device writes and its digest, when the copy was queued.
    pub source_sample: Option<(u64, u64)>,
    pub is_batched: bool,
}

#[derive(Clone)]
pub(crate) struct Fill {
    pub place: Place,
    pub length: u64,
    /// Repeats with the period of the element.
    pub pattern: [u8; 4],
}

impl State {
    pub(super) fn run_transfer(&mut self, transfer: &Transfer, actor: Actor, clock: &Clock) {
        let Transfer {
            source,
            target,
            shape,
            link,
            ..
        } = transfer;
        // A free under this copy was reported when it happened.
        if [source, target]
            .iter()
            .filter_map(|side| side.place())
            .any(|place| self.memory.get(place).is_none())
        {
            return;
        }
        let mut race = self.host_changed_source(transfer, actor);
        let mut scratch = vec![0; shape.width.min(CHUNK) as usize];
        for row in shape.rows() {
            for start in (0..shape.width)
                .step_by(CHUNK as usize)
                .filter(|_| *link != Link::Drops)
            {
                let chunk = &mut scratch[..(shape.width - start).min(CHUNK) as usize];
                self.read_side(source, source.row(row) + start, chunk);
                if *link == Link::Corrupts {
                    Link::scramble(chunk);
                }
                self.write_side(target, target.row(row) + start, chunk);
            }
            for (side, writes) in [(source, false), (target, true)] {
                if let Some(place) = side.place()
                    && let Some(allocation) = self.memory.get(place)
                {
                    let start = place.offset + side.row(row);
                    race = race.or(allocation.access(
                        start..start + shape.width,
                        writes,
                        actor,
                        clock,
                    ));
                }
            }
        }
        if let Some(race) = race {
            self.log.report(Kind::Race, race);
        }
    }

    fn host_changed_source(&mut self, transfer: &Transfer, actor: Actor) -> Option<String> {
        let (device_writes, digest) = transfer.source_sample?;
        let place = transfer.source.place()?;
        let allocation = self.memory.get(place)?;
        let bytes = place.offset..place.offset + transfer.shape.width;
        (allocation.device_writes == device_writes && allocation.sample(bytes.clone()) != digest)
            .then(|| format!("the host changed bytes {bytes:?} of {allocation} while {actor} was queued to read them"))
    }

    pub fn read_side(&mut self, side: &Side, offset: u64, into: &mut [u8]) {
        match &side.buffer {
            Buffer::Tracked(place) => {
                if let Some(allocation) = self.memory.get(*place) {
                    allocation.storage.read(place.offset + offset, into);
                }
            }
            // SAFETY: the caller of the copy vouched for the range (see the variant).
            Buffer::Pageable(address) => unsafe {
                into.as_mut_ptr()
                    .copy_from((address + offset) as *const u8, into.len())
            },
            Buffer::Staged(bytes) => into.copy_from_slice(&bytes[offset as usize..][..into.len()]),
        }
    }

    fn write_side(&mut self, side: &Side, offset: u64, from: &[u8]) {
        match &side.buffer {
            Buffer::Tracked(place) => {
                if let Some(allocation) = self.memory.get(*place) {
                    allocation.storage.write(place.offset + offset, from);
                }
            }
            // SAFETY: the caller of the copy vouched for the range (see the variant).
            Buffer::Pageable(address) => unsafe {
                ((address + offset) as *mut u8).copy_from(from.as_ptr(), from.len())
            },
            Buffer::Staged(_) => unreachable!("only sources are staged"),
        }
    }

    pub(super) fn run_fill(&mut self, fill: &Fill, actor: Actor, clock: &Clock) {
        let Some(allocation) = self.memory.get(fill.place) else {
            return;
        };
        let bytes = fill.place.offset..fill.place.offset + fill.length;
        allocation.storage.fill(bytes.clone(), fill.pattern);
        if let Some(race) = allocation.access(bytes, true, actor, clock) {
            self.log.report(Kind::Race, race);
        }
    }
}
