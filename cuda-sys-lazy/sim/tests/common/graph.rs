//! Short forms of the calls on graphs and user objects.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use cuda_sys_lazy::sys::*;

use super::Gpu;

pub const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode(2);

impl Gpu {
    /// The graph of what `body` gives to `stream`.
    pub fn capture(self, stream: CUstream, body: impl FnOnce()) -> CUgraph {
        ok!(self.cuStreamBeginCapture_v2(stream, RELAXED));
        body();
        let mut graph = std::ptr::null_mut();
        ok!(self.cuStreamEndCapture(stream, &mut graph));
        graph
    }

    /// Instantiates `graph`, and destroys it.
    pub fn instantiate(self, graph: CUgraph) -> CUgraphExec {
        let executable = get!(self.cuGraphInstantiateWithFlags(graph, 0));
        ok!(self.cuGraphDestroy(graph));
        executable
    }

    pub fn executable(self, stream: CUstream, body: impl FnOnce()) -> CUgraphExec {
        self.instantiate(self.capture(stream, body))
    }

    pub fn replay(self, executable: CUgraphExec, stream: CUstream) {
        ok!(self.cuGraphLaunch(executable, stream));
    }

    /// The status of an update, and its result.
    pub fn update(self, executable: CUgraphExec, graph: CUgraph) -> (u32, u32) {
        let mut info = CUgraphExecUpdateResultInfo::default();
        let status = status!(self.cuGraphExecUpdate_v2(executable, graph, &mut info));
        (status, info.result.0)
    }

    /// The status, id and graph of the capture that `stream` is in, and how many nodes its next would follow.
    pub fn capture_info(self, stream: CUstream) -> (u32, u64, CUgraph, usize) {
        let (mut status, mut id, mut graph, mut count) = Default::default();
        let mut nodes = std::ptr::null();
        let no_edges = std::ptr::null_mut();
        ok!(self.cuStreamGetCaptureInfo_v3(
            stream,
            &mut status,
            &mut id,
            &mut graph,
            &mut nodes,
            no_edges,
            &mut count
        ));
        (status.0, id, graph, count)
    }

    /// A user object with one reference, whose destructor is `body`.
    pub fn user_object(self, body: impl FnOnce() + Send + 'static) -> CUuserObject {
        let data: *mut c_void = super::boxed(body);
        get!(self.cuUserObjectCreate(data, Some(super::run_boxed), 1, 1))
    }

    /// Gives `graph` a user object, and returns the count of its destructor's runs.
    pub fn attach_counter(self, graph: CUgraph) -> Arc<AtomicU32> {
        let runs = Arc::new(AtomicU32::new(0));
        let counter = runs.clone();
        let object = self.user_object(move || _ = counter.fetch_add(1, SeqCst));
        ok!(self.cuGraphRetainUserObject(graph, object, 1, 1));
        runs
    }
}
