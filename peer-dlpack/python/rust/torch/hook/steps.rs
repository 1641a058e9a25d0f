//! Carrying out a copy that we take: one move, with PyTorch's casts and broadcasts around it.

use peer_dlpack::internal::{Cast, SMALLEST_TAKEN, Steps, upload_narrowed};
use peer_dlpack::{Device, RouteChoice, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::args::device::gpu_of;
use crate::dlpack::owners::Owners;
use crate::runtime::interpreter::released;
use crate::torch::Torch;
use crate::torch::copy::Streams;

/// One call of `copy_`. Every pair here has the destination first.
pub struct Copier {
    pub torch: &'static Torch,
    pub owners: Owners,
    pub devices: [Device; 2],
    pub non_blocking: bool,
    pub route: RouteChoice,
}

impl Copier {
    /// Copies between plain tensors, given their memory. False if PyTorch must make the copy: for
    /// what DLPack cannot say of a tensor, or to give a NaN its own bits.
    pub fn copy<'py>(
        &self,
        [dst, src]: [&Bound<'py, PyAny>; 2],
        [to, from]: [Tensor; 2],
    ) -> PyResult<bool> {
        for (tensor, memory) in [(dst, &to), (src, &from)] {
            let flags = self.torch.flags(tensor)?;
            if flags.is_lazy()? || flags.has_names()? || self.torch.is_sub_byte(tensor, memory)? {
                return Ok(false);
            }
        }
        if to.shape() == from.shape()
            && let Some(compact) = self.without_repeats(src, &from)?
        {
            return self.copy([dst, &compact], [to, self.import(&compact)?]);
        }
        let steps = Steps::new(&to, &from, self.non_blocking);
        let leader = if to.device() == Device::Cpu { dst } else { src };
        let typed = if steps.cast == Cast::After { src } else { dst };
        let temporary = |device| self.torch.empty_like(leader, device, typed);
        let sent = match steps.packs {
            true => self.by_torch(&temporary(from.device())?, src, false)?,
            false => src.clone(),
        };
        let received = match steps.unpacks {
            true => temporary(to.device())?,
            false => dst.clone(),
        };
        if !self.cross_link([&received, &sent], steps.cast)? {
            return Ok(false);
        }
        if steps.unpacks {
            self.by_torch(dst, &received, false)?;
            self.wait_if_blocking(dst.py())?;
        }
        let widens = to.dtype().bits() > from.dtype().bits();
        Ok(!(steps.must_have_no_nan && self.has_nan(if widens { dst } else { src })?))
    }

    fn import(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.torch.import(tensor, &self.owners)
    }

    /// Moves between the current streams of the GPUs. False if it rounded an ambiguous value.
    ///
    /// As in PyTorch's own copy, no signal handler runs meanwhile, and no allocator is told: those
    /// streams wait for the move.
    fn cross_link<'py>(&self, [dst, src]: [&Bound<'py, PyAny>; 2], cast: Cast) -> PyResult<bool> {
        let (py, mut to, from) = (dst.py(), self.import(dst)?, self.import(src)?);
        if self.involves_host() && from.byte_len() < SMALLEST_TAKEN && cast != Cast::InRing {
            return self.by_torch(dst, src, self.non_blocking).map(|_| true);
        }
        let mut streams = Streams::default();
        streams.add(from.device(), to.device());
        let blocks = self.involves_host() && !self.non_blocking;
        let order = streams.order(py)?.uninterruptible();
        let is_exact = order.run(py, self.route, blocks, |mover, options| match cast {
            Cast::InRing => upload_narrowed(mover, &mut to, &from, options),
            _ => mover.copy(&mut to, &from, options).map(|()| true),
        })?;
        self.owners.replace_tensors(py, |_| Ok(None))?;
        self.owners.forget_moves_if_empty([&to, &from]);
        (self.devices.into_iter().filter_map(gpu_of))
            .try_for_each(|gpu| self.torch.bind_context(py, gpu))?;
        Ok(is_exact)
    }

    fn involves_host(&self) -> bool {
        self.devices.contains(&Device::Cpu)
    }

    /// A blocking upload is over on return, its last step on the GPU included.
    fn wait_if_blocking(&self, py: Python<'_>) -> PyResult<()> {
        let ([Device::Cuda(gpu), Device::Cpu], false) = (self.devices, self.non_blocking) else {
            return Ok(());
        };
        let current = self.torch.borrow_current(py, gpu)?;
        let cuda = current.device().cuda();
        released(py, |_| Ok(cuda.beside_captures(|| current.synchronize())?))
    }

    /// An expanded tensor with each repeated axis cut to one element, so that less crosses the link.
    fn without_repeats<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        memory: &Tensor,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let axes = memory.shape().iter().zip(memory.strides());
        let shape: Vec<_> = axes
            .map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size })
            .collect();
        if shape == memory.shape() {
            return Ok(None);
        }
        let as_strided = self.torch.method(intern!(tensor.py(), "as_strided"))?;
        as_strided
            .call1((tensor, shape, memory.strides()))
            .map(Some)
    }

    fn by_torch<'py>(
        &self,
        dst: &Bound<'py, PyAny>,
        src: &Bound<'py, PyAny>,
        non_blocking: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        (self.torch.method(intern!(dst.py(), "copy_"))?).call1((dst, src, non_blocking))
    }

    /// Copies between GPUs by PyTorch's own copies to and from the host.
    pub fn through_host<'py>(&self, [dst, src]: [&Bound<'py, PyAny>; 2]) -> PyResult<()> {
        let on_host = self.torch.method(intern!(src.py(), "cpu"))?.call1((src,))?;
        // A non-blocking copy casts on the GPU, as one between GPUs does.
        self.by_torch(dst, &on_host, true).map(drop)
    }

    /// The largest element is a NaN if any is, and finding it takes no memory.
    fn has_nan(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let apply = |it, name| {
            self.torch
                .method(&PyString::new(tensor.py(), name))?
                .call1((it,))
        };
        // Not `bool()`, of which `torch.jit.trace` would warn.
        (["amax", "isnan", "is_nonzero"]
            .into_iter()
            .try_fold(tensor.clone(), apply)?)
        .is_truthy()
    }
}
