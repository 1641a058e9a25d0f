//! The example's engine on cudarc, in its fastest form: one stream, graphs, and no event tracking.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaSlice, CudaStream, LaunchConfig,
    PinnedHostSlice, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use peer_dlpack::Tensor;

use crate::engine::{Decoder, FIRST_CAPACITY, PTX};
use crate::model::{DIM, Outcome, PROMPTS, embed, sample};

struct Layers {
    stream: Arc<CudaStream>,
    weights: Vec<CudaSlice<u32>>,
    linear: CudaFunction,
    attend: CudaFunction,
}

struct Sequence {
    input: PinnedHostSlice<u32>,
    output: PinnedHostSlice<u32>,
    state: CudaSlice<u32>,
    projected: CudaSlice<u32>,
    cache: CudaSlice<u32>,
    capacity: usize,
    step_done: CudaEvent,
}

impl Layers {
    fn new_cache(&self, capacity: usize) -> Outcome<CudaSlice<u32>> {
        // SAFETY: each entry is written before it is read.
        Ok(unsafe { self.stream.alloc(capacity * self.weights.len() / 2 * DIM) }?)
    }

    fn new_sequence(&self) -> Outcome<Sequence> {
        let (stream, context) = (&self.stream, self.stream.context());
        // SAFETY: each is written before it is read. No flags, as write-combined memory reads slowly.
        let pinned = |len| unsafe { context.alloc_pinned_with_flags(len, 0) };
        // SAFETY: each is written before it is read.
        let on_gpu = |len| unsafe { stream.alloc(len) };
        Ok(Sequence {
            input: pinned(DIM + 1)?,
            output: pinned(DIM)?,
            state: on_gpu(DIM + 1)?,
            projected: on_gpu(DIM)?,
            cache: self.new_cache(FIRST_CAPACITY)?,
            capacity: FIRST_CAPACITY,
            step_done: context.new_event(None)?,
        })
    }

    fn capture_step(&self, sequence: &mut Sequence) -> Outcome<CudaGraph> {
        let (layers, capacity) = (self.weights.len() as u32 / 2, sequence.capacity as u32);
        let shape = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (DIM as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // As plain slices, so that the capture waits on no event from outside it.
        let (input, output) = (sequence.input.as_slice()?, sequence.output.as_mut_slice()?);
        let stream = &self.stream;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        stream.memcpy_htod(input, &mut sequence.state)?;
        for (weights, layer) in self.weights.chunks(2).zip(0_u32..) {
            let mut launch = stream.launch_builder(&self.linear);
            (launch.arg(&mut sequence.projected).arg(&weights[0])).arg(&sequence.state);
            // SAFETY: these are the kernel's parameters, with the lengths that it assumes.
            unsafe { launch.launch(shape) }?;

            let mut launch = stream.launch_builder(&self.attend);
            launch.arg(&mut sequence.state).arg(&mut sequence.cache);
            launch.arg(&sequence.projected).arg(&weights[1]);
            // SAFETY: as above, and it stays within `capacity` positions of the cache.
            unsafe { launch.arg(&layer).arg(&layers).arg(&capacity).launch(shape) }?;
        }
        stream.memcpy_dtoh(&sequence.state.slice(..DIM), output)?;
        let graph = stream.end_capture(CUgraphInstantiate_flags(0))?;
        Ok(graph.ok_or("the capture gave no graph")?)
    }
}

pub struct Engine {
    sequences: Vec<(CudaGraph, Sequence)>,
    layers: Layers,
}

impl Engine {
    pub fn load(checkpoint: &[Tensor]) -> Outcome<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: all work is on one stream, and the host waits for `step_done` before it touches
        // a sequence's memory.
        unsafe { context.disable_event_tracking() };
        let (stream, module) = (
            context.new_stream()?,
            context.load_module(Ptx::from_src(PTX))?,
        );
        let upload = |tensor: &Tensor| Ok(stream.clone_htod(tensor.as_slice::<u32>()?)?);
        let layers = Layers {
            weights: checkpoint.iter().map(upload).collect::<Outcome<_>>()?,
            linear: module.load_function("linear")?,
            attend: module.load_function("attend")?,
            stream,
        };
        let mut sequences = Vec::new();
        for _ in PROMPTS {
            let mut sequence = layers.new_sequence()?;
            sequences.push((layers.capture_step(&mut sequence)?, sequence));
        }
        Ok(Self { sequences, layers })
    }
}

impl Decoder for Engine {
    fn submit(&mut self, sequence: usize, token: u32, position: usize) -> Outcome {
        let ((graph, sequence), stream) = (&mut self.sequences[sequence], &self.layers.stream);
        if position == sequence.capacity {
            let mut cache = self.layers.new_cache(2 * position)?;
            stream.memcpy_dtod(&sequence.cache, &mut cache)?;
            (sequence.cache, sequence.capacity) = (cache, 2 * position);
            *graph = self.layers.capture_step(sequence)?;
        }
        (sequence.input.as_mut_slice()?).copy_from_slice(&embed(token, position));
        graph.launch()?;
        Ok(sequence.step_done.record(stream)?)
    }

    fn next_token(&mut self, sequence: usize) -> Outcome<u32> {
        let (_, sequence) = &self.sequences[sequence];
        sequence.step_done.synchronize()?;
        Ok(sample(sequence.output.as_slice()?))
    }
}
