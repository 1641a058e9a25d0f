//! The example engine beside the same engine on cudarc, and what its graphs cost the host. It needs
//! a GPU.

#[path = "../../examples/engine/engine.rs"]
mod engine;
mod graph_costs;
#[path = "../../examples/engine/model.rs"]
mod model;
mod on_cudarc;

use std::time::{Duration, Instant};
use std::{fmt, thread};

use cuda_safe::{Context, Cuda, Stream};
use peer_dlpack::{Mover, Tensor};

use engine::{Decoder, Engine, Layers, Sequence, generate};
use model::{DIM, Outcome, PROMPTS, checkpoint, embed, reference, sample};

/// Each has two kernels and two tensors.
const LAYERS: usize = 150;
const STEPS: usize = 256;
const ROUNDS: usize = 9;

/// One measurement from each round.
#[derive(Default)]
struct Samples(Vec<f64>);

impl Samples {
    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self) -> f64 {
        self.sorted()[self.0.len() / 2]
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, values) = (self.median(), self.sorted());
        let (least, most) = (values[0], values[values.len() - 1]);
        f.pad(&format!("{median:.2} ({least:.2} to {most:.2})"))
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// The example's engine, with a launch for each kernel.
struct NoGraph {
    stream: Stream,
    layers: Layers,
    sequences: [Sequence; 2],
}

impl NoGraph {
    fn load(mover: &Mover, checkpoint: &[Tensor]) -> Outcome<Self> {
        let stream = mover.context(0)?.create_stream()?;
        let layers = Layers::load(mover, checkpoint)?;
        Ok(Self {
            sequences: [layers.new_sequence(&stream)?, layers.new_sequence(&stream)?],
            stream,
            layers,
        })
    }
}

impl Decoder for NoGraph {
    fn submit(&mut self, sequence: usize, token: u32, position: usize) -> Outcome {
        let sequence = &mut self.sequences[sequence];
        if position == sequence.capacity() {
            sequence.grow(2 * position)?;
        }
        (sequence.input.write()?).copy_from_slice(&embed(token, position));
        self.layers.step(&self.stream, sequence)
    }

    fn next_token(&mut self, sequence: usize) -> Outcome<u32> {
        Ok(sample(self.sequences[sequence].output.read()?))
    }
}

/// The times to load an engine and to generate `expected` with it.
fn time_engine<D: Decoder>(
    context: &Context,
    expected: &[Vec<u32>],
    load: impl FnOnce() -> Outcome<D> + Send,
) -> Outcome<[Duration; 2]> {
    let run = || {
        let start = Instant::now();
        let mut decoder = load()?;
        // Uploads may still be queued, and they belong to the load.
        context.synchronize()?;
        let loaded = Instant::now();
        let tokens = generate(&mut decoder, STEPS)?;
        let times = [loaded - start, loaded.elapsed()];
        assert_eq!(tokens, expected);
        Ok(times)
    };
    // A new thread, because cudarc leaves its context current, which would speed up our calls.
    let times = thread::scope(|scope| scope.spawn(run).join().expect("the engine panicked"));
    // Else the next engine would pay for this one's release, or reuse its memory.
    context.synchronize()?;
    context.device().cuda().reclaim()?;
    times
}

fn compare_engines(context: &Context, checkpoint: &[Tensor]) -> Outcome {
    let expected = PROMPTS.map(|prompt| reference(checkpoint, prompt, STEPS));
    let expected = expected.into_iter().collect::<Outcome<Vec<_>>>()?;
    let tokens = PROMPTS.len() * STEPS;
    let mut rows = <[[Samples; 3]; 3]>::default();
    for round in 0..=ROUNDS {
        // Each takes each place in the order equally often.
        for engine in (0..rows.len()).map(|place| (place + round) % 3) {
            let [load, decode] = match engine {
                0 => time_engine(context, &expected, || {
                    Engine::load(&Mover::new()?, checkpoint)
                }),
                1 => time_engine(context, &expected, || on_cudarc::Engine::load(checkpoint)),
                _ => time_engine(context, &expected, || {
                    NoGraph::load(&Mover::new()?, checkpoint)
                }),
            }?
            .map(micros);
            // The first round fills the driver's caches.
            if round > 0 {
                let values = [load / 1e3, decode / tokens as f64, (load + decode) / 1e3];
                (rows[engine].iter_mut().zip(values)).for_each(|(it, value)| it.0.push(value));
            }
        }
    }
    let megabytes = checkpoint.iter().map(Tensor::byte_len).sum::<usize>() as f64 / 1e6;
    let kernels = 2 * LAYERS;
    println!(
        "\nEngine: {megabytes:.1} MB of weights, {tokens} exact tokens, {kernels} kernels each"
    );
    println!("{:20} {:28} {:32} whole, ms", "", "load, ms", "token, µs");
    for (name, [load, token, whole]) in ["ours", "cudarc", "ours, no graph"].iter().zip(&rows) {
        println!("{name:20} {load:28} {token:32} {whole}");
    }
    let [load, token, whole] = [0, 1, 2].map(|it| rows[0][it].median() / rows[1][it].median());
    println!(
        "{:20} {load:<28.3} {token:<32.3} {whole:.3}",
        "ours / cudarc"
    );
    Ok(())
}

/// The checkpoint with each matrix 4 MiB long, so that it loads as a small real model does. The
/// kernels read only the start.
fn padded(checkpoint: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let pad = |tensor: &Tensor| {
        let times = if tensor.len() == DIM * DIM { 256 } else { 1 };
        Ok(Tensor::from_vec(tensor.as_slice::<u32>()?.repeat(times)))
    };
    checkpoint.iter().map(pad).collect()
}

fn main() -> Outcome {
    // `cargo test --all-targets` runs this too, without `--bench`.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    // Open throughout, so that no engine's load includes making it.
    let context = Cuda::new()?.device(0)?.primary_context()?;
    let checkpoint = checkpoint(LAYERS);
    println!("Times are the median (least to most) of {ROUNDS} interleaved rounds");
    compare_engines(&context, &checkpoint)?;
    compare_engines(&context, &padded(&checkpoint)?)?;
    graph_costs::compare_launches(&context)?;
    graph_costs::compare_update(&checkpoint)
}
