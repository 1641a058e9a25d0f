//! Another library's graphs, captured in the mode that most calls on any thread would invalidate.

use std::ptr;

use peer_dlpack::cuda_safe::sys::{CUgraphExec, CUstreamCaptureMode};
use peer_dlpack::cuda_safe::{Context, StreamRef};

pub struct ForeignGraph(Context, CUgraphExec);

/// Runs `body` during a capture of `stream`, which must still be valid afterwards.
pub fn while_capturing(stream: &StreamRef, body: impl FnOnce()) -> ForeignGraph {
    let (driver, raw) = (stream.device().cuda().driver(), stream.as_raw().get());
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is alive.
    unsafe { driver.cuStreamBeginCapture_v2(raw, mode) }.unwrap();
    body();
    // SAFETY: the stream is alive, and the graph is ours.
    let finish = || unsafe {
        driver.cuStreamEndCapture(raw, &mut graph)?;
        driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0)?;
        driver.cuGraphDestroy(graph)
    };
    stream.context().with_current(finish).unwrap().unwrap();
    ForeignGraph(stream.context().clone(), executable)
}

impl ForeignGraph {
    pub fn launch(&self, stream: &StreamRef) {
        let driver = stream.device().cuda().driver();
        // SAFETY: both are alive, and a captured move keeps its memory.
        let launch = || unsafe { driver.cuGraphLaunch(self.1, stream.as_raw().get()) };
        self.0.with_current(launch).unwrap().unwrap();
    }
}

impl Drop for ForeignGraph {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { (self.0.device().cuda().driver()).cuGraphExecDestroy(self.1) }.unwrap();
    }
}
