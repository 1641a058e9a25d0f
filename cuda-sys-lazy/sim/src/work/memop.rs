//! Running stream memory operations. They are atomic, so they race only with allocation and free.

use std::collections::VecDeque;

use crate::clock::{Actor, Clock};
use crate::memory::Place;
use crate::state::State;
use crate::violation::Kind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    WaitAtLeast,
    WaitEqual,
    WaitAnd,
    WaitNor,
    Write,
    Add,
    And,
    Or,
}

#[derive(Clone, Copy)]
pub(crate) struct MemOp {
    pub place: Place,
    pub width: u64,
    pub value: u64,
    pub action: Action,
}

impl MemOp {
    pub fn is_wait(&self) -> bool {
        matches!(
            self.action,
            Action::WaitAtLeast | Action::WaitEqual | Action::WaitAnd | Action::WaitNor
        )
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.width)
    }

    fn is_satisfied_by(&self, flag: u64) -> bool {
        let mask = self.mask();
        match self.action {
            Action::WaitAtLeast => flag.wrapping_sub(self.value) & mask <= mask >> 1,
            Action::WaitEqual => flag & mask == self.value,
            Action::WaitAnd => flag & self.value != 0,
            _ => !(flag | self.value) & mask != 0,
        }
    }

    fn applied_to(&self, flag: u64) -> u64 {
        match self.action {
            Action::Add => flag.wrapping_add(self.value) & self.mask(),
            Action::And => flag & self.value,
            Action::Or => flag | self.value,
            _ => self.value,
        }
    }
}

impl State {
    /// Starts to track the flag of an operation that `actor` is about to queue.
    pub(super) fn announce_mem_op(&mut self, operation: &MemOp, actor: Actor) {
        let Some(allocation) = self.memory.get(operation.place) else {
            return;
        };
        let (offset, width) = (operation.place.offset, operation.width);
        allocation.note_use(offset..offset + width, actor);
        let flag = allocation.flags.entry(offset).or_default();
        if flag.width == 0
            && let Some(writer) = allocation.shadow.last_write(offset)
        {
            // A copy or kernel set it before it was known as a flag; its stream's clock stands in for its own.
            let mut clock = self.lanes[writer.stamp.lane].clock.clone();
            clock.join(&self.host);
            if !self.host.covers(writer.stamp) {
                clock.set(writer.stamp);
                flag.note_write(None, allocation.storage.load(offset, width), clock, false);
            }
        }
        flag.width = width;
        if !operation.is_wait() && flag.writers.back() != Some(&actor.stamp) {
            while flag
                .writers
                .front()
                .is_some_and(|writer| self.lanes[writer.lane].done >= writer.count)
            {
                flag.writers.pop_front();
            }
            flag.writers.push_back(actor.stamp);
        }
    }

    pub(super) fn run_mem_ops(
        &mut self,
        operations: &mut VecDeque<MemOp>,
        actor: Actor,
        clock: &mut Clock,
    ) -> Result<(), Actor> {
        while let Some(operation) = operations.front() {
            if !operation.is_wait() {
                self.write_flag(operation, clock);
            } else if !self.await_flag(operation, clock) {
                return Err(actor);
            }
            let allocation = self.memory.get(operation.place);
            if let Some(race) =
                allocation.and_then(|allocation| allocation.race_with_birth(actor, clock))
            {
                self.log.report(Kind::Race, race);
            }
            operations.pop_front();
        }
        Ok(())
    }

    fn write_flag(&mut self, operation: &MemOp, clock: &Clock) {
        let Some(allocation) = self.memory.get(operation.place) else {
            return;
        };
        let offset = operation.place.offset;
        let old = allocation
            .storage
            .update(offset, operation.width, &|old| operation.applied_to(old));
        allocation.device_writes += 1;
        if let Some(flag) = allocation.flags.get_mut(&offset) {
            flag.note_write(
                Some(old),
                operation.applied_to(old),
                clock.clone(),
                operation.action != Action::Write,
            );
        }
        if allocation.storage.is_watched(offset) {
            self.learn(clock);
        }
    }

    /// Runs the flag's queued writers, one by one, until the wait is satisfied.
    fn await_flag(&mut self, wait: &MemOp, clock: &mut Clock) -> bool {
        let mut stalled_lanes = Vec::new();
        loop {
            // The free was reported; waiting for ever would add nothing.
            let Some(allocation) = self.memory.get(wait.place) else {
                return true;
            };
            let Some(flag) = allocation.flags.get(&wait.place.offset) else {
                return true;
            };
            let current = allocation.storage.load(wait.place.offset, wait.width);
            if wait.is_satisfied_by(current) {
                clock.join(
                    flag.credit(current, |value| wait.is_satisfied_by(value))
                        .unwrap_or(&self.host),
                );
                return true;
            }
            let mut writers = flag.writers.iter().copied();
            let Some(writer) = writers.find(|writer| {
                self.lanes[writer.lane].done < writer.count && !stalled_lanes.contains(&writer.lane)
            }) else {
                return false;
            };
            if self.advance(writer).is_err() {
                stalled_lanes.push(writer.lane);
            }
        }
    }
}
