//! Runs the operations that a target needs, and no others.

use std::time::Instant;

use super::lane::{Callback, Finished, Operation, Work};
use super::transfer::Link;
use crate::clock::{Actor, Clock, Stamp};
use crate::memory::Place;
use crate::state::State;
use crate::thread::{as_callback, lock};
use crate::violation::Kind;

impl State {
    /// Runs work up to `target`, or names the operation that cannot finish yet. Never blocks.
    pub fn advance(&mut self, target: Stamp) -> Result<(), Actor> {
        while self.lanes[target.lane].done < target.count {
            let lane = &mut self.lanes[target.lane];
            let Some(front) = lane.queue.front() else {
                break;
            };
            let actor = front.actor;
            if lane.advancing || lane.in_callback {
                return Err(actor);
            }
            lane.advancing = true;
            let step = self.step(actor);
            self.lanes[target.lane].advancing = false;
            step?;
            self.retire_front(target.lane);
        }
        Ok(())
    }

    fn front(&mut self, lane: usize) -> &mut Operation {
        &mut self.lanes[lane].queue[0]
    }

    fn step(&mut self, actor: Actor) -> Result<(), Actor> {
        let lane = actor.stamp.lane;
        // Try every mark: a branch of a graph may be waiting for what another branch does.
        let mut blocker = None;
        for mark in std::mem::take(&mut self.front(lane).after)
            .into_iter()
            .rev()
        {
            if let Err(actor) = self.advance(mark.stamp) {
                blocker.get_or_insert(actor);
                self.front(lane).after.insert(0, mark);
            } else if let Some(finished) = mark.finished.get() {
                self.lanes[lane].clock.join(&finished.clock);
            }
        }
        blocker.map_or(Ok(()), Err)?;
        let mut clock = self.lanes[lane].clock.clone();
        clock.join(&self.front(lane).host);
        clock.set(actor.stamp);
        let mut work = std::mem::replace(&mut self.front(lane).work, Work::Nothing);
        let outcome = self.perform(&mut work, actor, &mut clock);
        self.front(lane).work = work;
        self.lanes[lane].clock = clock;
        outcome
    }

    fn perform(&mut self, work: &mut Work, actor: Actor, clock: &mut Clock) -> Result<(), Actor> {
        let context = self.lanes[actor.stamp.lane].context;
        let status = self
            .health(context)
            .err()
            .map_or(0, |failure| failure.status);
        match work {
            Work::Release(objects) => self.release_objects(objects, clock),
            Work::Free(place) if status != 0 => self.memory.remove(*place),
            Work::Callback(callback)
                if status == 0 || matches!(callback, Callback::Stream { .. }) =>
            {
                // The callback may tell any thread that the stream has come this far.
                self.learn(clock);
                self.start_callback(actor.stamp.lane, *callback, status);
                return Err(actor);
            }
            _ if status != 0 => {}
            Work::Nothing | Work::Callback(_) => {}
            Work::Transfer(transfer) if transfer.link == Link::Hangs => return Err(actor),
            Work::Transfer(transfer) => self.run_transfer(transfer, actor, clock),
            Work::Fill(fill) => self.run_fill(fill, actor, clock),
            Work::MemOps(operations) => return self.run_mem_ops(operations, actor, clock),
            Work::Kernel(invocation) => self.run_kernel(invocation, context, actor, clock),
            Work::Free(place) => self.run_free(*place, actor, clock),
        }
        Ok(())
    }

    fn retire_front(&mut self, lane: usize) {
        let lane = &mut self.lanes[lane];
        let Some(operation) = lane.queue.pop_front() else {
            return;
        };
        lane.done += 1;
        self.pending -= 1;
        self.gates -= usize::from(operation.is_gate);
        if let Some(finished) = operation.finished {
            finished.get_or_init(|| Finished {
                clock: lane.clock.clone(),
                at: Instant::now(),
            });
        }
    }

    fn run_free(&mut self, place: Place, actor: Actor, clock: &Clock) {
        if let Some(allocation) = self.memory.get(place)
            && let Some(user) = allocation.uses.not_before(clock)
        {
            self.log.report(
                Kind::UseAfterFree,
                format!("{actor} frees {allocation}, but is not ordered after {user}"),
            );
        }
        self.memory.remove(place);
    }

    /// A callback gets a thread of its own: it may block, or take a lock that the polling thread holds.
    fn start_callback(&mut self, lane: usize, callback: Callback, status: u32) {
        let Some(shared) = self.owner.upgrade() else {
            return;
        };
        let run = move || {
            // SAFETY: the program that queued the callback vouched for it and for its data.
            as_callback(|| unsafe {
                match callback {
                    Callback::Host { function, data } => function(data),
                    Callback::Stream {
                        function,
                        stream,
                        data,
                    } => function(stream, status, data),
                }
            });
            let mut state = lock(&shared.state);
            state.lanes[lane].in_callback = false;
            state.retire_front(lane);
            shared.changed.notify_all();
            shared.work_arrived.notify_all();
        };
        // If no thread can be started now, the next attempt to advance the lane tries again.
        self.lanes[lane].in_callback = std::thread::Builder::new()
            .name("cuda-sim-callback".into())
            .spawn(run)
            .is_ok();
    }
}
