//! Stream capture: work becomes nodes, and events become the dependencies between them.

use super::node::{Node, exits};
use super::{Graph, Task};
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::state::State;
use crate::status::*;
use crate::violation::Kind;
use crate::work::{Role, Work};

pub(super) const GLOBAL: u32 = 0;
pub(super) const RELAXED: u32 = 2;

pub(crate) struct Capture {
    origin: usize,
    pub(super) thread: u64,
    pub(super) mode: u32,
    pub(super) invalidated: bool,
    /// The graph, which gets the nodes when the capture ends.
    pub graph: Handle,
    pub(super) nodes: Vec<Node>,
    branches: Vec<Branch>,
}

/// One stream's part in a capture.
#[derive(Default)]
struct Branch {
    stream_id: u64,
    /// The nodes that the stream's next one will follow.
    tails: Vec<usize>,
    /// The arrays that `cuStreamGetCaptureInfo` last lent: those nodes, and their default edges.
    lent: (Vec<Handle>, Vec<u64>),
}

/// The optional results of `cuStreamGetCaptureInfo`.
pub(crate) struct CaptureInfo {
    pub id: Out<u64>,
    pub graph: Out<Handle>,
    pub dependencies: Out<*const Handle>,
    pub edges: Out<*const u64>,
    pub count: Out<usize>,
}

impl State {
    /// Whether work for `lane` goes into a graph.
    pub fn is_captured(&self, lane: usize) -> Outcome<bool> {
        let capture = self.lanes[lane]
            .capture
            .and_then(|id| self.captures.get(&id));
        require(
            !capture.is_some_and(|capture| capture.invalidated),
            CAPTURE_INVALIDATED,
        )?;
        Ok(capture.is_some())
    }

    /// The capture that `lane` is in, and the index of its branch.
    fn branch_of(&mut self, lane: usize) -> Outcome<(&mut Capture, usize)> {
        let (id, stream_id) = (self.lanes[lane].capture, self.lanes[lane].id);
        let capture = id
            .and_then(|id| self.captures.get_mut(&id))
            .ok_or(ILLEGAL_STATE)?;
        let branches = &mut capture.branches;
        let known = branches.iter().position(|it| it.stream_id == stream_id);
        let index = known.unwrap_or_else(|| {
            branches.push(Branch {
                stream_id,
                ..Branch::default()
            });
            branches.len() - 1
        });
        Ok((capture, index))
    }

    /// The nodes that an event recorded on the capturing `lane` stands for.
    pub fn capture_tails(&mut self, lane: usize) -> Outcome<Vec<usize>> {
        let (capture, branch) = self.branch_of(lane)?;
        Ok(capture.branches[branch].tails.clone())
    }

    /// Takes `lane` out of its capture. If that began there, it ends and its graph is destroyed.
    pub fn abandon_capture(&mut self, lane: usize) {
        if let Some(capture) = self.leave_capture(lane) {
            self.remove_graph(capture.graph);
        }
    }

    /// Takes `lane` out of its capture, and returns the capture if that ends it.
    fn leave_capture(&mut self, lane: usize) -> Option<Capture> {
        let id = self.lanes[lane].capture.take()?;
        self.captures.get(&id).filter(|it| it.origin == lane)?;
        for lane in self.lanes.iter_mut().filter(|it| it.capture == Some(id)) {
            lane.capture = None;
        }
        let capture = self.captures.remove(&id)?;
        // A graph's memory exists only from a launch on.
        for node in &capture.nodes {
            if let Task::Allocate(place) = node.task {
                self.memory.mark_freed(place);
            }
        }
        Some(capture)
    }
}

impl Session<'_> {
    /// Adds a node after what the capturing `lane` has been given.
    pub fn capture_node(&mut self, lane: usize, task: Task) -> Outcome {
        let (handle, call, context) = (self.new_handle(), self.call, self.lanes[lane].context);
        let operands = match &task {
            Task::Work(Work::Transfer(copy)) => vec![copy.source.place(), copy.target.place()],
            Task::Work(Work::Fill(fill)) => vec![Some(fill.place)],
            _ => Vec::new(),
        };
        let operand_devices = (operands.into_iter())
            .map(|place| {
                self.memory
                    .at(place?)
                    .filter(|it| !it.origin.is_host())
                    .map(|it| it.device)
            })
            .collect();
        let (capture, branch) = self.branch_of(lane)?;
        let tails = &mut capture.branches[branch].tails;
        let dependencies = std::mem::replace(tails, vec![capture.nodes.len()]);
        capture.nodes.push(Node {
            handle,
            call,
            task,
            context,
            branch,
            dependencies,
            operand_devices,
        });
        Ok(())
    }

    /// Makes `lane` wait for an event that was recorded after `nodes` of the capture `id`.
    pub fn join_capture(&mut self, lane: usize, id: u64, nodes: &[usize]) -> Outcome {
        check_argument(
            self.captures.contains_key(&id),
            "the event was recorded in a capture that has ended",
        )?;
        if let Some(other) = self.lanes[lane].capture.filter(|other| *other != id) {
            return self.invalidate([id, other], CAPTURE_MERGE, "two captures are joined");
        }
        if self.lanes[lane].role == Role::Legacy {
            return self.invalidate(
                [id],
                CAPTURE_IMPLICIT,
                "the legacy stream waits for captured work",
            );
        }
        self.lanes[lane].capture = Some(id);
        let (capture, branch) = self.branch_of(lane)?;
        let tails = &mut capture.branches[branch].tails;
        for node in nodes {
            if !tails.contains(node) {
                tails.push(*node);
            }
        }
        Ok(())
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Outcome {
        let origin = self.lane(stream)?;
        check_argument(mode <= RELAXED, "an unknown mode")?;
        require(self.lanes[origin].role != Role::Legacy, CAPTURE_UNSUPPORTED)?;
        require(self.lanes[origin].capture.is_none(), ILLEGAL_STATE)?;
        let (id, graph) = (self.new_id(), self.new_handle());
        let capture = Capture {
            origin,
            thread: self.thread,
            mode,
            invalidated: false,
            graph,
            nodes: Vec::new(),
            branches: Vec::new(),
        };
        self.graphs.insert(graph, Graph::default());
        self.captures.insert(id, capture);
        self.lanes[origin].capture = Some(id);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle, out: Out<Handle>) -> Outcome {
        let lane = self.find_lane(stream)?;
        let id = self.lanes[lane].capture.ok_or(ILLEGAL_STATE)?;
        out.set_if_wanted(0);
        if self.branch_of(lane)?.0.origin != lane {
            return self.invalidate(
                [id],
                CAPTURE_UNMATCHED,
                "the capture began on another stream",
            );
        }
        let tails = self.capture_tails(lane)?;
        let capture = self.leave_capture(lane).ok_or(ILLEGAL_STATE)?;
        let ended = self
            .check_end(&capture, &tails)
            .and_then(|()| out.set(capture.graph));
        match self.graphs.get_mut(&capture.graph) {
            Some(graph) if ended.is_ok() => graph.nodes = capture.nodes.into(),
            _ => self.remove_graph(capture.graph),
        }
        ended
    }

    /// Fails unless `capture`, whose first stream has come to `tails`, gives a graph.
    fn check_end(&self, capture: &Capture, tails: &[usize]) -> Outcome {
        require(!capture.invalidated, CAPTURE_INVALIDATED)?;
        if capture.mode != RELAXED && capture.thread != self.thread {
            let message = "only a relaxed capture may be ended by another thread";
            return Err(misuse(CAPTURE_WRONG_THREAD, Kind::Capture, message));
        }
        match exits(&capture.nodes)
            .into_iter()
            .find(|exit| !tails.contains(exit))
        {
            Some(exit) => {
                let call = capture.nodes[exit].call;
                let message = format!("the stream has not waited for a captured {call} on another");
                Err(misuse(CAPTURE_UNJOINED, Kind::Capture, message))
            }
            None => Ok(()),
        }
    }

    pub fn capture_status(&mut self, stream: Handle, status: Out<u32>) -> Outcome {
        let lane = self.find_lane(stream)?;
        require(self.implicit_captures(lane).is_empty(), CAPTURE_IMPLICIT)?;
        status.set(self.is_captured(lane).map_or(2, u32::from))
    }

    pub fn capture_info(&mut self, stream: Handle, status: Out<u32>, info: CaptureInfo) -> Outcome {
        self.capture_status(stream, status)?;
        let lane = self.find_lane(stream)?;
        let (Some(id), Ok(true)) = (self.lanes[lane].capture, self.is_captured(lane)) else {
            return Ok(());
        };
        let (capture, branch) = self.branch_of(lane)?;
        let Branch { tails, lent, .. } = &mut capture.branches[branch];
        let handles: Vec<_> = tails.iter().map(|&it| capture.nodes[it].handle).collect();
        if lent.0 != handles {
            *lent = (handles, vec![0; tails.len()]);
        }
        info.id.set_if_wanted(id);
        info.graph.set_if_wanted(capture.graph);
        info.dependencies.set_if_wanted(lent.0.as_ptr());
        info.edges.set_if_wanted(lent.1.as_ptr());
        info.count.set_if_wanted(tails.len());
        Ok(())
    }
}
