//! A toy model in wrapping integers, so that the GPU's tokens must equal the CPU's.

use std::array;

use peer_dlpack::Tensor;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The width of the model, and its vocabulary.
pub const DIM: usize = 64;
/// The first token of each sequence.
pub const PROMPTS: [u32; 2] = [7, 42];

fn noise(seed: u32, index: usize) -> u32 {
    let mixed = (seed.wrapping_mul(0x9e37_79b9) ^ index as u32).wrapping_mul(0x85eb_ca6b);
    mixed ^ (mixed >> 13)
}

/// A matrix and a gain for each layer, in host memory.
pub fn checkpoint(layers: usize) -> Vec<Tensor> {
    let tensor = |(len, seed)| Tensor::from_vec((0..len).map(|i| noise(seed, i)).collect());
    let lengths = [DIM * DIM, DIM].repeat(layers);
    lengths.into_iter().zip(DIM as u32..).map(tensor).collect()
}

/// A step's input: the token's embedding, then its position.
pub fn embed(token: u32, position: usize) -> [u32; DIM + 1] {
    array::from_fn(|i| match i {
        DIM => position as u32,
        _ => noise(token, i),
    })
}

pub fn sample(logits: &[u32]) -> u32 {
    (0..DIM).max_by_key(|&i| logits[i]).unwrap_or(0) as u32
}

pub fn linear(matrix: &[u32], state: &[u32]) -> [u32; DIM] {
    array::from_fn(|i| {
        let terms = (0..DIM).map(|row| matrix[row * DIM + i].wrapping_mul(state[row]));
        let sum = terms.fold(0, u32::wrapping_add);
        sum ^ (sum >> 15)
    })
}

/// Adds the cache's entries at this position, half of it, a quarter and so on to the state.
pub fn attend(state: &mut [u32], gain: &[u32], mut cached: impl FnMut(usize) -> [u32; DIM]) {
    let mut position = state[DIM] as usize;
    let mut sums = cached(position);
    while position > 0 {
        position /= 2;
        let entry = cached(position);
        sums = array::from_fn(|i| sums[i].wrapping_mul(31).wrapping_add(entry[i]));
    }
    (0..DIM).for_each(|i| state[i] = state[i].wrapping_add(gain[i].wrapping_mul(sums[i])));
}

/// The `steps` tokens that follow `token`, computed on the CPU.
pub fn reference(checkpoint: &[Tensor], mut token: u32, steps: usize) -> Outcome<Vec<u32>> {
    let (mut caches, mut tokens) = (vec![Vec::new(); checkpoint.len() / 2], Vec::new());
    for position in 0..steps {
        let mut state = embed(token, position);
        for (weights, cache) in checkpoint.chunks(2).zip(&mut caches) {
            cache.push(linear(weights[0].as_slice()?, &state));
            attend(&mut state, weights[1].as_slice()?, |at| cache[at]);
        }
        token = sample(&state);
        tokens.push(token);
    }
    Ok(tokens)
}
