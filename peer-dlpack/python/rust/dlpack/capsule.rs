//! DLPack's capsules, and the managed tensors inside them.

use std::ffi::CStr;
use std::mem;
use std::ptr::NonNull;

use peer_dlpack::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor, VERSION};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::runtime::error::type_name;

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

/// Owns a managed tensor: dropping it runs the deleter.
pub enum Managed {
    Legacy(NonNull<DLManagedTensor>),
    Versioned(NonNull<DLManagedTensorVersioned>),
}

// SAFETY: DLPack lets any thread read the struct and call its deleter.
unsafe impl Send for Managed {}

impl Managed {
    /// Takes the tensor out of `capsule`, and marks that as used.
    pub fn consume(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the GIL is held, and the object is alive.
        unsafe { Self::take(capsule.as_ptr()) }.ok_or_else(|| {
            PyBufferError::new_err(format!(
                "expected an unused DLPack capsule, which this {} is not; a capsule can be used once",
                type_name(capsule)
            ))
        })
    }

    /// # Safety
    ///
    /// The GIL must be held, and `capsule` be an object.
    unsafe fn take(capsule: *mut ffi::PyObject) -> Option<Self> {
        // SAFETY: the pointer is read only from a capsule of that name, and the new name is static.
        let take = |name: &CStr, used: &'static CStr| unsafe {
            if ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 0 {
                return None;
            }
            let pointer = ffi::PyCapsule_GetPointer(capsule, name.as_ptr());
            ffi::PyCapsule_SetName(capsule, used.as_ptr());
            NonNull::new(pointer)
        };
        take(VERSIONED, c"used_dltensor_versioned")
            .map(|pointer| Self::Versioned(pointer.cast()))
            .or_else(|| take(LEGACY, c"used_dltensor").map(|pointer| Self::Legacy(pointer.cast())))
    }

    /// Puts the tensor back into the `capsule` that it was consumed from.
    pub fn give_back(self, capsule: &Bound<'_, PyAny>) {
        let name = if self.is_legacy() { LEGACY } else { VERSIONED };
        // SAFETY: the GIL is held, and the name is static.
        if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), name.as_ptr()) } == 0 {
            mem::forget(self);
        }
    }

    /// Whether it is of the form that has no flags.
    pub fn is_legacy(&self) -> bool {
        matches!(self, Self::Legacy(_))
    }

    /// A capsule that runs the deleter unless it is consumed.
    pub fn into_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
            // SAFETY: Python calls this with the GIL, before it frees the capsule.
            drop(unsafe { Managed::take(capsule) });
        }
        let (pointer, name) = match &self {
            Self::Legacy(pointer) => (pointer.cast(), LEGACY),
            Self::Versioned(pointer) => (pointer.cast(), VERSIONED),
        };
        // SAFETY: the name is static, and the result is a new reference or null.
        let capsule = unsafe {
            let capsule = ffi::PyCapsule_New(pointer.as_ptr(), name.as_ptr(), Some(destroy));
            Bound::from_owned_ptr_or_err(py, capsule)
        }?;
        mem::forget(self);
        Ok(capsule)
    }

    /// Relabels an export of ours that no consumer has seen.
    pub fn set_device_type(&mut self, device_type: i32) {
        // SAFETY: we own the struct, and made it in a version that we know.
        let tensor = unsafe {
            match self {
                Self::Legacy(pointer) => &mut pointer.as_mut().dl_tensor,
                Self::Versioned(pointer) => &mut pointer.as_mut().dl_tensor,
            }
        };
        tensor.device.device_type = device_type;
    }

    /// The descriptor and its flags, unless its version is one whose layout we do not know.
    pub fn contents(&self) -> PyResult<(&DLTensor, u64)> {
        match self {
            // SAFETY: we own the struct.
            Self::Legacy(pointer) => Ok((unsafe { &pointer.as_ref().dl_tensor }, 0)),
            Self::Versioned(pointer) => {
                // SAFETY: every version starts with its number.
                let major = unsafe { (*pointer.as_ptr()).version.major };
                if major != VERSION.major {
                    return Err(PyBufferError::new_err(format!(
                        "the tensor has DLPack major version {major}, and only {} is known; \
                         upgrade peer-dlpack",
                        VERSION.major
                    )));
                }
                // SAFETY: we own the struct, and know its layout.
                let managed = unsafe { pointer.as_ref() };
                Ok((&managed.dl_tensor, managed.flags))
            }
        }
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: we own the struct, and every version keeps its deleter in the same place.
        unsafe {
            match *self {
                Self::Legacy(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
                Self::Versioned(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
            }
        };
    }
}
