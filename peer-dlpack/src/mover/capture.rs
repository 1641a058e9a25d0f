//! Moves on streams that are being captured into a graph.
//!
//! Such a move is work of cuda-safe's that declares its tensors, so the graph keeps them and orders
//! its launches by them. It leases nothing: its streams are forks, and its staging memory is the
//! graph's own.

use std::sync::Arc;

use cuda_safe::StreamRef;
use cuda_safe::internal::{MoveHold, ensure_not_capturing, keep_in_graph, within_capture};

use super::Mover;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::options::Options;
use crate::route::{Memory, Path};
use crate::tensor::{Tensor, Use};

/// Runs `moves` with `options`, or with options that name a capture if a stream is in one.
///
/// Check for capture first: any other driver call could invalidate it.
#[inline]
pub(super) fn maybe_captured<R>(
    options: &Options<'_>,
    moves: impl FnOnce(&Options<'_>) -> Result<R>,
) -> Result<R> {
    if options.capture.is_some() || !options.is_capturing()? {
        return moves(options);
    }
    if options.blocks() {
        return Err(refusal(
            "a move that waits",
            "leave out `blocking`, and wait for the graph's launch",
        ));
    }
    let streams = (&*options.streams, &*options.producers);
    let record = |stream: &StreamRef| {
        let mut captured = Options::new().on(stream);
        (captured.route, captured.interrupt) = (options.route, options.interrupt);
        captured.capture = Some(stream);
        moves(&captured)
    };
    // Another library's mode of capture would make the driver refuse our allocations.
    let cuda = options.streams[0].device().cuda();
    cuda.beside_captures(|| within_capture(streams, options.interrupt, record))
}

/// For a call that no graph can hold.
pub(super) fn refuse_capture(options: &Options<'_>) -> Result<()> {
    Ok((options.streams.iter()).try_for_each(|it| ensure_not_capturing(it))?)
}

/// For a move that the host's threads would have to take part in.
pub(super) fn refuse_host_copy() -> Error {
    refusal(
        "a move of host memory that is not pinned",
        "copy into or out of pinned memory, or move before or after the capture",
    )
}

/// For a move outside the capture that its tensor's `producer` is in.
pub(super) fn refuse_uncaptured(producer: &StreamRef) -> Error {
    refusal(
        &format!("a move that is not ordered on {producer:?}"),
        "pass that stream, or move before or after the capture",
    )
}

fn refusal(what: &str, remedy: &str) -> Error {
    let message =
        format!("the stream is being captured into a graph, which cannot hold {what}; {remedy}");
    Error::new(ErrorKind::Capturing, message)
}

impl Mover {
    /// Where to set a source aside that its move would overwrite. A graph cannot use the host.
    pub(super) fn beside(&self, src: &Tensor, options: &Options<'_>) -> Result<Device> {
        let Some(stream) = options.capture.filter(|_| src.device() == Device::Cpu) else {
            return Ok(src.device());
        };
        let gpu = self.devices()?.index_of_context(stream.context());
        Ok(gpu.map_or(Device::Cpu, Device::Cuda))
    }

    /// The path of a captured copy whose path would otherwise be `path`.
    pub(super) fn captured_path(
        &self,
        path: Path,
        tensors: [&Tensor; 2],
        stream: &StreamRef,
    ) -> Result<Path> {
        let devices = self.devices()?;
        let is_reached = |tensor: &Tensor| -> Result<bool> {
            let is_pinned = devices.locate("tensor", tensor)? == Memory::Pinned;
            Ok(is_pinned && stream.context().can_reach(tensor.address())?)
        };
        match (path, devices.index_of_context(stream.context())) {
            (Path::Host, Some(gpu)) if is_reached(tensors[0])? && is_reached(tensors[1])? => {
                Ok(Path::Pinned(gpu))
            }
            (Path::Host | Path::ByDriver(_) | Path::Upload(..) | Path::Download(..), _) => {
                Err(refuse_host_copy())
            }
            _ => Ok(path),
        }
    }

    /// Adds the copies that `enqueue` queues on `stream` to its graph, which keeps `uses` and `hold`.
    pub(super) fn add_to_graph<'t>(
        &self,
        stream: &StreamRef,
        (uses, hold): (
            impl Iterator<Item = (&'t Tensor, Use)>,
            Option<&Arc<MoveHold>>,
        ),
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut work = stream.work();
        for (tensor, usage) in uses {
            let tracked = match tensor.device() {
                Device::Cuda(gpu) => tensor.storage.tracked(self.context(gpu)?, false),
                Device::Cpu => tensor.storage.tracked(stream.context(), true),
            }?;
            work = tracked.declare(work, usage == Use::Write);
        }
        hold.map_or(Ok(()), |hold| keep_in_graph(stream, hold))?;
        // SAFETY: a transfer touches only its tensors and what it gives the graph, and joins its
        // forks into the stream.
        unsafe { work.enqueue_with(|_| enqueue()) }?
    }
}
