//! Finds the tensors of a batch that are the same memory, such as a state dict's tied weights.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use peer_dlpack::Tensor;
use peer_dlpack::internal::is_dense;

pub struct Ties(HashMap<u64, usize>);

impl Ties {
    pub fn with_capacity(tensors: usize) -> Self {
        Self(HashMap::with_capacity(tensors))
    }

    /// The index of an earlier source with exactly the elements of `next`. If there is none,
    /// `next` is noted as the one that the caller is about to append.
    pub fn find(&mut self, sources: &[Tensor], next: &Tensor) -> Option<usize> {
        if next.byte_len() == 0 {
            return None;
        }
        // The size is in the key so that a tensor's first row does not hide the tensor.
        let key = next.address() ^ (next.byte_len() as u64).rotate_left(32);
        match self.0.entry(key) {
            Entry::Vacant(entry) => {
                entry.insert(sources.len());
                None
            }
            Entry::Occupied(entry) => Some(*entry.get()).filter(|&it| are_tied(&sources[it], next)),
        }
    }
}

fn are_tied(a: &Tensor, b: &Tensor) -> bool {
    let extent = |it: &Tensor| (it.device(), it.address(), it.dtype(), it.len());
    let same_layout = a.shape() == b.shape() && a.strides() == b.strides();
    extent(a) == extent(b) && (same_layout || is_dense(a) && is_dense(b))
}
