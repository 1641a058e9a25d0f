//! Loaded GPU code.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::{fmt, ptr};

use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::{CUfunction, CUmodule};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::raw::{Handle, RawContext};
use crate::track::Usage;

/// GPU code loaded into one context. It stays loaded until its kernels have finished.
///
/// The driver blocks a load while any stream waits on a flag, so load modules early.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    handle: Handle<CUmodule>,
    usage: Usage,
    context: Context,
}

/// A kernel of a [`Module`]. [`Work::launch`](crate::Work::launch) runs it.
#[derive(Clone)]
pub struct Kernel {
    handle: Handle<CUfunction>,
    module: Module,
}

impl Context {
    /// Compiles PTX for this GPU and loads it (`cuModuleLoadData`).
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
            .call(|driver| unsafe { driver.cuModuleLoadData(&mut handle, image) })?;
        let loaded = Loaded {
            handle: Handle::new(handle),
            usage: Usage::default(),
            context: self.clone(),
        };
        self.device().cuda().release_queue().reclaim_if_large();
        Ok(Module(Arc::new(loaded)))
    }
}

impl Module {
    /// The kernel with this name (`cuModuleGetFunction`).
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (name, mut handle) = (c_string("a kernel's name", name)?, ptr::null_mut());
        // SAFETY: the module is loaded, the name ends in a zero byte, and `handle` is an output.
        self.0.context.raw().call(|driver| unsafe {
            driver.cuModuleGetFunction(&mut handle, self.0.handle.get(), name.as_ptr())
        })?;
        Ok(Kernel {
            handle: Handle::new(handle),
            module: self.clone(),
        })
    }
}

impl Kernel {
    /// The context that it is loaded in.
    pub fn context(&self) -> &Context {
        &self.module.0.context
    }

    /// The driver's handle, valid while this kernel lives.
    pub fn as_raw(&self) -> CUfunction {
        self.handle.get()
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.module.0.usage
    }
}

fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{what} may not hold a zero byte")))
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let handle = self.handle;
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

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {:p} of {:?}", self.as_raw(), self.module)
    }
}
