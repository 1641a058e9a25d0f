//! examples/engine: on the simulator with twins of its kernels, or on the GPU.

#[path = "../examples/engine/main.rs"]
#[expect(dead_code, reason = "the tests take the place of its `main`")]
mod example;

use std::collections::HashSet;

use cuda_safe::Cuda;
use cuda_sim::{Launch, Rig};
use example::engine::FIRST_CAPACITY;
use example::model::{self, DIM, PROMPTS};
use peer_dlpack::Mover;

fn read<const N: usize>(launch: &mut Launch<'_>, address: u64) -> [u32; N] {
    let mut words = [0; N];
    launch.read(address, bytemuck::cast_slice_mut(&mut words));
    words
}

fn linear(launch: &mut Launch<'_>) {
    let [projected, matrix, state] = [0, 1, 2].map(|index| launch.u64(index));
    let (matrix, state): ([_; DIM * DIM], [_; DIM]) = (read(launch, matrix), read(launch, state));
    let result = model::linear(&matrix, &state);
    launch.write(projected, bytemuck::cast_slice(&result));
}

fn attend(launch: &mut Launch<'_>) {
    let [state, cache, projected, gain] = [0, 1, 2, 3].map(|index| launch.u64(index));
    let [layer, layers, capacity] = [4, 5, 6].map(|index| launch.u32(index) as usize);
    let entry = |position| cache + ((position * layers + layer) * size_of::<[u32; DIM]>()) as u64;
    let mut words: [_; DIM + 1] = read(launch, state);
    let (projected, gain): ([_; DIM], [_; DIM]) = (read(launch, projected), read(launch, gain));
    let position = words[DIM] as usize;
    if position < capacity {
        launch.write(entry(position), bytemuck::cast_slice(&projected));
        model::attend(&mut words, &gain, |position| read(launch, entry(position)));
        launch.write(state, bytemuck::cast_slice(&words[..DIM]));
    }
}

/// Checks every token, and returns how often a graph was updated in place.
fn run(layers: usize, steps: usize) -> usize {
    let rig = Rig::new();
    if let Some(machine) = rig.machine() {
        machine.register_kernel("linear", &[8; 3], linear);
        machine.register_kernel("attend", &[8, 8, 8, 8, 4, 4, 4], attend);
    }
    let cuda = Cuda::with_driver(rig.driver()).unwrap();
    let mover = Mover::builder().cuda(cuda).build().unwrap();
    example::run(&mover, layers, steps).unwrap()
}

#[test]
fn tokens_are_exact_while_the_cache_doubles_twice() {
    assert_eq!(run(3, 2 * FIRST_CAPACITY + 8), 2 * PROMPTS.len());
}

/// With this many layers, the cache outgrows the memory that was first mapped.
#[test]
fn tokens_are_exact_with_300_kernels_in_a_step() {
    assert_eq!(run(150, 2 * FIRST_CAPACITY), PROMPTS.len());
}

/// A model that repeated itself could hide a stale input or a lost cache entry.
#[test]
fn the_model_does_not_settle_on_a_few_tokens() {
    let tokens = model::reference(&model::checkpoint(3), PROMPTS[0], DIM).unwrap();
    assert!(HashSet::<u32>::from_iter(tokens).len() > DIM / 2);
}
