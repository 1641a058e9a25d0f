//! One allocation or registration.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::flag::Flag;
use super::shadow::Shadow;
use super::storage::Storage;
use crate::clock::{Actor, Clock, Uses};
use crate::handle::Handle;
use crate::status::{Failure, INVALID_VALUE, misuse};
use crate::violation::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Device,
    Pool(Handle),
    /// Pinned memory from a pool on the host, which copies reach and kernels do not.
    HostPool(Handle),
    Managed,
    Pinned,
    Registered,
    /// Addresses for the virtual memory calls.
    Reserved,
}

impl Origin {
    pub fn is_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered | Self::HostPool(_))
    }

    pub fn pool(self) -> Option<Handle> {
        match self {
            Self::Pool(pool) | Self::HostPool(pool) => Some(pool),
            _ => None,
        }
    }

    pub fn is_device_only(self) -> bool {
        matches!(self, Self::Device | Self::Pool(_) | Self::Reserved)
    }
}

/// A position in one allocation, which stays distinct from any later one at the same address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub base: u64,
    pub id: u64,
    pub offset: u64,
}

pub(crate) struct Allocation {
    pub id: u64,
    pub base: u64,
    pub size: u64,
    pub origin: Origin,
    pub device: usize,
    /// 0 for pool and virtual memory, which outlive contexts.
    pub context: Handle,
    pub host_flags: u32,
    /// It was registered for reading only.
    pub is_read_only: bool,
    /// It is a module's variable, and ends with the module.
    pub is_variable: bool,
    pub storage: Storage,
    /// The stream-ordered allocation, which every use must follow.
    pub birth: Option<Actor>,
    /// The capture that made it. Each launch of that graph allocates it again, so it keeps its address when freed.
    pub capture: Option<u64>,
    /// The program has freed it, though the free may not have run.
    pub freed: bool,
    pub uses: Uses,
    pub shadow: Shadow,
    pub flags: BTreeMap<u64, Flag>,
    pub device_writes: u64,
}

impl Allocation {
    pub fn place(&self, address: u64) -> Place {
        Place {
            base: self.base,
            id: self.id,
            offset: address - self.base,
        }
    }

    /// Whether work can use these bytes, which in a reservation takes a mapping with access.
    pub fn is_usable(&self, bytes: Range<u64>) -> bool {
        (self.storage.mappings()).is_none_or(|all| all.cover(bytes, |it| !it.access.is_empty()))
    }

    pub fn not_mapped(&self, address: u64, length: u64) -> Failure {
        let message = format!("{length} bytes at {address:#x} of {self} lack a mapping or access");
        misuse(INVALID_VALUE, Kind::OutOfBounds, message)
    }

    pub fn note_use(&mut self, bytes: Range<u64>, actor: Actor) {
        self.uses.note(actor);
        if let Some(mappings) = self.storage.mappings_mut() {
            for start in mappings.meeting(bytes) {
                mappings.0.entry(start).and_modify(|it| it.uses.note(actor));
            }
        }
    }

    pub fn race_with_birth(&self, actor: Actor, clock: &Clock) -> Option<String> {
        let birth = self.birth.filter(|birth| !clock.covers(birth.stamp))?;
        Some(format!(
            "{actor} uses {self}, but is not ordered after its allocation by {birth}"
        ))
    }

    /// Records an access that has just been made, and describes the race that it is part of.
    pub fn access(
        &mut self,
        bytes: Range<u64>,
        writes: bool,
        actor: Actor,
        clock: &Clock,
    ) -> Option<String> {
        if !self.is_usable(bytes.clone()) {
            return Some(format!(
                "bytes {bytes:?} of {self} were unmapped under {actor}"
            ));
        }
        self.note_use(bytes.clone(), actor);
        if writes {
            self.device_writes += 1;
            for (&offset, flag) in self
                .flags
                .range_mut(bytes.start.saturating_sub(7)..bytes.end)
            {
                if offset + flag.width > bytes.start {
                    flag.note_write(
                        None,
                        self.storage.load(offset, flag.width),
                        clock.clone(),
                        false,
                    );
                }
            }
        }
        let verb = |writes| if writes { "write" } else { "read" };
        let conflict = self.shadow.access(bytes, writes, actor, clock).map(|earlier| {
            let (mine, theirs) = (verb(writes), verb(earlier.wrote));
            format!(
                "the {mine} by {actor} and the {theirs} by {} are not ordered: bytes {:?} of {self}",
                earlier.actor, earlier.bytes
            )
        });
        conflict.or_else(|| self.race_with_birth(actor, clock))
    }

    /// A digest of a few words spread over `bytes`, cheap enough to take on every copy.
    pub fn sample(&self, bytes: Range<u64>) -> u64 {
        let last = bytes.end - bytes.start - 8;
        (0..=32).fold(0u64, |digest, step| {
            let mut word = [0; 8];
            self.storage.read(bytes.start + last * step / 32, &mut word);
            (digest.rotate_left(23) ^ u64::from_le_bytes(word)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        })
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.origin {
            Origin::Device => "device",
            Origin::Pool(_) => "pool",
            Origin::HostPool(_) => "host pool",
            Origin::Managed => "managed",
            Origin::Pinned => "pinned",
            Origin::Registered => "registered",
            Origin::Reserved => "virtual",
        };
        write!(
            f,
            "{kind} memory {:#x} ({} bytes, device {})",
            self.base, self.size, self.device
        )
    }
}
