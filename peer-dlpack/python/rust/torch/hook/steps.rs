//! Carrying out a copy that we take: one move, with PyTorch's casts and broadcasts around it.

use peer_dlpack::internal::{Cast, SMALLEST_TAKEN, Steps, upload_narrowed};
use peer_dlpack::{Device, Mover, Options, RouteChoice, Tensor};
use pyo3::intern;
use pyo3::prelude::*;

use crate::args::device::gpu_of;
use crate::dlpack::owners::Owners;
use crate::runtime::interpreter::released;
use crate::torch::Torch;
use crate::torch::copy::Streams;

/// A PyTorch tensor and its memory.
type Side<'a, 'py> = (&'a Bound<'py, PyAny>, Tensor);

/// One call of `copy_`.
pub struct Copier {
    torch: &'static Torch,
    owners: Owners,
    non_blocking: bool,
    pub route: RouteChoice,
}

impl Copier {
    pub fn new(torch: &'static Torch, non_blocking: bool) -> Self {
        Self {
            torch,
            owners: Owners::default(),
            non_blocking,
            route: RouteChoice::Auto,
        }
    }

    /// The memory of any tensor that has reached a kernel, where a subclass means no more than that.
    pub fn import(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.torch.import_memory(tensor, &self.owners)
    }

    /// False if PyTorch must make the copy again, to give its own bits to a NaN.
    pub fn copy<'py>(
        &self,
        (dst, to): Side<'_, 'py>,
        (src, from): Side<'_, 'py>,
    ) -> PyResult<bool> {
        let (py, devices) = (dst.py(), [to.device(), from.device()]);
        let is_download = to.device() == Device::Cpu;
        let compact = without_repeats(src, &from)?;
        let (src, from) = match &compact {
            Some(compact) if to.shape() == from.shape() => (compact, self.import(compact)?),
            _ => (src, from),
        };
        let steps = Steps::new(&to, &from, self.non_blocking);
        let wider = if to.dtype().bits() > from.dtype().bits() {
            dst
        } else {
            src
        };
        let leader = if is_download { dst } else { src };
        let typed = if steps.cast == Cast::After { src } else { dst };
        let temporary = |device| self.torch.empty_like(leader, device, typed);

        let packed = steps
            .packs
            .then(|| copy_by_torch(&temporary(from.device())?, src, false));
        let (packed, landing) = (
            packed.transpose()?,
            steps.unpacks.then(|| temporary(to.device())).transpose()?,
        );
        let side = |temporary: &Option<Bound<'py, PyAny>>, memory| {
            temporary.as_ref().map_or(Ok(memory), |it| self.import(it))
        };
        let (mut to, from) = (side(&landing, to)?, side(&packed, from)?);
        if steps.cast == Cast::InRing {
            if !self.run(py, devices, |mover, options| {
                upload_narrowed(mover, &mut to, &from, options)
            })? {
                return Ok(false);
            }
        } else if devices.contains(&Device::Cpu) && from.byte_len() < SMALLEST_TAKEN {
            let (dst, src) = (
                landing.as_ref().unwrap_or(dst),
                packed.as_ref().unwrap_or(src),
            );
            copy_by_torch(dst, src, self.non_blocking)?;
        } else {
            self.run(py, devices, |mover, options| {
                mover.copy(&mut to, &from, options)
            })?;
        }
        if let Some(landing) = &landing {
            copy_by_torch(dst, landing, false)?;
            if let (Some(gpu), true) = (gpu_of(devices[0]), self.blocks(devices)) {
                let current = self.torch.borrow_current(py, gpu)?;
                released(py, |_| {
                    Ok(current
                        .device()
                        .cuda()
                        .beside_captures(|| current.synchronize())?)
                })?;
            }
        }
        Ok(!(steps.must_have_no_nan && has_nan(wider)?))
    }

    /// As in PyTorch, a copy between two GPUs never does.
    fn blocks(&self, devices: [Device; 2]) -> bool {
        !self.non_blocking && devices.contains(&Device::Cpu)
    }

    /// Runs a move between the current streams of its GPUs. As in PyTorch's own copy, no signal
    /// handler runs meanwhile, and no allocator is told: those streams wait for the move.
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        devices @ [to, from]: [Device; 2],
        work: impl FnOnce(&Mover, &Options<'_>) -> peer_dlpack::Result<T> + Send,
    ) -> PyResult<T> {
        let mut streams = Streams::default();
        streams.add(from, to);
        let order = streams.order(py)?.uninterruptible();
        let result = order.run(py, self.route, self.blocks(devices), work)?;
        self.owners.replace_tensors(py, |_| Ok(None))?;
        if let (Device::Cpu, Device::Cuda(gpu)) | (Device::Cuda(gpu), Device::Cpu) = (to, from) {
            self.torch.bind_context(py, gpu)?;
        }
        Ok(result)
    }
}

/// An expanded tensor with each repeated axis cut to one element, so that less crosses the link.
fn without_repeats<'py>(
    tensor: &Bound<'py, PyAny>,
    memory: &Tensor,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let axes = || memory.shape().iter().zip(memory.strides());
    if !axes().any(|(&size, &stride)| size > 1 && stride == 0) {
        return Ok(None);
    }
    let shape: Vec<_> = axes()
        .map(|(&size, &stride)| if stride == 0 { 1 } else { size })
        .collect();
    let name = intern!(tensor.py(), "as_strided");
    tensor
        .call_method1(name, (shape, memory.strides()))
        .map(Some)
}

fn copy_by_torch<'py>(
    dst: &Bound<'py, PyAny>,
    src: &Bound<'py, PyAny>,
    non_blocking: bool,
) -> PyResult<Bound<'py, PyAny>> {
    dst.call_method1(intern!(dst.py(), "copy_"), (src, non_blocking))
}

/// The largest element is a NaN if any is, and finding it takes no memory.
fn has_nan(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    // Not `bool()`, of which `torch.jit.trace` would warn.
    ["amax", "isnan", "is_nonzero"]
        .iter()
        .try_fold(tensor.clone(), |it, name| it.call_method0(name))?
        .is_truthy()
}
