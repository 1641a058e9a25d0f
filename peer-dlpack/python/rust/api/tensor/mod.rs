//! `peer_dlpack.Tensor`.

mod array_interface;
mod export;

pub use export::watching_stand_ins;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_safe::internal::{Fence, has_work};
use cuda_safe::{RawStream, StreamRef};
use peer_dlpack::ffi::{DEVICE_CUDA, DEVICE_CUDA_MANAGED};
use peer_dlpack::internal::{ensure_arrived, note_producer, order_before, pending_fences};
use peer_dlpack::{Device, Handoff, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::Few;
use crate::args::device::gpu_of;
use crate::args::stream::{self, Foreign};
use crate::dlpack::capsule::Managed;
use crate::dlpack::order::{Order, Users};
use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::released;
use crate::runtime::signals::text_of;
use crate::runtime::{mover, release};

/// Memory on a GPU or the host, for any framework's `from_dlpack`.
#[pyclass(name = "Tensor", module = "peer_dlpack", frozen, weakref)]
pub struct PyTensor {
    pub inner: Tensor,
    /// Another library has this memory on the legacy default stream. That is the one stream that
    /// cannot vanish, so its later work can be followed too.
    on_default_stream: AtomicBool,
    /// The memory is another library's.
    is_view: bool,
    /// That library holds it immutable, though no flag says so.
    pub is_immutable: bool,
    /// It is managed memory that was asked for as its GPU's, which is how PyTorch takes it.
    hides_managed: bool,
    /// Set once another library has been given this memory.
    was_exported: AtomicBool,
}

impl PyTensor {
    /// The result of a move.
    pub fn new(inner: Tensor) -> Self {
        Self {
            inner,
            is_view: false,
            is_immutable: false,
            hides_managed: false,
            on_default_stream: AtomicBool::new(false),
            was_exported: AtomicBool::new(false),
        }
    }

    pub fn view(inner: Tensor, is_immutable: bool) -> Self {
        Self {
            is_view: true,
            is_immutable,
            ..Self::new(inner)
        }
    }

    /// `view`, or for managed memory another that says it is on a GPU like any other.
    pub fn as_plain_device(view: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let this = view.get();
        if !this.is_managed() || this.hides_managed {
            return Ok(view);
        }
        let plain = Self {
            hides_managed: true,
            on_default_stream: this.on_default_stream.load(Relaxed).into(),
            ..Self::view(this.memory(), this.is_immutable)
        };
        Bound::new(view.py(), plain)
    }

    fn is_managed(&self) -> bool {
        self.inner.dl_device().device_type == DEVICE_CUDA_MANAGED
    }

    /// The same memory, for a move.
    pub fn memory(&self) -> Tensor {
        // SAFETY: no slice of the memory is ever made here, and moves on aliases are ordered.
        unsafe { self.inner.alias() }
    }

    /// Makes later users of a view wait for what `producer` holds now.
    pub fn follow(&self, producer: &StreamRef) -> PyResult<()> {
        self.note_user(producer);
        note_producer(mover::get()?, &self.inner, producer).or_raise()
    }

    /// The same for each stream on which `users` may have queued work.
    pub fn follow_busy(&self, py: Python<'_>, order: &mut Order, users: Users) -> PyResult<()> {
        for gpu in order.gpus_of(py, &self.inner)? {
            let streams = users.busy_streams(py, gpu, false)?;
            streams.iter().try_for_each(|stream| self.follow(stream))?;
        }
        Ok(())
    }

    /// Notes that another library works on this memory on `stream`.
    pub fn note_user(&self, stream: &StreamRef) {
        if stream.as_raw() == RawStream::LEGACY {
            self.on_default_stream.store(true, Relaxed);
        }
    }

    /// The GPU whose legacy default stream may hold other libraries' work on this memory.
    fn default_stream_gpu(&self) -> Option<usize> {
        gpu_of(self.inner.device()).filter(|_| self.on_default_stream.load(Relaxed))
    }

    fn default_streams(&self, py: Python<'_>) -> PyResult<Few<Foreign>> {
        let streams = |gpu| stream::all_named(py, gpu, RawStream::LEGACY);
        self.default_stream_gpu().map_or(Ok(Few::new()), streams)
    }

    /// Sets `order` to follow other libraries' work on this memory.
    pub fn follow_users(&self, py: Python<'_>, order: &mut Order) -> PyResult<()> {
        let is_on_default = self.default_stream_gpu().is_some();
        if !(self.is_view || self.was_exported.load(Relaxed) || is_on_default) {
            return Ok(());
        }
        let users = match is_on_default || self.inner.device() == Device::Cpu {
            true => Users::Anyone,
            false => Users::Frameworks,
        };
        order.follow_users(py, &self.inner, users)
    }

    /// Orders `consumer` after all known work on this memory.
    pub fn order_before(&self, py: Python<'_>, consumer: &StreamRef) -> PyResult<()> {
        let users = self.default_streams(py)?;
        order_before(&self.inner, consumer, users.iter().map(|it| &**it)).or_raise()
    }

    /// Blocks until all known work on this memory is done, for a consumer that takes no stream.
    fn wait_for_all(&self, py: Python<'_>) -> PyResult<()> {
        let mut fences = pending_fences(&self.inner, true).or_raise()?;
        for default in self.default_streams(py)? {
            if has_work(&default).or_raise()? {
                fences.push(Fence::record(&[&default], []));
            }
        }
        self.wait_for_fences(py, &fences)
    }

    /// Exports the memory to a consumer that has been ordered. With no `flags` it is a legacy export.
    fn export(&self, py: Python<'_>, flags: Option<u64>) -> PyResult<Managed> {
        let export = match flags {
            None => Managed::Legacy(self.inner.to_dlpack_legacy(Handoff::Unordered).or_raise()?),
            Some(flags) => {
                let mut export = self.inner.to_dlpack(Handoff::Unordered).or_raise()?;
                // SAFETY: the export is new, and ours until it is in a capsule.
                unsafe { export.as_mut() }.flags |= flags;
                Managed::Versioned(export)
            }
        };
        self.was_exported.store(true, Relaxed);
        if self.inner.device() != Device::Cpu && !self.is_view {
            release::watch_captures(py);
        }
        Ok(export)
    }

    fn wait_for_fences(&self, py: Python<'_>, fences: &[Fence]) -> PyResult<()> {
        if !fences.iter().all(|it| matches!(it.is_done(), Ok(true))) {
            released(py, |interrupted| {
                Ok((fences.iter()).try_for_each(|it| it.wait(Some(interrupted)))?)
            })?;
        }
        ensure_arrived(&self.inner).or_raise()
    }
}

#[pymethods]
impl PyTensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape())
    }

    /// The step along each axis, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.strides())
    }

    /// The element type's name, such as "bfloat16".
    #[getter]
    fn dtype(&self) -> String {
        self.inner.dtype().to_string()
    }

    /// "cpu", or a GPU such as "cuda:1".
    #[getter]
    fn device(&self) -> String {
        self.inner.device().to_string()
    }

    /// The size of the elements together.
    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.byte_len()
    }

    /// The address of the first element.
    fn data_ptr(&self) -> u64 {
        self.inner.address()
    }

    /// Wait until the moves that read or write this tensor are done.
    pub fn wait(&self, py: Python<'_>) -> PyResult<()> {
        // The host reads its own memory with no stream that could wait instead.
        let is_on_host = self.inner.device() == Device::Cpu;
        self.wait_for_fences(py, &pending_fences(&self.inner, is_on_host).or_raise()?)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface::on_host(py, self)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface::on_gpu(py, self)
    }

    #[pyo3(signature = (dtype = None, *, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        array_interface::to_numpy(this, dtype, copy)
    }

    /// JAX asks for this first. Through the array interface it would not keep the tensor alive.
    fn __jax_array__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py()
            .import("jax.numpy")?
            .call_method1("from_dlpack", (this,))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = self.inner.dl_device();
        let device_type = if self.hides_managed {
            DEVICE_CUDA
        } else {
            device.device_type
        };
        (device_type, device.device_id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(i64, i64)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let request = export::Request {
            stream,
            is_versioned: max_version.is_some_and(|(major, _)| major >= 1),
            dl_device,
            copy,
        };
        export::export(py, self, &request)?.into_capsule(py)
    }

    /// `multiprocessing` has its own reducer, and does not call this.
    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "cannot pickle a peer_dlpack.Tensor: to give it to another process, pass the result \
             of `peer_dlpack.share` through `multiprocessing`; to save or copy it, first convert \
             it, as with `torch.from_dlpack(x)` or `numpy.from_dlpack(x, device='cpu')`",
        ))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "peer_dlpack.Tensor(shape={}, dtype={}, device='{}')",
            text_of(self.shape(py)?.as_any())?,
            self.dtype(),
            self.device()
        ))
    }
}
