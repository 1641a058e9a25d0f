//! The host's time in a graph's launch and in its update.

use std::time::Instant;

use cuda_safe::{Context, DeviceBuffer, Kernel, LaunchShape, PinnedBuffer, StreamRef};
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
}

/// Microseconds in each call of `launch`, over one burst. It leaves the stream idle.
fn time_burst(stream: &StreamRef, launch: impl Fn() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    (0..IN_FLIGHT).try_for_each(|_| launch())?;
    let time = start.elapsed();
    stream.synchronize()?;
    Ok(micros(time) / IN_FLIGHT as f64)
}

const CONTENDERS: [&str; 4] = [
    "cuGraphLaunch",
    // A host needs that to read one launch's output while the next runs.
    "cuGraphLaunch and cuEventRecord",
    "StreamRef::launch",
    "StreamRef::launch, no context current",
];

/// The times of the contenders, which all launch one executable on one stream.
fn time_launches(context: &Context, downloads: bool) -> Outcome<[Samples; 4]> {
    let mut stream = context.create_stream()?;
    let mut workload = Workload::new(&stream, downloads)?;
    stream.synchronize()?;
    let graph = stream.capture(|stream| workload.record(stream))?;
    let (driver, event) = (context.device().cuda().driver(), stream.create_event()?);
    let (executable, handle) = (graph.as_raw(), stream.as_raw().get());
    // SAFETY: the graph outlives each burst, during which nothing else uses its memory.
    let raw = || Ok(unsafe { driver.cuGraphLaunch(executable, handle) }?);
    // SAFETY: the event and the stream are alive.
    let record = || Ok(unsafe { driver.cuEventRecord(event.as_raw(), handle) }?);
    let ours = || Ok(stream.launch(&graph)?);
    let time = |contender| match contender {
        0 => context.with_current(|| time_burst(&stream, raw))?,
        1 => context.with_current(|| time_burst(&stream, || raw().and_then(|()| record())))?,
        2 => context.with_current(|| time_burst(&stream, ours))?,
        _ => time_burst(&stream, ours),
    };

    let mut columns = <[Samples; 4]>::default();
    for round in 0..=ROUNDS {
        let mut bursts = <[Samples; 4]>::default();
        for contender in (0..BURSTS).flat_map(|_| 0..CONTENDERS.len()) {
            bursts[contender].0.push(time(contender)?);
        }
        // The first round uploads the graph.
        if round > 0 {
            (columns.iter_mut().zip(bursts)).for_each(|(it, bursts)| it.0.push(bursts.median()));
        }
    }
    Ok(columns)
}

pub fn compare_launches(context: &Context) -> Outcome {
    for (downloads, suffix) in [(false, ""), (true, ", then a copy to pinned memory")] {
        println!("\nHost µs to launch {KERNELS} kernels over {KERNELS} buffers{suffix}");
        let columns = time_launches(context, downloads)?;
        for (name, times) in CONTENDERS.into_iter().zip(&columns) {
            let ratio = times.median() / columns[0].median();
            println!("{name:40} {times:28} {ratio:.3} of raw");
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
