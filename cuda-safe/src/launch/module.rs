//! Loaded GPU code.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use bytemuck::Pod;
use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CUjit_option, CUmodule};

use super::Kernel;
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Allocation, DeviceBuffer, View};
use crate::process::lock;
use crate::raw::{Handle, RawContext};
use crate::release::Kind;
use crate::track::Usage;

/// GPU code loaded into one context. It stays loaded until its kernels have finished.
///
/// The driver blocks a load while any stream waits on a flag, so load modules early.
#[derive(Clone)]
pub struct Module(pub(super) Arc<Loaded>);

pub(super) struct Loaded {
    handle: Handle<CUmodule>,
    pub(super) usage: Usage,
    /// By address. The buffer of a variable holds a clone.
    globals: Mutex<HashMap<u64, Arc<()>>>,
    pub(super) context: Context,
}

impl Loaded {
    fn new(context: &Context, handle: Handle<CUmodule>, usage: Usage) -> Self {
        Self {
            handle,
            usage,
            globals: Mutex::default(),
            context: context.clone(),
        }
    }
}

impl Context {
    /// Compiles PTX for this GPU and loads it (`cuModuleLoadData`). An error has the compiler's log.
    #[doc(alias = "cuModuleLoadData")]
    pub fn load_ptx(&self, ptx: &str) -> Result<Module> {
        let text = c_string("PTX", ptx.trim_end_matches('\0'))?;
        // The driver would take such a start for a binary, and trust the lengths in it.
        if ptx.starts_with('\x7f') || !ptx.contains(".version") {
            return Err(Error::invalid(
                "this text is not PTX, which starts with a `.version` line",
            ));
        }
        // SAFETY: the image is text that ends in a zero byte.
        unsafe { self.load(text.as_ptr().cast()) }
    }

    /// Loads a cubin or a fatbin (`cuModuleLoadData`).
    ///
    /// # Safety
    ///
    /// `image` must be whole and well formed: the driver trusts the lengths in it.
    #[doc(alias = "cuModuleLoadData")]
    pub unsafe fn load_cubin(&self, image: &[u8]) -> Result<Module> {
        // `include_bytes!` gives no alignment, and the driver reads the headers in place.
        let mut aligned = vec![0_u64; image.len() / size_of::<u64>() + 1];
        bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(image);
        // SAFETY: the caller vouches for the image.
        unsafe { self.load(aligned.as_ptr().cast()) }
    }

    unsafe fn load(&self, image: *const c_void) -> Result<Module> {
        let mut handle = ptr::null_mut();
        self.raw()
            // SAFETY: the caller vouches for the image, and `handle` is a valid output.
            .call(|driver| unsafe { driver.cuModuleLoadData(&mut handle, image) })
            // SAFETY: the same image.
            .map_err(|error| unsafe { self.with_compiler_log(error, image) })?;
        let loaded = Loaded::new(self, Handle::new(handle), Usage::default());
        self.device().cuda().release_queue().reclaim_if_large();
        Ok(Module(Arc::new(loaded)))
    }

    /// Loads an image that was refused once more, for the log that only `cuModuleLoadDataEx` gives.
    #[cold]
    unsafe fn with_compiler_log(&self, error: Error, image: *const c_void) -> Error {
        const LOG_BYTES: usize = 16 << 10;
        if error.kind() != ErrorKind::InvalidArgument {
            return error;
        }
        let (mut log, mut handle) = (vec![0_u8; LOG_BYTES + 1], ptr::null_mut());
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [
            log.as_mut_ptr().cast(),
            ptr::without_provenance_mut(LOG_BYTES),
        ];
        // SAFETY: the caller vouches for the image. Each option has its value, and the log its size.
        let again = self.raw().call(|driver| unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            driver.cuModuleLoadDataEx(&mut handle, image, 2, options, values)
        });
        drop(again.map(|()| Loaded::new(self, Handle::new(handle), Usage::default())));
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        match log.to_string_lossy().trim() {
            "" => error,
            log => error.restated(
                error.kind(),
                &format!("mend what the compiler reports:\n{log}"),
            ),
        }
    }
}

impl Module {
    /// The kernel with this name (`cuModuleGetFunction`).
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (text, mut handle) = (c_string("a kernel's name", name)?, ptr::null_mut());
        // SAFETY: the module is loaded, the name ends in a zero byte, and `handle` is an output.
        self.0.context.raw().call(|driver| unsafe {
            driver.cuModuleGetFunction(&mut handle, self.0.handle.get(), text.as_ptr())
        })?;
        Kernel::new(self, name, handle)
    }

    /// The `__device__` or `__constant__` variable with this name, as a buffer that keeps the module
    /// loaded (`cuModuleGetGlobal`). A launch that uses it must declare it, as any memory.
    ///
    /// A variable has one buffer at a time: share that, in an `Arc` for instance.
    #[doc(alias = "cuModuleGetGlobal")]
    pub fn global<T: Pod>(&self, name: &str) -> Result<DeviceBuffer<T>> {
        let (text, context) = (c_string("a variable's name", name)?, &self.0.context);
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is loaded, the name ends in a zero byte, and both are valid outputs.
        context.raw().call(|driver| unsafe {
            driver.cuModuleGetGlobal_v2(
                &mut address,
                &mut bytes,
                self.0.handle.get(),
                text.as_ptr(),
            )
        })?;
        // A buffer that was dropped may be ready to go.
        context.device().cuda().release_queue().settle();
        let claim = {
            let mut claims = lock(&self.0.globals);
            let claim = claims.entry(address).or_default();
            (Arc::strong_count(claim) == 1).then(|| Arc::clone(claim))
        };
        let claim = claim.ok_or_else(|| {
            Error::invalid(format!(
                "`{name}` has a buffer already, or a graph or pending work keeps a dropped one; share that one"
            ))
        })?;
        let allocation = Allocation::owned(
            context,
            (address, bytes),
            Kind::Buffer,
            (claim, self.clone()),
        );
        let len = View::<u8>::whole(&allocation, bytes).cast::<T>()?.len();
        Ok(DeviceBuffer::new(allocation, len))
    }
}

fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{what} may not hold a zero byte")))
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let (handle, context) = (self.handle, &self.context);
        if self.usage.is_retained() {
            return self.usage.orphan(|usage| Self::new(context, handle, usage));
        }
        // SAFETY: no handle to the module is left, and its launches will have ended.
        let unload = move |driver: Driver| unsafe { driver.cuModuleUnload(handle.get()) };
        let destroy = move |it: &RawContext| it.call_to_release("unloading a module", unload);
        self.usage.destroy_later(self.context.raw(), 0, destroy);
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (handle, device) = (self.0.handle.get(), self.0.context.device());
        write!(f, "module {handle:p} on {device}")
    }
}
