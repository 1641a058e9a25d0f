//! A kernel: its parameters, its attributes, and how many of its blocks fit a GPU.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use cuda_sys_lazy::sys::{CUfunction, CUfunction_attribute as Attribute};

use super::{LaunchShape, Module};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::process::{self, lock};
use crate::raw::Handle;
use crate::track::Usage;

const MAX_SHARED: Attribute = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;

/// A kernel of a [`Module`]. [`Work::launch`](crate::Work::launch) runs it.
#[derive(Clone)]
pub struct Kernel(Arc<Function>);

struct Function {
    handle: Handle<CUfunction>,
    name: Box<str>,
    /// The size of each parameter, if the driver can tell.
    parameters: Option<Vec<usize>>,
    /// The driver is known to allow this much dynamic shared memory.
    shared_bytes: AtomicU32,
    module: Module,
}

impl Kernel {
    pub(super) fn new(module: &Module, name: &str, handle: CUfunction) -> Result<Self> {
        let mut sizes = Vec::new();
        let end = loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the module is loaded, and both are valid outputs.
            match module.0.context.raw().call(|driver| unsafe {
                driver.cuFuncGetParamInfo(handle, sizes.len(), &mut offset, &mut size)
            }) {
                Ok(()) => sizes.push(size),
                Err(error) => break error,
            }
        };
        let parameters = match end.kind() {
            // That is how the driver says that there is no further one.
            ErrorKind::InvalidArgument => Some(sizes),
            ErrorKind::Unsupported => None,
            _ => return Err(end),
        };
        Ok(Self(Arc::new(Function {
            handle: Handle::new(handle),
            name: name.into(),
            parameters,
            shared_bytes: AtomicU32::new(0),
            module: module.clone(),
        })))
    }

    /// The context that it is loaded in.
    pub fn context(&self) -> &Context {
        &self.0.module.0.context
    }

    /// The driver's handle, valid while this kernel lives.
    pub fn as_raw(&self) -> CUfunction {
        self.0.handle.get()
    }

    /// Any attribute, such as its registers or its most threads in a block (`cuFuncGetAttribute`).
    #[doc(alias = "cuFuncGetAttribute")]
    pub fn attribute(&self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the kernel is loaded, and `value` is a valid output.
        self.context().raw().call(|driver| unsafe {
            driver.cuFuncGetAttribute(&mut value, attribute, self.as_raw())
        })?;
        Ok(value)
    }

    /// Sets an attribute, such as its preferred share of shared memory (`cuFuncSetAttribute`).
    #[doc(alias = "cuFuncSetAttribute")]
    pub fn set_attribute(&self, attribute: Attribute, value: i32) -> Result<()> {
        self.0.shared_bytes.store(0, Relaxed);
        // SAFETY: the kernel is loaded, and the driver checks the rest.
        (self.context().raw())
            .call(|driver| unsafe { driver.cuFuncSetAttribute(self.as_raw(), attribute, value) })
    }

    /// How many blocks of `threads` threads, each with `shared_bytes` of dynamic shared memory, one
    /// multiprocessor holds at once.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn max_active_blocks(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        self.allow_shared_bytes(shared_bytes)?;
        let (mut blocks, threads) = (0, threads.try_into().unwrap_or(i32::MAX));
        // SAFETY: the kernel is loaded, and `blocks` is a valid output.
        self.context().raw().call(|driver| unsafe {
            let (kernel, bytes) = (self.as_raw(), shared_bytes as usize);
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, kernel, threads, bytes)
        })?;
        Ok(blocks.unsigned_abs())
    }

    /// The fewest blocks, and the threads in each, that fill the GPU best with this much dynamic
    /// shared memory in a block.
    #[doc(alias = "cuOccupancyMaxPotentialBlockSize")]
    pub fn best_occupancy(&self, shared_bytes: u32) -> Result<(u32, u32)> {
        self.allow_shared_bytes(shared_bytes)?;
        let (mut blocks, mut threads) = (0, 0);
        // SAFETY: the kernel is loaded, both are valid outputs, and the callback may be null.
        self.context().raw().call(|driver| unsafe {
            let (kernel, bytes) = (self.as_raw(), shared_bytes as usize);
            driver.cuOccupancyMaxPotentialBlockSize(
                &mut blocks,
                &mut threads,
                kernel,
                None,
                bytes,
                0,
            )
        })?;
        Ok((blocks.unsigned_abs(), threads.unsigned_abs()))
    }

    /// How many [clusters](LaunchShape::with_cluster) of `shape` the GPU holds at once.
    #[doc(alias = "cuOccupancyMaxActiveClusters")]
    pub fn max_active_clusters(&self, shape: LaunchShape) -> Result<u32> {
        self.allow_shared_bytes(shape.shared_bytes)?;
        let mut clusters = 0;
        let asked = self.context().raw().call(|driver| {
            // SAFETY: the kernel is loaded, and `clusters` is a valid output.
            shape.with_config(ptr::null_mut(), |config| unsafe {
                driver.cuOccupancyMaxActiveClusters(&mut clusters, self.as_raw(), config)
            })
        });
        asked.map_err(|error| shape.explain(error))?;
        Ok(clusters.unsigned_abs())
    }

    pub(super) fn usage(&self) -> &Usage {
        &self.0.module.0.usage
    }

    /// Fails if the driver knows that its parameters have other sizes.
    #[inline]
    pub(super) fn ensure_takes(&self, sizes: &[usize]) -> Result<()> {
        match &self.0.parameters {
            Some(parameters) if parameters != sizes => Err(Error::invalid(format!(
                "{self:?} has parameters of {parameters:?} bytes, but was passed {sizes:?}; pass each \
                 in order, with its type spelt out, as in `1_u32` or `0.5_f32`"
            ))),
            _ => Ok(()),
        }
    }

    /// Raises its limit of dynamic shared memory to `bytes`, if that is lower.
    #[inline]
    pub(super) fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        match bytes <= self.0.shared_bytes.load(Relaxed) {
            true => Ok(()),
            false => self.raise_shared_bytes(bytes),
        }
    }

    #[cold]
    fn raise_shared_bytes(&self, bytes: u32) -> Result<()> {
        /// Else one thread could lower the limit that another has just raised.
        static RAISING: Mutex<()> = Mutex::new(());
        process::may_call_driver()?;
        let (_raising, wanted) = (lock(&RAISING), bytes.try_into().unwrap_or(i32::MAX));
        let allowed = self.attribute(MAX_SHARED)?;
        if allowed < wanted {
            (self.set_attribute(MAX_SHARED, wanted)).map_err(|error| match error.kind() {
                kind @ ErrorKind::InvalidArgument => error.restated(
                    kind,
                    &format!(
                        "{bytes} bytes of shared memory are too many for {self:?}, so ask for fewer"
                    ),
                ),
                _ => error,
            })?;
        }
        (self.0.shared_bytes).store(allowed.max(wanted).unsigned_abs(), Relaxed);
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel `{}` of {:?}", self.0.name, self.0.module)
    }
}
