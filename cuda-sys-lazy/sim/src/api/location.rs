//! Where memory is, or is accessed from.

use crate::ffi::Traced;
use crate::state::State;
use crate::status::*;

const DEVICE: u32 = 1;
const HOST: u32 = 2;
pub(super) const HOST_NUMA: u32 = 3;
const HOST_NUMA_CURRENT: u32 = 4;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub(super) kind: u32,
    id: i32,
}

impl Location {
    pub fn device(ordinal: usize) -> Self {
        let (kind, id) = (DEVICE, ordinal as i32);
        Self { kind, id }
    }

    /// What the older calls on managed memory mean by an ordinal, where -1 is the host.
    pub fn of_ordinal(id: i32) -> Self {
        let kind = if id == -1 { HOST } else { DEVICE };
        Self { kind, id }
    }

    pub fn is_host(self) -> bool {
        (HOST..=HOST_NUMA_CURRENT).contains(&self.kind)
    }
}

impl Traced for Location {
    fn word(self) -> u64 {
        u64::from(self.id as u32) << 32 | u64::from(self.kind)
    }
}

impl State {
    pub fn located(&self, location: Location) -> Outcome<usize> {
        match location.kind {
            DEVICE => self.ordinal(location.id),
            0 => Err(bad_argument("the location has no type")),
            _ => Err(not_modelled("a location that is not a device")),
        }
    }
}
