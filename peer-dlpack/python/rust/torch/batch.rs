//! Moves a list of PyTorch tensors to one device, with no bytecode for each.

use std::mem;

use cuda_safe::internal::StreamKind;
use peer_dlpack::internal::is_dense;
use peer_dlpack::{Device, RouteChoice, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::api::detach;
use super::copy::{Streams, import_resolved};
use super::ties::Ties;
use super::{Torch, pipelined_upload};
use crate::args::Choice;
use crate::args::device::gpu_of;
use crate::dlpack::owners::Owners;
use crate::runtime::error::OrRaise;
use crate::runtime::headroom::{self, ensure_headroom, map_all};
use crate::runtime::release;
use crate::runtime::signals::tolerate;

/// The results; the indices of tensors that were left for `Tensor.to`; and the indices of moved
/// tensors that autograd must follow.
type Outcome<'py> = (Bound<'py, PyList>, Vec<usize>, Vec<usize>);

/// Moves `tensors` to the host if `gpu` is -1, and else to that GPU or the current one.
/// `allocate(shape, strides, dtype)` makes a tensor there, once it is current. Autograd follows
/// those of the first `followed` that require grad. With `copies`, a tensor that is already there
/// is copied too.
#[pyfunction]
pub fn torch_move<'py>(
    tensors: &Bound<'py, PyAny>,
    gpu: Option<isize>,
    route: &str,
    allocate: &Bound<'py, PyAny>,
    followed: usize,
    copies: bool,
) -> PyResult<Outcome<'py>> {
    let (py, tensors) = (allocate.py(), headroom::items(tensors)?);
    release::collect(py);
    let (torch, choice) = (Torch::get(py)?, Choice::read(py, route)?);
    let current = (gpu != Some(-1))
        .then(|| torch.current_gpu(py))
        .transpose()?;
    let gpu = gpu.map_or(current, |it| usize::try_from(it).ok());
    let target = gpu.map_or(Device::Cpu, Device::Cuda);
    let mut batch = Batch {
        torch,
        owners: Owners::default(),
        streams: Streams::default(),
        sources: Vec::with_capacity(tensors.len()),
        origins: Vec::with_capacity(tensors.len()),
    };
    let mut ties = (tensors.len() > 1).then(|| Ties::with_capacity(tensors.len()));
    let (mut tied, mut declined, mut tracked) = (Vec::new(), Vec::new(), Vec::new());
    for (index, tensor) in tensors.iter().enumerate() {
        ensure_headroom(index, tensors.len())?;
        let imported = torch.import_beside(tensor, &batch.owners, batch.sources.first());
        let Some(mut source) = tolerate(py, imported)? else {
            declined.push(index);
            continue;
        };
        if source.device() == target && !(copies || choice.forces_copy) {
            continue;
        }
        let flags = torch.flags(tensor)?;
        if flags.has_names()? {
            declined.push(index);
            continue;
        }
        batch.streams.add(source.device(), target);
        let is_followed = index < followed && flags.requires_grad()?;
        if flags.is_lazy()? {
            source = import_resolved(torch, tensor, &batch.owners)?;
        }
        // Autograd would not know that a write to one result changes another.
        if is_followed {
            tracked.push(index);
        } else if let Some(first) = (ties.as_mut()).and_then(|it| it.find(&batch.sources, &source))
        {
            tied.push((index, first, source));
            continue;
        }
        batch.sources.push(source);
        batch.origins.push(index);
    }

    let results = PyList::new(py, &tensors)?;
    if !batch.sources.is_empty() {
        let mut move_all = || batch.move_to(target, &tensors, choice.route, allocate);
        let moved = match gpu.filter(|_| gpu != current) {
            Some(gpu) => torch.on_gpu(py, gpu, move_all),
            None => move_all(),
        }?;
        for (&index, result) in batch.origins.iter().zip(moved) {
            results.set_item(index, result)?;
        }
    }
    for (index, first, source) in tied {
        let first = batch.origins[first];
        let mut result = results.get_item(first)?;
        if !tensors[index].is(&tensors[first]) {
            if is_dense(&source) {
                let layout = layout(py, source.shape(), source.strides())?;
                result = result.call_method1(intern!(py, "as_strided"), layout)?;
            }
            result = with_dtype_of(detach(&result)?, &tensors[index])?;
        }
        results.set_item(index, result)?;
    }
    Ok((results, declined, tracked))
}

struct Batch {
    torch: &'static Torch,
    owners: Owners,
    streams: Streams,
    sources: Vec<Tensor>,
    /// Where each source was in the caller's list.
    origins: Vec<usize>,
}

impl Batch {
    fn move_to<'py>(
        &mut self,
        target: Device,
        tensors: &[Bound<'py, PyAny>],
        route: RouteChoice,
        allocate: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (py, sources) = (allocate.py(), mem::take(&mut self.sources));
        let mut results = Vec::with_capacity(sources.len());
        let mut previous: Option<(Vec<usize>, Vec<isize>, Option<Layout<'py>>)> = None;
        let (mut first, new) = (None, Owners::default());
        let mut destination = |source: &Tensor| {
            let is_alike = |(shape, strides, _): &(Vec<_>, Vec<_>, _)| {
                shape == source.shape() && strides == source.strides()
            };
            let known = match previous.take().filter(is_alike) {
                Some(known) => known,
                None => (
                    source.shape().to_vec(),
                    source.strides().to_vec(),
                    kept_layout(py, source)?,
                ),
            };
            let tensor = &tensors[self.origins[results.len()]];
            let result = match &previous.insert(known).2 {
                Some((shape, strides)) => {
                    allocate.call1((shape, strides, tensor.getattr(intern!(py, "dtype"))?))?
                }
                None => self.torch.empty_like(tensor, target, tensor)?,
            };
            let imported = self.torch.import_beside(&result, &new, first.as_ref())?;
            // SAFETY: no move or slice goes through this alias.
            first.get_or_insert_with(|| unsafe { imported.alias() });
            results.push(result);
            Ok(imported)
        };
        let is_long_upload = sources.len() >= pipelined_upload::FEWEST_TENSORS
            && sources.iter().all(|source| source.device() == Device::Cpu);
        let gpu = gpu_of(target).filter(|_| is_long_upload);
        let current = gpu
            .map(|gpu| self.torch.borrow_current(py, gpu))
            .transpose()?;
        // Only one thread at a time may use a per-thread stream or a green context.
        if let Some(current) = current
            && current.stream_info().kind != StreamKind::PerThread
            && !current.stream_info().has_foreign_context
            && !current.is_capturing().or_raise()?
        {
            pipelined_upload::upload(py, sources, &current, destination)?;
        } else {
            let mut destinations = map_all(&sources, &mut destination)?;
            (self.streams).copy(py, route, &self.owners, (&mut destinations, &sources))?;
            // The results were allocated on the current stream, which waits for the move. In a
            // capture they are the graph's own memory.
            new.replace_tensors(py, |_| Ok(None))?;
            new.forget_moves_if_empty(destinations.first());
            self.owners.forget_moves_if_empty(sources.first());
        }
        Ok(results)
    }
}

type Layout<'py> = (Bound<'py, PyTuple>, Bound<'py, PyTuple>);

fn layout<'py>(py: Python<'py>, shape: &[usize], strides: &[isize]) -> PyResult<Layout<'py>> {
    Ok((PyTuple::new(py, shape)?, PyTuple::new(py, strides)?))
}

/// The layout of `source`, if its result is sure to have the same. For any other, PyTorch is asked:
/// DLPack need not report the strides of short axes as they are.
fn kept_layout<'py>(py: Python<'py>, source: &Tensor) -> PyResult<Option<Layout<'py>>> {
    let is_kept = is_dense(source) && source.shape().iter().all(|&size| size > 1);
    is_kept
        .then(|| layout(py, source.shape(), source.strides()))
        .transpose()
}

/// DLPack calls several of PyTorch's narrow integer types uint8 or int8.
fn with_dtype_of<'py>(
    result: Bound<'py, PyAny>,
    original: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let name = intern!(result.py(), "dtype");
    let dtype = original.getattr(name)?;
    if result.getattr(name)?.is(&dtype) {
        return Ok(result);
    }
    result.call_method1("view", (dtype,))
}
