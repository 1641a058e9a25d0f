//! The unified address space of a machine.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use super::allocation::{Allocation, Origin, Place};
use super::storage::{HostBlock, Storage};
use crate::handle::Handle;
use crate::status::*;
use crate::violation::Kind;

/// No process has these addresses mapped, so a host that dereferences one crashes at once.
const DEVICE_ADDRESSES: Range<u64> = 0xA0 << 48..0xC0 << 48;
const MACHINE_SPAN: u64 = 1 << 44;
/// Takes a device's place for the addresses of reservations, which are aligned and have none.
const RESERVATIONS: usize = usize::MAX;
/// Freed host blocks are held back for a while, so that a late use is recognised and harms nothing.
const QUARANTINE_BLOCKS: usize = 16;
const QUARANTINE_BYTES: u64 = 16 << 20;

pub(crate) struct Request {
    pub id: u64,
    pub size: u64,
    pub origin: Origin,
    pub device: usize,
    pub context: Handle,
    /// The caller's memory, for a registration.
    pub address: Option<u64>,
}

pub(crate) struct Space {
    allocations: BTreeMap<u64, Allocation>,
    own: Range<u64>,
    next: u64,
    /// Freed device addresses by device and span, to be handed out again as a real allocator would.
    reusable: HashMap<(usize, u64), Vec<u64>>,
    quarantine: VecDeque<Allocation>,
    pub device_bytes: Vec<u64>,
    pub pinned_bytes: u64,
    pub pinned_peak: u64,
}

/// Leaves a gap after each allocation, so that an overrun does not land in a neighbour.
fn span(size: u64) -> u64 {
    size.max(512).next_power_of_two() * 2
}

impl Space {
    pub fn new(serial: usize, devices: usize) -> Self {
        let machines = (DEVICE_ADDRESSES.end - DEVICE_ADDRESSES.start) / MACHINE_SPAN;
        let start = DEVICE_ADDRESSES.start + serial as u64 % machines * MACHINE_SPAN;
        Self {
            allocations: BTreeMap::new(),
            own: start..start + MACHINE_SPAN,
            next: start,
            reusable: HashMap::new(),
            quarantine: VecDeque::new(),
            device_bytes: vec![0; devices],
            pinned_bytes: 0,
            pinned_peak: 0,
        }
    }

    pub fn insert(&mut self, request: Request) -> Outcome<&mut Allocation> {
        let Request {
            id,
            size,
            origin,
            device,
            context,
            address,
        } = request;
        require(size < MACHINE_SPAN / 4, OUT_OF_MEMORY)?;
        let (base, storage) = if origin == Origin::Reserved {
            let storage = Storage::Mapped(Default::default());
            (self.device_address(RESERVATIONS, size)?, storage)
        } else if origin.is_device_only() {
            (self.device_address(device, size)?, Storage::sparse(size))
        } else if let Some(address) = address {
            (
                address,
                Storage::Host {
                    address,
                    _block: None,
                },
            )
        } else {
            let block = HostBlock::new(size).ok_or(OUT_OF_MEMORY)?;
            (
                block.address(),
                Storage::Host {
                    address: block.address(),
                    _block: Some(block),
                },
            )
        };
        if let Some(bytes) = self.counter(origin, device) {
            *bytes += size;
        }
        self.pinned_peak = self.pinned_peak.max(self.pinned_bytes);
        let allocation = Allocation {
            id,
            base,
            size,
            origin,
            device,
            context,
            storage,
            host_flags: 0,
            is_read_only: false,
            is_variable: false,
            birth: None,
            capture: None,
            freed: false,
            uses: Default::default(),
            shadow: Default::default(),
            flags: BTreeMap::new(),
            device_writes: 0,
        };
        Ok(self.allocations.entry(base).or_insert(allocation))
    }

    fn device_address(&mut self, device: usize, size: u64) -> Outcome<u64> {
        if let Some(address) = self
            .reusable
            .get_mut(&(device, span(size)))
            .and_then(Vec::pop)
        {
            return Ok(address);
        }
        if device == RESERVATIONS {
            self.next = self.next.next_multiple_of(2 << 20);
        }
        require(self.next + span(size) <= self.own.end, OUT_OF_MEMORY)?;
        self.next += span(size);
        Ok(self.next - span(size))
    }

    fn counter(&mut self, origin: Origin, device: usize) -> Option<&mut u64> {
        match origin {
            Origin::Reserved => None,
            _ if origin.is_host() => Some(&mut self.pinned_bytes),
            _ => Some(&mut self.device_bytes[device]),
        }
    }

    /// Takes an allocation from the program. Work queued before can still use it until `remove`.
    pub fn mark_freed(&mut self, place: Place) {
        if let Some(allocation) = self.get(place).filter(|allocation| !allocation.freed) {
            allocation.freed = true;
            let (origin, device, size) = (allocation.origin, allocation.device, allocation.size);
            if let Some(bytes) = self.counter(origin, device) {
                *bytes -= size;
            }
        }
    }

    /// Gives a graph's allocation to the program again.
    pub fn mark_allocated(&mut self, place: Place) {
        if let Some(allocation) = self.get(place).filter(|allocation| allocation.freed) {
            allocation.freed = false;
            let (origin, device, size) = (allocation.origin, allocation.device, allocation.size);
            if let Some(bytes) = self.counter(origin, device) {
                *bytes += size;
            }
        }
    }

    pub fn remove(&mut self, place: Place) {
        self.mark_freed(place);
        let Some(allocation) = self
            .get(place)
            .is_some_and(|allocation| allocation.capture.is_none())
            .then(|| self.allocations.remove(&place.base))
            .flatten()
        else {
            return;
        };
        if allocation.origin.is_device_only() {
            let is_reserved = allocation.origin == Origin::Reserved;
            let device = if is_reserved {
                RESERVATIONS
            } else {
                allocation.device
            };
            self.reusable
                .entry((device, span(allocation.size)))
                .or_default()
                .push(allocation.base);
        } else if allocation.origin != Origin::Registered {
            self.quarantine.push_back(allocation);
            while self.quarantine.len() > QUARANTINE_BLOCKS
                || self.quarantine.iter().map(|held| held.size).sum::<u64>() > QUARANTINE_BYTES
            {
                self.quarantine.pop_front();
            }
        }
    }

    pub fn get(&mut self, place: Place) -> Option<&mut Allocation> {
        self.allocations
            .get_mut(&place.base)
            .filter(|allocation| allocation.id == place.id)
    }

    pub fn at(&self, place: Place) -> Option<&Allocation> {
        (self.allocations.get(&place.base)).filter(|allocation| allocation.id == place.id)
    }

    pub fn live(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations
            .values()
            .filter(|allocation| !allocation.freed)
    }

    /// The allocation around `address`, even if its free is queued.
    pub fn around(&self, address: u64) -> Option<&Allocation> {
        let (base, allocation) = self.allocations.range(..=address).next_back()?;
        (address - base < allocation.size).then_some(allocation)
    }

    pub fn live_around(&self, address: u64) -> Option<&Allocation> {
        self.around(address).filter(|allocation| !allocation.freed)
    }

    /// The same, unless it is a reservation with nothing mapped at `address`.
    pub fn backed_around(&self, address: u64) -> Option<&Allocation> {
        self.live_around(address).filter(|allocation| {
            let offset = address - allocation.base;
            (allocation.storage.mappings()).is_none_or(|it| it.cover(offset..offset + 1, |_| true))
        })
    }

    pub fn overlaps(&self, bytes: Range<u64>) -> bool {
        self.allocations
            .range(..bytes.end)
            .next_back()
            .is_some_and(|(base, last)| base + last.size > bytes.start)
    }

    /// Whether `address` is a device address of an earlier machine, whose driver shares this one's slot.
    pub fn is_foreign(&self, address: u64) -> bool {
        DEVICE_ADDRESSES.contains(&address) && !self.own.contains(&address)
    }

    /// The allocation that holds all `length` bytes at `address`; `None` for pageable memory.
    pub fn resolve(&self, address: u64, length: u64) -> Outcome<Option<&Allocation>> {
        if let Some(allocation) = self.live_around(address) {
            if length > allocation.size - (address - allocation.base) {
                let message =
                    format!("{length} bytes at {address:#x} run past the end of {allocation}");
                return Err(misuse(INVALID_VALUE, Kind::OutOfBounds, message));
            }
            let offset = address - allocation.base;
            if !allocation.is_usable(offset..offset + length) {
                return Err(allocation.not_mapped(address, length));
            }
            return Ok(Some(allocation));
        }
        require(!self.is_foreign(address), DEINITIALIZED)?;
        let held = self
            .quarantine
            .iter()
            .any(|held| (held.base..held.base + held.size).contains(&address));
        if held || self.own.contains(&address) || self.around(address).is_some() {
            return Err(self.unmapped(address));
        }
        check_argument(address != 0, "a null address")?;
        Ok(None)
    }

    /// Says why nothing is at `address`.
    pub fn unmapped(&self, address: u64) -> Failure {
        match self.allocations.range(..=address).next_back() {
            Some((base, before))
                if !before.freed
                    && before.origin.is_device_only()
                    && address - base < span(before.size) =>
            {
                misuse(
                    INVALID_VALUE,
                    Kind::OutOfBounds,
                    format!("{address:#x} is past the end of {before}"),
                )
            }
            _ => misuse(
                INVALID_VALUE,
                Kind::UseAfterFree,
                format!("{address:#x} was freed or never allocated"),
            ),
        }
    }
}
