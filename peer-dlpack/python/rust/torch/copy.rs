//! Copies between existing PyTorch tensors, ordered as `Tensor.copy_` is.

use peer_dlpack::{Device, RouteChoice, Tensor};
use pyo3::prelude::*;

use super::api::detach;
use super::{Torch, release_in_stream_order};
use crate::Few;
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
    gpus: Few<usize>,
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

    /// Copies PyTorch's tensors. `owners` holds the sources, and may hold the destinations.
    pub fn copy(
        &self,
        py: Python<'_>,
        route: RouteChoice,
        owners: &Owners,
        (dsts, srcs): (&mut [Tensor], &[Tensor]),
    ) -> PyResult<()> {
        let order = self.order(py)?;
        // A graph runs nothing until it is replayed, so there is nothing to wait for.
        let blocks = self.blocks && !order.streams.is_captured();
        let result = order.run(py, route, blocks, |mover, options| {
            mover.copy_many(dsts, srcs, options)
        });
        // A detached tensor holds the memory even if `tensor.data` is assigned to.
        match result {
            _ if blocks => {}
            Ok(()) => release_in_stream_order(py, owners, &order, detach)?,
            Err(_) => owners.replace_tensors(py, |it| detach(it).map(Some))?,
        }
        result
    }
}

/// New memory that holds the values of a conjugated or negated tensor.
pub fn import_resolved(
    torch: &Torch,
    tensor: &Bound<'_, PyAny>,
    owners: &Owners,
) -> PyResult<Tensor> {
    let resolved = detach(tensor)?.call_method0("resolve_conj")?;
    torch.import(&resolved.call_method0("resolve_neg")?, owners)
}

/// Copies each of `srcs` into its partner, and returns the indices of the pairs that it leaves
/// to PyTorch. With `records`, those include the ones that autograd must see. `check` is called
/// with each of those pairs before anything is written.
#[pyfunction]
pub fn torch_copy<'py>(
    py: Python<'py>,
    dsts: &Bound<'py, PyAny>,
    srcs: &Bound<'py, PyAny>,
    route: &str,
    records: bool,
    check: &Bound<'py, PyAny>,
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
        let import = |it, sibling| tolerate(py, torch.import_beside(it, &owners, sibling));
        let (Some(destination), Some(mut source)) = (
            import(dst, destinations.first())?,
            import(src, sources.first())?,
        ) else {
            declined.push(index);
            continue;
        };
        let (to, from) = (torch.flags(dst)?, torch.flags(src)?);
        // The mover refuses the dtypes that it can tell apart.
        if records && (to.requires_grad()? || from.requires_grad()?)
            || to.is_lazy()?
            || destination.dtype() == source.dtype() && !to.has_dtype_of(&from)?
        {
            declined.push(index);
            continue;
        }
        if from.is_lazy()? {
            source = import_resolved(torch, src, &owners)?;
        }
        streams.add(source.device(), destination.device());
        sources.push(source);
        destinations.push(destination);
    }
    for &index in &declined {
        check.call1((&dsts[index], &srcs[index]))?;
    }
    streams.copy(py, choice.route, &owners, (&mut destinations, &sources))?;
    owners.forget_moves_if_empty(destinations.first().into_iter().chain(sources.first()));
    Ok(declined)
}
