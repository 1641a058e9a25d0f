//! Launching a graph. Each branch gets a lane, so its nodes are scheduled and checked as any stream's work is.

use super::Task;
use super::executable::BranchLane;
use super::node::{Node, exits};
use crate::handle::Handle;
use crate::memory::{Allocation, Place};
use crate::session::Session;
use crate::status::*;
use crate::violation::Kind;
use crate::work::{Mark, Role, Work};

impl Session<'_> {
    pub fn graph_launch(&mut self, handle: Handle, stream: Handle) -> Outcome {
        let executable = self.executable(handle)?;
        let (nodes, objects) = (executable.nodes.clone(), executable.objects.clone());
        let (last, frees_on_launch) = (executable.last.clone(), executable.frees_on_launch);
        let lane = self.lane(stream)?;
        self.forbid_capture_of(lane)?;
        for node in nodes.iter() {
            self.context(node.context)?;
            self.health(node.context)?;
        }
        if !frees_on_launch {
            self.check_graph_memory_is_free(&nodes)?;
        }

        let mut start = self.implicit_marks(lane);
        start.push(self.lanes[lane].mark());
        start.extend(last.clone());
        let mut ends: Vec<Mark> = Vec::with_capacity(nodes.len());
        for node in nodes.iter() {
            let after = match node.dependencies.as_slice() {
                [] => start.clone(),
                dependencies => dependencies.iter().map(|&it| ends[it].clone()).collect(),
            };
            let branch = self.branch_lane(handle, node)?;
            self.queue_node(branch, node, after);
            ends.push(self.lanes[branch].mark());
        }

        self.hold_objects(&objects);
        let exits = exits(&nodes).into_iter().map(|exit| ends[exit].clone());
        let stamp = self.push(lane, Work::Release(objects), exits.chain(last));
        self.executable(handle)?.last = Some(self.lanes[lane].mark());
        self.throttle(stamp)
    }

    fn branch_lane(&mut self, executable: Handle, node: &Node) -> Outcome<usize> {
        let key = (node.branch, node.context);
        let known = self.executable(executable)?.lanes.get(&key).copied();
        if let Some(BranchLane { index, id }) = known
            && self.lanes[index].id == id
            && !self.lanes[index].destroyed
        {
            return Ok(index);
        }
        let index = self.new_lane(node.context, Role::NonBlocking, 0);
        let id = self.lanes[index].id;
        (self.executable(executable)?.lanes).insert(key, BranchLane { index, id });
        Ok(index)
    }

    /// A node that has lost what it uses is reported and does nothing: a real launch would not notice.
    fn queue_node(&mut self, lane: usize, node: &Node, mut after: Vec<Mark>) {
        let work = self.work_of(node, &mut after).unwrap_or_else(|failure| {
            if let Some((kind, message)) = failure.violation {
                let message = format!("{} replays {}: {message}", self.call, node.call);
                self.log.report(kind, message);
            }
            Work::Nothing
        });
        self.push(lane, work, after);
        if let Task::Record(event) = node.task {
            self.set_record(event, lane);
        }
    }

    fn work_of(&mut self, node: &Node, after: &mut Vec<Mark>) -> Outcome<Work> {
        match node.task {
            Task::Work(ref work) => self.check_work(work, node.context).map(|()| work.clone()),
            Task::Allocate(place) => {
                self.memory.mark_allocated(place);
                Ok(self.overwrite(place))
            }
            Task::Free(place) => {
                self.still_allocated(place)?;
                self.memory.mark_freed(place);
                Ok(self.overwrite(place))
            }
            Task::Record(event) => self.latest_record(event).map(|_| Work::Nothing),
            Task::Wait(event) => {
                after.extend(self.latest_record(event)?);
                Ok(Work::Nothing)
            }
        }
    }

    /// Repeats those checks of the capturing call whose answer can have changed. A kernel's come as it runs.
    fn check_work(&self, work: &Work, context: Handle) -> Outcome {
        let check_reach = |place| self.check_reach(context, self.still_allocated(place)?);
        match work {
            Work::Transfer(copy) => [copy.source.place(), copy.target.place()]
                .into_iter()
                .flatten()
                .try_for_each(|place| self.still_allocated(place).map(drop)),
            Work::Fill(fill) => check_reach(fill.place),
            Work::MemOps(operations) => operations.iter().try_for_each(|it| check_reach(it.place)),
            Work::Kernel(kernel) if !self.modules.contains_key(&kernel.module) => {
                let message = format!("the module of kernel {} was unloaded", kernel.name);
                Err(misuse(INVALID_HANDLE, Kind::UseAfterFree, message))
            }
            _ => Ok(()),
        }
    }

    fn still_allocated(&self, place: Place) -> Outcome<&Allocation> {
        let address = place.base + place.offset;
        let is_there = |it: &&Allocation| !it.freed && it.is_usable(place.offset..place.offset + 1);
        self.memory.at(place).filter(is_there).ok_or_else(|| {
            let message = format!("{address:#x} was freed or unmapped after the capture");
            misuse(INVALID_VALUE, Kind::UseAfterFree, message)
        })
    }
}
