//! A small inference engine, checked token by token against the CPU.
//!
//! The mover loads the weights as one batch. A decode step is a graph, which is updated in place when
//! the KV cache has grown. Input and output are pinned and double-buffered.

pub(crate) mod engine;
pub(crate) mod model;

use peer_dlpack::Mover;

use engine::{Engine, generate};
use model::{Outcome, PROMPTS, checkpoint, reference};

/// Returns how often a graph was updated in place.
pub(crate) fn run(mover: &Mover, layers: usize, steps: usize) -> Outcome<usize> {
    let checkpoint = checkpoint(layers);
    let mut engine = Engine::load(mover, &checkpoint)?;
    for (prompt, tokens) in PROMPTS.into_iter().zip(generate(&mut engine, steps)?) {
        assert_eq!(tokens, reference(&checkpoint, prompt, steps)?);
        println!("{prompt} is followed by {tokens:?}");
    }
    Ok(engine.updates_in_place)
}

fn main() -> Outcome {
    let updates = run(&Mover::new()?, 12, 80)?;
    println!("Every token is exact; {updates} graph updates were made in place");
    Ok(())
}
