//! Single moves so small that `Tensor.to` is as fast as anything.

use std::slice;

use peer_dlpack::ffi::{DEVICE_CPU, DEVICE_CUDA, DLTensor};
use peer_dlpack::internal::SMALLEST_TAKEN;
use pyo3::prelude::*;

use super::Torch;
use crate::args::{Choice, stream};
use crate::runtime::error::OrRaise;
use crate::runtime::release;
use crate::runtime::signals::tolerate;

/// Whether `x` is a small plain tensor that goes between the host and a GPU. `gpu` is the target's
/// ordinal, -1 for the host, None for the current GPU, or lower for any other device.
#[pyfunction]
pub fn torch_is_small_host_move(
    x: &Bound<'_, PyAny>,
    gpu: Option<isize>,
    route: &str,
) -> PyResult<bool> {
    let py = x.py();
    let torch = Torch::get(py)?;
    Choice::read(py, route)?;
    release::collect(py);
    if !torch.is_plain(x) {
        return Ok(false);
    }
    let small = torch.describe(x, |it| Ok(is_small(it).then_some(it.device)));
    let Some(Some(home)) = tolerate(py, small)? else {
        return Ok(false);
    };
    let gpu = match (home.device_type, gpu) {
        (DEVICE_CUDA, Some(-1)) => home.device_id as usize,
        (DEVICE_CPU, Some(gpu @ 0..)) => gpu as usize,
        (DEVICE_CPU, None) => torch.current_gpu(py)?,
        _ => return Ok(false),
    };
    // `Tensor.to` waits for its copy, which would invalidate a capture.
    let current = torch.current_stream(py, gpu)?;
    Ok(current.is_default()
        || !stream::borrow(py, gpu, current)?
            .is_capturing()
            .or_raise()?)
}

fn is_small(tensor: &DLTensor) -> bool {
    let shape: &[i64] = match usize::try_from(tensor.ndim) {
        // SAFETY: PyTorch's descriptor has that many sizes.
        Ok(rank @ 1..) => unsafe { slice::from_raw_parts(tensor.shape, rank) },
        _ => &[],
    };
    let bits = i64::from(tensor.dtype.bits) * i64::from(tensor.dtype.lanes);
    let bits = shape
        .iter()
        .fold(bits, |bits, &size| bits.saturating_mul(size));
    bits / 8 < SMALLEST_TAKEN as i64
}
