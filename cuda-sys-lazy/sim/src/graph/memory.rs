//! Memory that a graph allocates: one address, allocated anew by each launch.

use super::Task;
use super::node::Node;
use crate::memory::{Origin, POISON, Place};
use crate::session::Session;
use crate::status::*;
use crate::work::{Fill, Work};

impl Session<'_> {
    /// Returns the address, which later nodes of the capture may use.
    pub fn capture_allocation(
        &mut self,
        lane: usize,
        origin: Origin,
        size: u64,
        device: usize,
    ) -> Outcome<u64> {
        let capture = self.lanes[lane].capture;
        let allocation = self.allocate(origin, size, device, 0, None)?;
        allocation.capture = capture;
        let place = allocation.place(allocation.base);
        self.capture_node(lane, Task::Allocate(place))?;
        Ok(place.base)
    }

    /// Frees, in stream order or in a graph, memory that the graph of `capture` allocates.
    pub fn free_graph_memory(&mut self, lane: usize, place: Place, capture: u64) -> Outcome {
        if !self.is_captured(lane)? {
            self.memory.mark_freed(place);
            return self.submit(lane, self.overwrite(place));
        }
        // Another graph's allocation stays until this graph is launched.
        if self.lanes[lane].capture == Some(capture) {
            self.memory.mark_freed(place);
        }
        self.capture_node(lane, Task::Free(place))
    }

    /// Allocating and freeing run as writes of every byte, so a use that is not ordered between them is a race.
    pub(super) fn overwrite(&self, place: Place) -> Work {
        Work::Fill(Fill {
            place,
            length: self.memory.at(place).map_or(0, |memory| memory.size),
            pattern: [POISON; 4],
        })
    }

    pub(super) fn check_graph_memory_is_free(&self, nodes: &[Node]) -> Outcome {
        let is_allocated = |node: &Node| match node.task {
            Task::Allocate(place) => self.memory.at(place).is_some_and(|memory| !memory.freed),
            _ => false,
        };
        check_argument(
            !nodes.iter().any(is_allocated),
            "memory that the graph's last launch allocated has not been freed",
        )
    }
}
