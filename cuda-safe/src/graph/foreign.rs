//! Adding work to a capture that another library may have begun.
//!
//! That library launches the graph unseen. So a user object of the driver's keeps our side of the
//! capture, and all that its work touches, until the graph, its executables and their launches are
//! gone.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use cuda_sys_lazy::sys::{
    CUgraph, CUstreamCaptureStatus as Status, CUuserObject_flags, CUuserObjectRetain_flags,
};

use crate::cuda::Cuda;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_failure};
use crate::process::{self, lock};
use crate::raw::RawStream;
use crate::release::Kind;
use crate::stream::{StreamRef, drop_on_queue};
use crate::track::{Capture, outside};
use crate::wait::{Backoff, Interrupt};

/// A driver, and its id of a capture.
type Key = (Cuda, u64);

/// Calls share our side of a capture, so that each follows the earlier ones that it conflicts with.
static CAPTURES: Mutex<Vec<(Key, Weak<Capture>)>> = Mutex::new(Vec::new());

/// Gives `record` a stream on which tracked work joins the capture of `streams`, in their order and
/// after those of `producers` that are captured. There must be a stream, and all in one capture.
/// `record` must join the forks that it gives work.
///
/// In another library's capture it also waits for the pending work on what `record` has used.
pub fn within_capture<R, E: From<Error>>(
    (streams, producers): (&[&StreamRef], &[&StreamRef]),
    interrupt: Interrupt<'_>,
    record: impl FnOnce(&StreamRef) -> Result<R, E>,
) -> Result<R, E> {
    let mut all = streams.to_vec();
    // The legacy stream is never captured, and the driver may refuse the question now.
    for producer in producers
        .iter()
        .filter(|it| it.as_raw() != RawStream::LEGACY)
    {
        all.extend(producer.is_capturing()?.then_some(producer));
    }
    if let Some(capture) = all.iter().find_map(|it| it.tracked.capture.as_ref()) {
        return match all.iter().all(|it| capture.has(&it.tracked)) {
            true => between(&all, streams.len(), record),
            false => Err(outside("another stream of this call").into()),
        };
    }
    let capture = our_side(common_graph(&all)?, all[0])?;
    let mut parts: Vec<_> = all.iter().map(|it| it.part_of(&capture)).collect();
    let mut waiting = streams.len();
    // The capture keeps events of the first stream, whose context may end before the graph does.
    if all[0].stream_info().has_foreign_context {
        let own = parts[0].fork_to(&all[0].device().primary_context()?)?;
        parts.insert(0, own.0);
        waiting += 1;
    }
    let result = between(&Vec::from_iter(&parts), waiting, record)?;
    let earlier = capture.launches.usage.points(true);
    let have_passed = || Ok::<_, Error>(earlier.iter().all(|it| it.poll().is_some()));
    Backoff::new(interrupt).until(have_passed)?;
    Ok(result)
}

/// Runs `record` on the first stream, after them all and before the first `waiting` of them.
fn between<R, E: From<Error>>(
    streams: &[&StreamRef],
    waiting: usize,
    record: impl FnOnce(&StreamRef) -> Result<R, E>,
) -> Result<R, E> {
    let first = streams[0];
    streams[1..].iter().try_for_each(|it| first.join(it))?;
    let result = record(first);
    (streams[1..waiting].iter()).try_for_each(|it| it.join(first))?;
    result
}

/// The graph that all of `streams` are being captured into, and the capture's id.
fn common_graph(streams: &[&StreamRef]) -> Result<(CUgraph, u64)> {
    let (mut common, mut id): (CUgraph, u64) = (ptr::null_mut(), 0);
    for stream in streams {
        let (mut status, mut graph) = (Status::CU_STREAM_CAPTURE_STATUS_NONE, ptr::null_mut());
        // SAFETY: the stream is alive, and each output is valid or null.
        stream.tracked.call(|driver, raw| unsafe {
            let (nodes, count) = (ptr::null_mut(), ptr::null_mut());
            driver.cuStreamGetCaptureInfo_v2(raw, &mut status, &mut id, &mut graph, nodes, count)
        })?;
        let problem = match status {
            Status::CU_STREAM_CAPTURE_STATUS_INVALIDATED => {
                "is being captured into a graph that an earlier call invalidated; capture again"
            }
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE if common.is_null() || common == graph => {
                common = graph;
                continue;
            }
            _ => {
                "is not in the graph that another stream of this call is being captured into; use \
                 a stream there that has waited for the captured one"
            }
        };
        let message = format!("{stream:?} {problem}");
        return Err(Error::new(ErrorKind::Capturing, message));
    }
    Ok((common, id))
}

/// Our side of the capture `id`, which `graph` keeps.
fn our_side((graph, id): (CUgraph, u64), stream: &StreamRef) -> Result<Arc<Capture>> {
    let (key, mut captures) = ((stream.device().cuda(), id), lock(&CAPTURES));
    let mut known = captures.iter().rev().filter(|it| it.0 == key);
    if let Some(capture) = known.find_map(|it| it.1.upgrade()) {
        return Ok(capture);
    }
    let capture = Capture::new(0, true);
    attach(graph, stream, Attached(Arc::clone(&capture)))?;
    captures.retain(|it| it.1.strong_count() > 0);
    captures.push((key, Arc::downgrade(&capture)));
    Ok(capture)
}

/// Releases what a capture has collected, when dropped.
struct Attached(Arc<Capture>);

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Gives `attached` to `graph` (`cuUserObjectCreate`, `cuGraphRetainUserObject`).
fn attach(graph: CUgraph, stream: &StreamRef, attached: Attached) -> Result<()> {
    unsafe extern "system" fn destroy(data: *mut c_void) {
        // SAFETY: `attach` leaked this box, and the driver destroys an object once.
        let (device, attached) = *unsafe { Box::from_raw(data.cast::<(Device, Attached)>()) };
        // The destructor of a user object may make no CUDA call.
        let release = || drop_on_queue((Kind::Buffer, device), attached);
        process::as_host_function(|| process::contain_panic("releasing a graph", release));
    }
    let context = stream.context().raw();
    let data = Box::into_raw(Box::new((stream.device(), attached)));
    let (mut object, flags) = (
        ptr::null_mut(),
        CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    );
    // SAFETY: `destroy` takes that box, and `object` is a valid output.
    let created = context.call(|driver| unsafe {
        driver.cuUserObjectCreate(&mut object, data.cast(), Some(destroy), 1, flags.0)
    });
    // SAFETY: the driver has not taken the box.
    created.inspect_err(|_| drop(unsafe { Box::from_raw(data) }))?;
    let flags = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0;
    // SAFETY: the graph lives while it is captured, and takes over our one reference.
    let retained =
        context.call(|it| unsafe { it.cuGraphRetainUserObject(graph, object, 1, flags) });
    retained.inspect_err(|_| {
        // SAFETY: the reference is still ours.
        let released = context.call(|driver| unsafe { driver.cuUserObjectRelease(object, 1) });
        log_failure("releasing a user object", released);
    })
}
