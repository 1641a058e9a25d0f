//! One captured operation.

use crate::handle::Handle;
use crate::memory::Place;
use crate::work::Work;

/// What a node does at each launch.
#[derive(Clone)]
pub(crate) enum Task {
    Work(Work),
    Allocate(Place),
    Free(Place),
    /// Records an event for work outside the graph.
    Record(Handle),
    /// Waits for an event's latest record at the time of the launch.
    Wait(Handle),
}

#[derive(Clone)]
pub(crate) struct Node {
    pub handle: Handle,
    /// The driver call that was captured.
    pub call: &'static str,
    pub task: Task,
    pub context: Handle,
    /// Which of the capture's streams took it. The nodes of one branch are ordered.
    pub branch: usize,
    /// The indices of the earlier nodes that it follows.
    pub dependencies: Vec<usize>,
    /// The device of each operand that is in device memory, which an update cannot change.
    pub operand_devices: Vec<Option<usize>>,
}

/// The indices of the nodes that no other follows.
pub(super) fn exits(nodes: &[Node]) -> Vec<usize> {
    let mut is_exit = vec![true; nodes.len()];
    for &index in nodes.iter().flat_map(|node| &node.dependencies) {
        is_exit[index] = false;
    }
    (0..nodes.len()).filter(|&index| is_exit[index]).collect()
}
