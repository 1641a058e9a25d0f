//! Keeps other libraries' memory alive, and lets go of it only while the interpreter lives.

use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use cuda_safe::internal::lock;
use peer_dlpack::Tensor;
use peer_dlpack::internal::forget_moves;
use pyo3::prelude::*;

use crate::dlpack::capsule::Managed;
use crate::runtime::interpreter::{self, shielded};

/// The owner of every tensor that one call imported.
///
/// The tensors go together because most deleters take the GIL, for which a background thread waits
/// 5 ms each time if Python is busy.
#[derive(Clone, Default)]
pub struct Owners(Arc<Shared>);

#[derive(Default)]
struct Shared(Mutex<Held>);

#[derive(Default)]
struct Held {
    managed: Vec<Managed>,
    tensors: Vec<Py<PyAny>>,
    /// The caller's capsule, which gets its tensor back unless the call succeeds.
    capsule: Option<Py<PyAny>>,
}

impl Owners {
    pub fn managed(&self, managed: Managed) {
        lock(&self.0.0).managed.push(managed);
    }

    /// Holds a PyTorch tensor.
    pub fn tensor(&self, tensor: Bound<'_, PyAny>) {
        lock(&self.0.0).tensors.push(tensor.unbind());
    }

    pub fn holds_tensors(&self) -> bool {
        !lock(&self.0.0).tensors.is_empty()
    }

    /// Holds what `replace` gives for each PyTorch tensor instead, until it fails.
    pub fn replace_tensors<'py>(
        &self,
        py: Python<'py>,
        mut replace: impl FnMut(&Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>>,
    ) -> PyResult<()> {
        // `replace` runs Python code, so the lock is not held meanwhile.
        let (mut tensors, mut outcome) = (mem::take(&mut lock(&self.0.0).tensors), Ok(()));
        tensors.retain_mut(
            |held| match outcome.is_ok().then(|| replace(held.bind(py))) {
                Some(Ok(other)) => other.map(|other| *held = other.unbind()).is_some(),
                Some(Err(error)) => {
                    outcome = Err(error);
                    true
                }
                None => true,
            },
        );
        lock(&self.0.0).tensors = tensors;
        outcome
    }

    /// Once it holds nothing, spares `tensors` the release queue. They must be PyTorch's, imported
    /// into this for one move that is now queued.
    pub fn forget_moves_if_empty<'t>(&self, tensors: impl IntoIterator<Item = &'t Tensor>) {
        if !self.holds_tensors() {
            // SAFETY: a tensor is let go only if PyTorch's streams and allocator follow the move.
            (tensors.into_iter()).for_each(|it| unsafe { forget_moves(it) });
        }
    }

    /// Sets or clears the capsule that the one managed tensor goes back to.
    pub fn return_to(&self, capsule: Option<Bound<'_, PyAny>>) {
        lock(&self.0.0).capsule = capsule.map(Bound::unbind);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let held = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if held.managed.is_empty() && held.tensors.is_empty() {
            return;
        }
        interpreter::attach(|py| {
            let mut held = mem::take(held);
            shielded(py, move || {
                if let Some(capsule) = held.capsule.take() {
                    held.managed
                        .drain(..)
                        .for_each(|it| it.give_back(capsule.bind(py)));
                }
                drop(held);
            });
        });
        // Anything left was refused by an interpreter that is exiting.
        mem::forget(mem::take(held));
    }
}
