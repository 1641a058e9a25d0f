//! A running kernel's view of its parameters and of memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Kernel;
use crate::clock::{Actor, Clock};
use crate::handle::Handle;
use crate::memory::{Allocation, Place};
use crate::state::State;
use crate::status::{ILLEGAL_ADDRESS, LAUNCH_FAILED, Outcome, misuse};
use crate::thread::as_callback;
use crate::violation::Kind;
use crate::work::Link;

/// A queued launch.
#[derive(Clone)]
pub(crate) struct Invocation {
    pub module: Handle,
    pub name: String,
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub parameters: Vec<Vec<u8>>,
    /// Memory with a later id was allocated after the launch, so the kernel cannot have meant it.
    pub id: u64,
    /// The same for memory that a parameter points into. In a graph, that was fixed at the capture.
    pub arguments_id: u64,
}

impl Invocation {
    /// Whether `memory` is too new for the kernel to have meant it.
    fn predates(&self, memory: &Allocation) -> bool {
        let words = self.parameters.iter().flat_map(|it| it.as_chunks().0);
        let mut addresses = words.map(|word| u64::from_ne_bytes(*word));
        memory.id > self.id
            || memory.id > self.arguments_id
                && addresses.any(|it| (memory.base..memory.base + memory.size).contains(&it))
    }
}

/// One launch of a simulated kernel.
///
/// Reads and writes are checked for bounds, reach and races. A bad address is a violation and faults the context, as
/// on a GPU; after it, reads give zeros and writes do nothing.
pub struct Launch<'a> {
    state: &'a mut State,
    invocation: &'a Invocation,
    context: Handle,
    actor: Actor,
    clock: &'a Clock,
    /// The runs of adjacent bytes last read and last written, which are checked for races as one access each.
    runs: [Option<(Place, u64)>; 2],
    race: Option<String>,
    faulted: bool,
}

impl Launch<'_> {
    /// Blocks in the grid.
    pub fn grid(&self) -> [u32; 3] {
        self.invocation.grid
    }

    /// Threads in a block.
    pub fn block(&self) -> [u32; 3] {
        self.invocation.block
    }

    /// Threads in the whole grid.
    pub fn threads(&self) -> u64 {
        self.grid()
            .iter()
            .chain(&self.block())
            .fold(1, |total: u64, n| total.saturating_mul((*n).into()))
    }

    /// The bytes of a parameter, as they were at the launch.
    pub fn parameter(&self, index: usize) -> &[u8] {
        &self.invocation.parameters[index]
    }

    /// A parameter of 4 bytes.
    pub fn u32(&self, index: usize) -> u32 {
        u32::from_ne_bytes(
            self.parameter(index)
                .try_into()
                .expect("a parameter of 4 bytes"),
        )
    }

    /// A parameter of 8 bytes, such as an address.
    pub fn u64(&self, index: usize) -> u64 {
        u64::from_ne_bytes(
            self.parameter(index)
                .try_into()
                .expect("a parameter of 8 bytes"),
        )
    }

    /// The address of a `.global` or `.const` variable of the kernel's module, if it has one of that name.
    pub fn global(&mut self, name: &str) -> Option<u64> {
        let variable = self.state.variable(self.invocation.module, name);
        variable.ok().map(|(address, _)| address)
    }

    /// Reads the memory at `address`.
    pub fn read(&mut self, address: u64, into: &mut [u8]) {
        into.fill(0);
        if let Some((place, link)) = self.touch(address, into.len() as u64, false)
            && let Some(allocation) = self.state.memory.get(place)
        {
            allocation.storage.read(place.offset, into);
            if link != Link::Sound {
                Link::scramble(into);
            }
        }
    }

    /// Writes the memory at `address`.
    pub fn write(&mut self, address: u64, from: &[u8]) {
        if let Some((place, link)) = self.touch(address, from.len() as u64, true)
            && let Some(allocation) = self.state.memory.get(place)
        {
            match link {
                Link::Sound => allocation.storage.write(place.offset, from),
                Link::Corrupts => {
                    let mut bytes = from.to_vec();
                    Link::scramble(&mut bytes);
                    allocation.storage.write(place.offset, &bytes);
                }
                Link::Drops | Link::Hangs => {}
            }
        }
    }

    fn touch(&mut self, address: u64, length: u64, writes: bool) -> Option<(Place, Link)> {
        if self.faulted || length == 0 {
            return None;
        }
        let located = self.locate(address, length, writes).map_err(|failure| {
            if let Some((kind, message)) = failure.violation {
                self.state.log.report(
                    kind,
                    format!("kernel {}, {}: {message}", self.invocation.name, self.actor),
                );
            }
            self.faulted = true;
            self.state.fault_context(self.context, ILLEGAL_ADDRESS);
        });
        let (place, link) = located.ok()?;
        match &mut self.runs[usize::from(writes)] {
            Some((run, end))
                if run.id == place.id && (run.offset..=*end).contains(&place.offset) =>
            {
                *end = (*end).max(place.offset + length);
            }
            _ => {
                self.end_run(writes);
                self.runs[usize::from(writes)] = Some((place, place.offset + length));
            }
        }
        Some((place, link))
    }

    fn locate(&self, address: u64, length: u64, writes: bool) -> Outcome<(Place, Link)> {
        let memory = &self.state.memory;
        let allocation = memory
            .around(address)
            .ok_or_else(|| memory.unmapped(address))?;
        if self.invocation.predates(allocation) && !allocation.is_variable {
            let message = format!("{address:#x} was freed, and is now {allocation}");
            return Err(misuse(ILLEGAL_ADDRESS, Kind::UseAfterFree, message));
        }
        let place = allocation.place(address);
        if length > allocation.size - place.offset {
            let message =
                format!("{length} bytes at {address:#x} run past the end of {allocation}");
            return Err(misuse(ILLEGAL_ADDRESS, Kind::OutOfBounds, message));
        }
        if !allocation.is_usable(place.offset..place.offset + length) {
            return Err(allocation.not_mapped(address, length));
        }
        if writes && allocation.is_read_only {
            let message = format!("{allocation} is registered read-only");
            return Err(misuse(ILLEGAL_ADDRESS, Kind::OutOfBounds, message));
        }
        self.state.check_reach(self.context, allocation)?;
        let device = self.state.context(self.context)?.device;
        let link = match (allocation.origin.is_device_only(), writes) {
            (false, _) => Link::Sound,
            (true, true) => self.state.direct_link(device, allocation.device),
            (true, false) => self.state.direct_link(allocation.device, device),
        };
        Ok((place, link))
    }

    fn end_run(&mut self, writes: bool) {
        if let Some((place, end)) = self.runs[usize::from(writes)].take()
            && let Some(allocation) = self.state.memory.get(place)
        {
            self.race = self.race.take().or(allocation.access(
                place.offset..end,
                writes,
                self.actor,
                self.clock,
            ));
        }
    }
}

impl State {
    pub(crate) fn run_kernel(
        &mut self,
        invocation: &Invocation,
        context: Handle,
        actor: Actor,
        clock: &Clock,
    ) {
        let mut launch = Launch {
            state: self,
            invocation,
            context,
            actor,
            clock,
            runs: [None; 2],
            race: None,
            faulted: false,
        };
        let outcome = as_callback(|| {
            catch_unwind(AssertUnwindSafe(|| (invocation.kernel.body)(&mut launch)))
        });
        launch.end_run(false);
        launch.end_run(true);
        if let Some(race) = launch.race {
            self.log
                .report(Kind::Race, format!("kernel {}: {race}", invocation.name));
        }
        if outcome.is_err() {
            self.log
                .report(Kind::Panic, format!("kernel {} panicked", invocation.name));
            self.fault_context(context, LAUNCH_FAILED);
        }
    }
}
