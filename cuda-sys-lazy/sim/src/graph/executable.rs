//! The lives of graphs and of the executables made from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::node::Node;
use crate::clock::Clock;
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::state::State;
use crate::status::*;
use crate::violation::Kind;
use crate::work::{Mark, Work};

const AUTO_FREE_ON_LAUNCH: u64 = 1;
const DEVICE_LAUNCH: u64 = 4;
const USE_NODE_PRIORITY: u64 = 8;

#[derive(Default)]
pub(crate) struct Graph {
    /// Each after its dependencies.
    pub(super) nodes: Arc<[Node]>,
    /// How many references it has to each user object.
    pub(super) objects: BTreeMap<Handle, u64>,
}

#[derive(Default)]
pub(crate) struct Executable {
    pub(super) nodes: Arc<[Node]>,
    pub(super) objects: Vec<Handle>,
    pub(super) frees_on_launch: bool,
    /// The lane that runs each branch, by the branch and its context. No stream handle names these lanes.
    pub(super) lanes: BTreeMap<(usize, Handle), BranchLane>,
    /// The end of the latest launch or upload, which the next follows.
    pub(super) last: Option<Mark>,
}

/// A lane and its id, since the index is reused once the lane's context has ended.
#[derive(Clone, Copy)]
pub(super) struct BranchLane {
    pub index: usize,
    pub id: u64,
}

impl State {
    /// A graph, which may still be being captured.
    pub(super) fn graph(&mut self, handle: Handle) -> Outcome<&mut Graph> {
        if !self.graphs.contains_key(&handle) {
            return Err(self.stale("graph", handle));
        }
        Ok(self.graphs.entry(handle).or_default())
    }

    fn finished_graph(&mut self, handle: Handle) -> Outcome<&mut Graph> {
        if self.captures.values().any(|it| it.graph == handle) {
            return Err(misuse(
                ILLEGAL_STATE,
                Kind::Capture,
                "the graph is still being captured",
            ));
        }
        self.graph(handle)
    }

    /// The nodes and user objects that an executable takes from a graph.
    pub(super) fn contents(&mut self, graph: Handle) -> Outcome<(Arc<[Node]>, Vec<Handle>)> {
        let graph = self.finished_graph(graph)?;
        Ok((graph.nodes.clone(), graph.objects.keys().copied().collect()))
    }

    pub(super) fn executable(&mut self, handle: Handle) -> Outcome<&mut Executable> {
        if !self.executables.contains_key(&handle) {
            return Err(self.stale("executable graph", handle));
        }
        Ok(self.executables.entry(handle).or_default())
    }

    pub(super) fn remove_graph(&mut self, handle: Handle) {
        if let Some(graph) = self.graphs.remove(&handle) {
            self.release_objects(
                &Vec::from_iter(graph.objects.into_keys()),
                &Clock::default(),
            );
        }
    }
}

impl Session<'_> {
    pub fn graph_destroy(&mut self, graph: Handle) -> Outcome {
        self.finished_graph(graph)?;
        self.remove_graph(graph);
        Ok(())
    }

    pub fn graph_nodes(&mut self, graph: Handle, out: Out<Handle>, count: Out<usize>) -> Outcome {
        let finished = self.graph(graph)?.nodes.clone();
        let capture = self.captures.values().find(|it| it.graph == graph);
        let nodes = capture.map_or(&*finished, |it| &it.nodes);
        if out.is_null() {
            return count.set(nodes.len());
        }
        let room = count.get()?;
        for index in 0..room {
            out.offset(index)
                .set(nodes.get(index).map_or(0, |it| it.handle))?;
        }
        count.set(room.min(nodes.len()))
    }

    pub fn instantiate(&mut self, out: Out<Handle>, graph: Handle, flags: u64) -> Outcome {
        self.current()?;
        let (nodes, objects) = self.contents(graph)?;
        if flags & (DEVICE_LAUNCH | AUTO_FREE_ON_LAUNCH) == DEVICE_LAUNCH {
            return Err(not_modelled("launching a graph from a kernel"));
        }
        require(
            flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) == 0,
            INVALID_VALUE,
        )?;
        let handle = self.new_handle();
        out.set(handle)?;
        self.hold_objects(&objects);
        let executable = Executable {
            nodes,
            objects,
            frees_on_launch: flags & AUTO_FREE_ON_LAUNCH != 0,
            ..Executable::default()
        };
        self.executables.insert(handle, executable);
        Ok(())
    }

    /// An upload runs nothing, but is ordered with the executable's launches.
    pub fn graph_upload(&mut self, handle: Handle, stream: Handle) -> Outcome {
        let (last, lane) = (self.executable(handle)?.last.clone(), self.lane(stream)?);
        self.forbid_capture_of(lane)?;
        let stamp = self.push(lane, Work::Nothing, last);
        self.executable(handle)?.last = Some(self.lanes[lane].mark());
        self.throttle(stamp)
    }

    /// Queued launches go on: they have their own copies of the work, and their own holds on user objects.
    pub fn executable_destroy(&mut self, handle: Handle) -> Outcome {
        self.executable(handle)?;
        self.forbid_during_capture()?;
        let executable = self.executables.remove(&handle).unwrap_or_default();
        for BranchLane { index, id } in executable.lanes.into_values() {
            self.lanes[index].destroyed |= self.lanes[index].id == id;
        }
        self.release_objects(&executable.objects, &Clock::default());
        Ok(())
    }
}
