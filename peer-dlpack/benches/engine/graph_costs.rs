//! The host's time in a graph's launch and in its update.

use std::ptr;
use std::time::Instant;

use cuda_safe::sys::{CUgraphExec, CUstreamCaptureMode};
use cuda_safe::{Context, DeviceBuffer, Kernel, LaunchShape, PinnedBuffer, Stream, StreamRef};
use peer_dlpack::{Mover, Tensor};

use crate::engine::{Layers, PTX};
use crate::model::{DIM, Outcome};
use crate::{LAYERS, ROUNDS, Samples, micros};

const KERNELS: usize = 2 * LAYERS;
/// Launches between two waits: as in the engine, and far too few to fill the driver's queue.
const IN_FLIGHT: usize = 2;
const BURSTS: usize = 50;

/// Kernels that each write a buffer of their own, and perhaps a download of the last.
struct Workload {
    kernel: Kernel,
    /// Both inputs of every kernel.
    matrix: DeviceBuffer<u32>,
    buffers: Vec<DeviceBuffer<u32>>,
    download: Option<PinnedBuffer<u32>>,
}

impl Workload {
    fn new(stream: &StreamRef, downloads: bool) -> Outcome<Self> {
        let context = stream.context();
        let buffers = (0..KERNELS).map(|_| stream.alloc(DIM));
        Ok(Self {
            kernel: context.load_ptx(PTX)?.kernel("linear")?,
            matrix: stream.alloc_zeroed(DIM * DIM)?,
            buffers: buffers.collect::<Result<_, _>>()?,
            download: downloads.then(|| context.alloc_pinned(DIM)).transpose()?,
        })
    }

    fn record(&mut self, stream: &StreamRef) -> Outcome {
        for buffer in &mut self.buffers {
            let work = (stream.work().arg_mut(buffer).arg(&self.matrix)).arg(&self.matrix);
            // SAFETY: these are the kernel's parameters, with at least the lengths that it assumes.
            unsafe { work.launch(&self.kernel, LaunchShape::linear(1, DIM as u32)) }?;
        }
        if let Some(host) = &mut self.download {
            stream.copy(host, &self.buffers[KERNELS - 1])?;
        }
        Ok(())
    }

    /// The same work, captured by driver calls alone. The stream's context must be current.
    fn capture_raw(&self, stream: &mut Stream) -> Outcome<CUgraphExec> {
        let (driver, stream) = (stream.device().cuda().driver(), stream.as_raw().get());
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let (kernel, threads, extra) = (self.kernel.as_raw(), DIM as u32, ptr::null_mut());
        // SAFETY: the handles are alive, the arguments are those of `record`, and nothing runs yet.
        unsafe {
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            driver.cuStreamBeginCapture_v2(stream, mode)?;
            for buffer in &self.buffers {
                let mut addresses = [buffer, &self.matrix, &self.matrix].map(|it| it.address());
                let mut arguments = addresses.each_mut().map(|it| ptr::from_mut(it).cast());
                let arguments = arguments.as_mut_ptr();
                driver
                    .cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, stream, arguments, extra)?;
            }
            if let Some(host) = &self.download {
                let (last, bytes) = (self.buffers[KERNELS - 1].address(), DIM * size_of::<u32>());
                driver.cuMemcpyAsync(host.address(), last, bytes, stream)?;
            }
            driver.cuStreamEndCapture(stream, &mut graph)?;
            driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0)?;
            driver.cuGraphDestroy(graph)?;
        }
        Ok(executable)
    }
}

/// Microseconds in each call of `launch`, over one burst. It leaves the stream idle.
fn time_burst(stream: &StreamRef, launch: impl Fn() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    (0..IN_FLIGHT).try_for_each(|_| launch())?;
    let time = start.elapsed();
    stream.synchronize()?;
    Ok(micros(time) / IN_FLIGHT as f64)
}

/// Raw; ours; ours with the context already current, as the raw call has it; and raw with the event
/// that a host needs to read one launch's output while the next runs.
fn time_launches(context: &Context, downloads: bool) -> Outcome<[Samples; 4]> {
    let (mut stream, mut raw_stream) = (context.create_stream()?, context.create_stream()?);
    let mut workload = Workload::new(&stream, downloads)?;
    stream.synchronize()?;
    let graph = stream.capture(|stream| workload.record(stream))?;
    let executable = context.with_current(|| workload.capture_raw(&mut raw_stream))??;
    let (driver, handle) = (context.device().cuda().driver(), raw_stream.as_raw().get());
    // SAFETY: `workload` outlives each burst, during which nothing else uses its memory.
    let raw = || Ok(unsafe { driver.cuGraphLaunch(executable, handle) }?);
    let event = raw_stream.create_event()?;
    // SAFETY: the event and the stream are alive.
    let with_event = || raw().and(Ok(unsafe { driver.cuEventRecord(event.as_raw(), handle) }?));
    let ours = || Ok(stream.launch(&graph)?);

    let mut columns = <[Samples; 4]>::default();
    for round in 0..=ROUNDS {
        let mut bursts = <[Samples; 4]>::default();
        for _ in 0..BURSTS {
            // Raw and ours alternate, so that neither graph is the warmer in any cache.
            for (column, is_current) in [(1, false), (2, true)] {
                let time = context.with_current(|| time_burst(&raw_stream, raw))??;
                bursts[0].0.push(time);
                bursts[column].0.push(match is_current {
                    true => context.with_current(|| time_burst(&stream, ours))??,
                    false => time_burst(&stream, ours)?,
                });
            }
            (bursts[3].0).push(context.with_current(|| time_burst(&raw_stream, with_event))??);
            // Untimed, so that the raw burst again follows one of ours.
            time_burst(&stream, ours)?;
        }
        // The first round uploads the graphs.
        if round > 0 {
            (columns.iter_mut().zip(bursts)).for_each(|(it, bursts)| it.0.push(bursts.median()));
        }
    }
    // SAFETY: its launches have ended, and it is not used again.
    context.with_current(|| unsafe { driver.cuGraphExecDestroy(executable) })??;
    Ok(columns)
}

pub fn compare_launches(context: &Context) -> Outcome {
    for (downloads, suffix) in [(false, ""), (true, ", then a copy to pinned memory")] {
        println!("\nHost µs to launch {KERNELS} kernels over {KERNELS} buffers{suffix}");
        let [raw, others @ ..] = time_launches(context, downloads)?;
        println!("{:36} {raw}", "cuGraphLaunch");
        let names = [
            "StreamRef::launch",
            "StreamRef::launch, context current",
            "cuGraphLaunch and cuEventRecord",
        ];
        for (name, times) in names.into_iter().zip(others) {
            let ratio = times.median() / raw.median();
            println!("{name:36} {times:28} {ratio:.3} of raw");
        }
    }
    Ok(())
}

/// The engine's step after its cache has grown. The driver leaves some work to the next launch.
pub fn compare_update(checkpoint: &[Tensor]) -> Outcome {
    let mover = Mover::new()?;
    let mut stream = mover.context(0)?.create_stream()?;
    let layers = Layers::load(&mover, checkpoint)?;
    let mut sequence = layers.new_sequence(&stream)?;
    let mut graph = stream.capture(|stream| layers.step(stream, &mut sequence))?;
    stream.launch(&graph)?;
    let mut rows = <[[Samples; 2]; 2]>::default();
    for _ in 0..ROUNDS {
        for (is_update, [alone, with_launch]) in [true, false].into_iter().zip(&mut rows) {
            sequence.grow(sequence.capacity() + 1)?;
            stream.synchronize()?;
            mover.cuda()?.reclaim()?;
            let step = |stream: &StreamRef| layers.step(stream, &mut sequence);
            let start = Instant::now();
            match is_update {
                true => assert!(graph.update(&mut stream, step)?, "not updated in place"),
                false => graph = stream.capture(step)?,
            }
            alone.0.push(micros(start.elapsed()));
            stream.launch(&graph)?;
            with_launch.0.push(micros(start.elapsed()));
        }
    }
    println!("\nHost µs to replace the engine's step");
    println!("{:20} {:32} with the next launch", "", "alone");
    for (name, [alone, with_launch]) in ["Graph::update", "Stream::capture"].iter().zip(&rows) {
        println!("{name:20} {alone:32} {with_launch}");
    }
    Ok(())
}
