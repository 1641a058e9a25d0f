//! What particular libraries' capsules get wrong or cannot say.

use peer_dlpack::ffi::DLTensor;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::runtime::signals::tolerate;

/// Whether the producer's library holds its memory immutable, though the capsule may not say so.
pub fn is_immutable(producer: &Bound<'_, PyAny>, is_legacy: bool) -> PyResult<bool> {
    if comes_from(producer, &["jax", "jaxlib", "pyarrow", "tensorflow"]) {
        return Ok(true);
    }
    if !is_legacy {
        return Ok(false);
    }
    // A legacy capsule has no flags, but each of the older protocols has one.
    let py = producer.py();
    for name in [
        intern!(py, "__cuda_array_interface__"),
        intern!(py, "__array_interface__"),
    ] {
        let flag = || {
            producer
                .getattr(name)?
                .get_item("data")?
                .get_item(1)?
                .is_truthy()
        };
        if let Some(is_read_only) = tolerate(py, flag())? {
            return Ok(is_read_only);
        }
    }
    let flag = || {
        PyMemoryView::from(producer)?
            .getattr("readonly")?
            .is_truthy()
    };
    Ok(tolerate(py, flag())?.unwrap_or(false))
}

/// The true strides, if `producer` is CuPy and got them wrong: it divides a negative byte stride
/// by the item size as an unsigned number, so a float32 stride of -3 arrives as 2^62 - 3.
///
/// # Safety
///
/// The strides must be null or point to `ndim` values.
pub unsafe fn repaired_strides(producer: &Bound<'_, PyAny>, tensor: &DLTensor) -> Option<Vec<i64>> {
    /// CuPy's own limit.
    const MOST_AXES: usize = 64;
    let item_size = i128::from(tensor.dtype.bits) * i128::from(tensor.dtype.lanes) / 8;
    let rank = usize::try_from(tensor.ndim).ok()?;
    if item_size < 2 || rank > MOST_AXES || tensor.strides.is_null() {
        return None;
    }
    let wrap = (1 << 64) / item_size;
    let is_wrapped = |stride: i64| (wrap / 2..wrap).contains(&stride.into());
    // SAFETY: the caller's promise.
    let strides = (0..rank).map(|axis| unsafe { tensor.strides.add(axis).read_unaligned() });
    if !strides.clone().any(is_wrapped) || !comes_from(producer, &["cupy"]) {
        return None;
    }
    let repair = |stride| match is_wrapped(stride) {
        true => (i128::from(stride) - wrap) as i64,
        false => stride,
    };
    Some(strides.map(repair).collect())
}

/// Whether one of `packages` defines the object's class or a base of it.
fn comes_from(object: &Bound<'_, PyAny>, packages: &[&str]) -> bool {
    object.get_type().mro().iter().any(|class| {
        let module = class.getattr(intern!(class.py(), "__module__"));
        module
            .and_then(|module| module.extract::<String>())
            .is_ok_and(|module| {
                module
                    .split('.')
                    .next()
                    .is_some_and(|it| packages.contains(&it))
            })
    })
}
