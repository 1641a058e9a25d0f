//! Importing from whatever speaks DLPack, after the work that it has queued.
//!
//! A producer orders its work only for memory that it calls a GPU's, and only when it is given a
//! stream. For pinned memory and for a bare capsule, we follow the streams where such work may be.

use cuda_safe::RawStream;
use peer_dlpack::{Device, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyTuple};

use crate::api::tensor::PyTensor;
use crate::args::device::{self, gpu_of};
use crate::args::stream;
use crate::dlpack::capsule::Managed;
use crate::dlpack::order::{Order, Users};
use crate::dlpack::owners::Owners;
use crate::dlpack::protocol::{self, Imported, Need};
use crate::dlpack::quirks;
use crate::runtime::error::{OrRaise, type_name};
use crate::runtime::headroom::{self, map_all};
use crate::runtime::signals::tolerate;
use crate::torch::Torch;

pub struct Producer<'py> {
    object: Bound<'py, PyAny>,
    kind: Kind<'py>,
    pub device: Device,
}

enum Kind<'py> {
    Ours(Bound<'py, PyTensor>),
    Torch(&'static Torch),
    Protocol,
    /// A bare capsule, or the export of a producer that names no device, and what owns it.
    Capsule(Box<Imported>, Owners),
}

impl<'py> Producer<'py> {
    pub fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let (kind, device) = classify(&object)?;
        Ok(Self {
            object,
            kind,
            device,
        })
    }

    /// The producers of a tensor, or of a list or tuple of them, and whether it is the latter.
    pub fn one_or_list(object: Bound<'py, PyAny>) -> PyResult<(Vec<Self>, bool)> {
        let is_list = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
        let objects = match is_list {
            true => headroom::items(&object)?,
            false => vec![object],
        };
        Ok((map_all(objects, Self::new)?, is_list))
    }

    /// Notes that the call has succeeded. Until then a bare capsule is only borrowed.
    pub fn consume(&self) {
        if let Kind::Capsule(_, owners) = &self.kind {
            owners.return_to(None);
        }
    }

    /// The tensor to read, kept alive by `owners`, with `order` set to follow the producer's work.
    pub fn source(&self, order: &mut Order, owners: &Owners) -> PyResult<Tensor> {
        Ok(self.for_move(order, owners, Need::Values)?.0)
    }

    /// As [`source`](Self::source), for a tensor to write.
    pub fn destination(&self, order: &mut Order, owners: &Owners) -> PyResult<Tensor> {
        let refusal = || {
            PyBufferError::new_err(format!(
                "dst is read-only, as the arrays of JAX, TensorFlow and PyArrow are: it is a {}; \
                 use `to` for a new tensor",
                type_name(&self.object)
            ))
        };
        // Before the export, which such a library may refuse for another reason.
        if self.is_immutable(false)? {
            return Err(refusal());
        }
        match self.for_move(order, owners, Need::Memory)? {
            (_, true) if self.is_immutable(true)? => Err(refusal()),
            (tensor, _) => Ok(tensor),
        }
    }

    /// The same memory, as a tensor that remembers what its consumers must wait for.
    pub fn view(&self, order: &mut Order, need: Need) -> PyResult<Bound<'py, PyTensor>> {
        let py = self.object.py();
        let view = match &self.kind {
            Kind::Ours(tensor) => tensor.clone(),
            _ => Bound::new(py, self.new_view(order, need)?)?,
        };
        order.place_default_stream(py, &view.get().inner)?;
        for caller in order.streams.callers() {
            view.get().order_before(py, caller)?;
        }
        Ok(view)
    }

    fn new_view(&self, order: &mut Order, need: Need) -> PyResult<PyTensor> {
        let py = self.object.py();
        let (tensor, is_legacy) = self.import(order, &Owners::default(), need)?;
        let view = PyTensor::view(tensor, self.is_immutable(is_legacy)?);
        match (&self.kind, gpu_of(self.device)) {
            (Kind::Torch(torch), Some(gpu)) => view.follow(&*torch.borrow_current(py, gpu)?)?,
            (Kind::Protocol, Some(gpu)) => view.follow(order.stream_on(py, gpu)?)?,
            _ => view.follow_busy(py, order, self.users())?,
        }
        Ok(view)
    }

    /// As [`import`](Self::import), with `order` set to follow all of the producer's work.
    fn for_move(&self, order: &mut Order, owners: &Owners, need: Need) -> PyResult<(Tensor, bool)> {
        let py = self.object.py();
        let imported = self.import(order, owners, need)?;
        order.place_default_stream(py, &imported.0)?;
        match (&self.kind, gpu_of(self.device)) {
            (Kind::Ours(tensor), _) => tensor.get().follow_users(py, order)?,
            (Kind::Torch(torch), Some(gpu)) => order.follow(torch.borrow_current(py, gpu)?)?,
            (Kind::Protocol, Some(_)) => {}
            _ => order.follow_users(py, &imported.0, self.users())?,
        }
        Ok(imported)
    }

    fn users(&self) -> Users {
        match self.kind {
            Kind::Torch(_) => Users::Frameworks,
            _ => Users::Anyone,
        }
    }

    fn is_immutable(&self, is_legacy: bool) -> PyResult<bool> {
        match &self.kind {
            Kind::Ours(tensor) => Ok(tensor.get().is_immutable),
            Kind::Torch(_) => Ok(false),
            _ => quirks::is_immutable(&self.object, is_legacy),
        }
    }

    /// The tensor, and whether it came in a legacy capsule.
    fn import(&self, order: &mut Order, owners: &Owners, need: Need) -> PyResult<(Tensor, bool)> {
        let exported = |tensor| Ok((tensor, false));
        let fresh;
        let imported = match &self.kind {
            Kind::Ours(tensor) => return exported(tensor.get().memory()),
            Kind::Torch(torch) => return exported(torch.import_storage(&self.object, owners)?),
            Kind::Capsule(imported, _) => imported,
            Kind::Protocol => {
                fresh = protocol::import(&self.object, owners, || self.export(order, need))?;
                &fresh
            }
        };
        if imported.tensor.device() != self.device {
            return Err(PyBufferError::new_err(format!(
                "__dlpack_device__ says {}, but the device in the capsule is {}",
                self.device,
                imported.tensor.device()
            )));
        }
        if need == Need::Memory && imported.is_copy {
            return Err(PyBufferError::new_err(format!(
                "{} exported a copy, so writes would not reach it",
                type_name(&self.object)
            )));
        }
        // SAFETY: no slice of the memory is ever made here, and moves on aliases are ordered.
        Ok((unsafe { imported.tensor.alias() }, imported.is_legacy))
    }

    /// The producer's export, which for GPU memory it orders `order` behind.
    fn export(&self, order: &mut Order, need: Need) -> PyResult<Managed> {
        let py = self.object.py();
        let Some(gpu) = gpu_of(self.device) else {
            return Ok(protocol::export(&self.object, None, need)?.0);
        };
        let raw = order.stream_on(py, gpu)?.as_raw();
        // With another GPU current PyTorch refuses, and CuPy orders against that GPU's stream. A
        // context of this GPU, such as a green one, stays: the producer's default stream is its.
        let default = stream::borrow(py, gpu, RawStream::LEGACY)?;
        let (managed, took_stream) = (default.context())
            .with_current(|| protocol::export(&self.object, Some(raw.get().addr()), need))
            .or_raise()??;
        // The legacy stream that stands in for ours on a full GPU may be another context's.
        if !took_stream || raw == RawStream::LEGACY {
            order.follow(default)?;
        }
        Ok(managed)
    }
}

fn classify<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Kind<'py>, Device)> {
    let py = object.py();
    if let Ok(tensor) = object.cast::<PyTensor>() {
        return Ok((Kind::Ours(tensor.clone()), tensor.get().inner.device()));
    }
    if let Some(torch) = Torch::if_imported(py)
        && torch.is_tensor(object)?
    {
        torch.flags(object)?.refuse_hidden_state()?;
        // The protocol says why a tensor cannot be described, in the conventional way.
        if let Some(device) = torch.plain_device(object)? {
            return Ok((Kind::Torch(torch), device));
        }
    }
    if let Some(method) = object.getattr_opt(intern!(py, "__dlpack_device__"))?
        && let Some(pair) = tolerate(py, method.call0()?.extract())?
    {
        return Ok((Kind::Protocol, device::from_protocol(pair)?));
    }
    // NumPy does not ask for the device, so a producer may do without saying it.
    let owners = Owners::default();
    let imported = protocol::import(object, &owners, || {
        if object.is_instance_of::<PyCapsule>() {
            Managed::consume(object).inspect(|_| owners.return_to(Some(object.clone())))
        } else {
            Ok(protocol::export(object, None, Need::Values)?.0)
        }
    })?;
    let device = imported.tensor.device();
    Ok((Kind::Capsule(Box::new(imported), owners), device))
}
