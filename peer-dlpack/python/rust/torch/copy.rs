//! Copies between existing PyTorch tensors, ordered as `Tensor.copy_` is.

use peer_dlpack::{Device, Mover, Options, RouteChoice, Tensor};
use pyo3::intern;
use pyo3::prelude::*;

use super::api::{detach, requires_grad};
use super::{Torch, release_in_stream_order};
use crate::args::Choice;
use crate::args::device::gpu_of;
use crate::dlpack::order::Order;
use crate::dlpack::owners::Owners;
use crate::runtime::error::OrRaise;
use crate::runtime::headroom::{self, ensure_headroom};
use crate::runtime::release;
use crate::runtime::signals::tolerate;

/// The GPUs whose current streams a batch is ordered on.
#[derive(Default)]
pub struct Streams {
    gpus: Vec<usize>,
    /// The caller may touch host memory as soon as the call returns, pinned or not.
    blocks: bool,
}

impl Streams {
    pub fn add(&mut self, src: Device, dst: Device) {
        for device in [src, dst] {
            match gpu_of(device) {
                Some(gpu) if self.gpus.contains(&gpu) => {}
                Some(gpu) => self.gpus.push(gpu),
                None => self.blocks = true,
            }
        }
    }

    pub fn order(&self, py: Python<'_>) -> PyResult<Order> {
        let (torch, mut order) = (Torch::get(py)?, Order::empty()?);
        for &gpu in &self.gpus {
            let current = torch.borrow_current(py, gpu)?;
            order.streams.add_caller(current).or_raise()?;
        }
        Ok(order)
    }

    /// Runs a move of the tensors that `owners` holds.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        route: RouteChoice,
        owners: &Owners,
        work: impl FnOnce(&Mover, &Options<'_>) -> peer_dlpack::Result<T> + Send,
    ) -> PyResult<T> {
        let order = self.order(py)?;
        // A graph runs nothing until it is replayed, so there is nothing to wait for.
        let blocks = self.blocks && !order.streams.is_captured();
        let result = order.run(py, route, blocks, work);
        // A detached tensor holds the memory even if `tensor.data` is assigned to.
        match result {
            _ if blocks => {}
            Ok(_) => release_in_stream_order(py, owners, &order, detach)?,
            Err(_) => owners.replace_tensors(py, |it| detach(it).map(Some))?,
        }
        result
    }
}

/// Memory that holds the values of `tensor`, whose own is `memory`.
pub fn import_values(
    torch: &Torch,
    tensor: &Bound<'_, PyAny>,
    memory: Tensor,
    owners: &Owners,
) -> PyResult<Tensor> {
    if !torch.is_lazy(tensor, &memory)? {
        return Ok(memory);
    }
    let resolved = detach(tensor)?.call_method0("resolve_conj")?;
    torch.import(&resolved.call_method0("resolve_neg")?, owners)
}

/// Copies each of `srcs` into its partner, and returns the indices of the pairs that it leaves
/// to PyTorch. With `records`, those include the ones that autograd must see.
#[pyfunction]
pub fn torch_copy<'py>(
    py: Python<'py>,
    dsts: &Bound<'py, PyAny>,
    srcs: &Bound<'py, PyAny>,
    route: &str,
    records: bool,
) -> PyResult<Vec<usize>> {
    release::collect(py);
    let (torch, choice) = (Torch::get(py)?, Choice::read(py, route)?);
    let (dsts, srcs) = (headroom::items(dsts)?, headroom::items(srcs)?);
    let (owners, mut streams) = (Owners::default(), Streams::default());
    let mut destinations = Vec::with_capacity(dsts.len());
    let mut sources = Vec::with_capacity(dsts.len());
    let mut declined = Vec::new();
    for (index, (dst, src)) in dsts.iter().zip(&srcs).enumerate() {
        ensure_headroom(index, dsts.len())?;
        torch.ensure_tensor(dst).and(torch.ensure_tensor(src))?;
        if records && (requires_grad(dst)? || requires_grad(src)?) {
            declined.push(index);
            continue;
        }
        let import = |tensor| tolerate(py, torch.import(tensor, &owners));
        match (import(dst)?, import(src)?) {
            (Some(destination), Some(source))
                if !torch.is_lazy(dst, &destination)?
                    && !differ_unseen(torch, [dst, src], &source)? =>
            {
                streams.add(source.device(), destination.device());
                sources.push(import_values(torch, src, source, &owners)?);
                destinations.push(destination);
            }
            _ => declined.push(index),
        }
    }
    streams.run(py, choice.route, &owners, |mover, options| {
        mover.copy_many(&mut destinations, &sources, options)
    })?;
    Ok(declined)
}

/// Whether the dtypes differ in a way that the mover cannot see.
fn differ_unseen(
    torch: &Torch,
    [dst, src]: [&Bound<'_, PyAny>; 2],
    memory: &Tensor,
) -> PyResult<bool> {
    let name = intern!(dst.py(), "dtype");
    let is_misnamed = torch.is_sub_byte(dst, memory)? || torch.is_sub_byte(src, memory)?;
    Ok(is_misnamed && !dst.getattr(name)?.is(src.getattr(name)?))
}
