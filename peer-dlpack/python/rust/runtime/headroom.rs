//! Checking for host memory in a long batch. A failed allocation in Rust would abort the process.

use pyo3::prelude::*;
use pyo3::types::PyList;

use super::error::OrRaise;

const CHECK_EVERY: usize = 256;
/// For each tensor of the batch, in the lists that describe it.
const BYTES_EACH: usize = 512;

/// Call it before each of `len` tensors is taken in or handed out, and before lists of them are made.
pub fn ensure_headroom(index: usize, len: usize) -> PyResult<()> {
    let due = if index.is_multiple_of(CHECK_EVERY) {
        len
    } else {
        0
    };
    peer_dlpack::internal::ensure_headroom(due, BYTES_EACH).or_raise()
}

/// The items of any iterable.
pub fn items<'py>(iterable: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let list = match iterable.cast_exact::<PyList>() {
        Ok(list) => list.clone(),
        Err(_) => (iterable.py().get_type::<PyList>().call1((iterable,))?).cast_into()?,
    };
    ensure_headroom(0, list.len())?;
    Ok(list.iter().collect())
}

/// `make` of each of `items`.
pub fn map_all<T, U>(
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    mut make: impl FnMut(T) -> PyResult<U>,
) -> PyResult<Vec<U>> {
    let items = items.into_iter();
    let len = items.len();
    ensure_headroom(0, len)?;
    let mut made = Vec::with_capacity(len);
    for (index, item) in items.enumerate() {
        ensure_headroom(index + 1, len)?;
        made.push(make(item)?);
    }
    Ok(made)
}
