//! The engine: a decode step as a graph, for two sequences that take turns on one stream.

use cuda_safe::{
    DeviceBuffer, Graph, GrowableBuffer, Kernel, LaunchShape, PinnedBuffer, Stream, StreamRef,
};
use peer_dlpack::{Device, Mover, Options, Tensor};

use super::model::{DIM, Outcome, PROMPTS, embed, sample};

pub const PTX: &str = include_str!("kernels.ptx");
/// The positions that a cache holds at first. It doubles when it is full.
pub const FIRST_CAPACITY: usize = 32;
const MAX_CAPACITY: usize = 1 << 16;

/// The model on the GPU.
pub struct Layers {
    mover: Mover,
    weights: Vec<Tensor>,
    linear: Kernel,
    attend: Kernel,
}

/// The memory of one sequence.
pub struct Sequence {
    pub input: PinnedBuffer<u32>,
    pub output: PinnedBuffer<u32>,
    state: DeviceBuffer<u32>,
    projected: DeviceBuffer<u32>,
    cache: GrowableBuffer<u32>,
    /// The cache's elements for one position.
    stride: usize,
}

impl Sequence {
    pub fn capacity(&self) -> usize {
        self.cache.len() / self.stride
    }

    /// The cache keeps its address, so nothing is copied.
    pub fn grow(&mut self, capacity: usize) -> Outcome {
        Ok(self.cache.grow(capacity * self.stride)?)
    }
}

impl Layers {
    pub fn load(mover: &Mover, checkpoint: &[Tensor]) -> Outcome<Self> {
        let module = mover.context(0)?.load_ptx(PTX)?;
        Ok(Self {
            mover: mover.clone(),
            weights: mover.to_many(checkpoint, Device::Cuda(0), &Options::new())?,
            linear: module.kernel("linear")?,
            attend: module.kernel("attend")?,
        })
    }

    pub fn new_sequence(&self, stream: &StreamRef) -> Outcome<Sequence> {
        let (context, stride) = (stream.context(), self.weights.len() / 2 * DIM);
        let mut sequence = Sequence {
            input: context.alloc_pinned(DIM + 1)?,
            output: context.alloc_pinned(DIM)?,
            state: stream.alloc(DIM + 1)?,
            projected: stream.alloc(DIM)?,
            cache: context.alloc_growable(MAX_CAPACITY * stride)?,
            stride,
        };
        sequence.grow(FIRST_CAPACITY)?;
        Ok(sequence)
    }

    /// Queues one decode step, from the sequence's input to its output.
    pub fn step(&self, stream: &StreamRef, sequence: &mut Sequence) -> Outcome {
        let (layers, capacity) = (self.weights.len() as u32 / 2, sequence.capacity() as u32);
        let shape = LaunchShape::linear(1, DIM as u32);
        stream.copy(&mut sequence.state, &sequence.input)?;
        for (weights, layer) in self.weights.chunks(2).zip(0_u32..) {
            let work = (stream.work().arg_mut(&mut sequence.projected))
                .arg_view(self.mover.view::<u32>(&weights[0])?)
                .arg(&sequence.state);
            // SAFETY: these are the kernel's parameters, with the lengths that it assumes.
            unsafe { work.launch(&self.linear, shape) }?;

            let work = (stream.work().arg_mut(&mut sequence.state))
                .arg_mut(&mut sequence.cache)
                .arg(&sequence.projected)
                .arg_view(self.mover.view::<u32>(&weights[1])?);
            let work = work.value(layer).value(layers).value(capacity);
            // SAFETY: as above, and it stays within `capacity` positions of the cache.
            unsafe { work.launch(&self.attend, shape) }?;
        }
        Ok(stream.copy(&mut sequence.output, &sequence.state.slice(..DIM)?)?)
    }
}

/// What [`generate`] needs of an engine.
pub trait Decoder {
    /// Queues a step of a sequence, and does not wait for it.
    fn submit(&mut self, sequence: usize, token: u32, position: usize) -> Outcome;
    /// Waits for that sequence's step alone, and samples its token.
    fn next_token(&mut self, sequence: usize) -> Outcome<u32>;
}

/// The `steps` tokens that follow each prompt. While the host samples one sequence and prepares its
/// next step, the GPU runs the other.
pub fn generate(decoder: &mut impl Decoder, steps: usize) -> Outcome<[Vec<u32>; 2]> {
    let mut tokens = [Vec::new(), Vec::new()];
    for position in 0..=steps {
        for (sequence, mut token) in PROMPTS.into_iter().enumerate() {
            if position > 0 {
                token = decoder.next_token(sequence)?;
                tokens[sequence].push(token);
            }
            if position < steps {
                decoder.submit(sequence, token, position)?;
            }
        }
    }
    Ok(tokens)
}

pub struct Engine {
    stream: Stream,
    layers: Layers,
    sequences: Vec<(Sequence, Graph)>,
    pub updates_in_place: usize,
}

impl Engine {
    pub fn load(mover: &Mover, checkpoint: &[Tensor]) -> Outcome<Self> {
        let mut stream = mover.context(0)?.create_stream()?;
        let (layers, mut sequences) = (Layers::load(mover, checkpoint)?, Vec::new());
        for _ in PROMPTS {
            let mut sequence = layers.new_sequence(&stream)?;
            let graph = stream.capture(|stream| layers.step(stream, &mut sequence))?;
            sequences.push((sequence, graph));
        }
        Ok(Self {
            stream,
            layers,
            sequences,
            updates_in_place: 0,
        })
    }
}

impl Decoder for Engine {
    fn submit(&mut self, sequence: usize, token: u32, position: usize) -> Outcome {
        let (sequence, graph) = &mut self.sequences[sequence];
        if position == sequence.capacity() {
            sequence.grow(2 * position)?;
            // The graph has the old capacity as an argument, and tracks only that much of the cache.
            let step = |stream: &StreamRef| self.layers.step(stream, sequence);
            self.updates_in_place += usize::from(graph.update(&mut self.stream, step)?);
        }
        let input = embed(token, position);
        (sequence.input).with_slice_mut(.., |slice| slice.copy_from_slice(&input))?;
        Ok(self.stream.launch(graph)?)
    }

    fn next_token(&mut self, sequence: usize) -> Outcome<u32> {
        Ok(self.sequences[sequence].0.output.with_slice(.., sample)?)
    }
}
