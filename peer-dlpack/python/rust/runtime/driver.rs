//! Questions about contexts that other libraries made. Asking creates none.

use cuda_safe::Device;

/// Whether anyone in the process has opened the device's primary context.
pub fn is_in_use(device: Device) -> bool {
    device.is_primary_context_active().unwrap_or(false)
}

/// Whether the process may have loaded the driver's library. Asking does not load it.
#[cfg(target_os = "linux")]
pub fn may_be_loaded() -> bool {
    use std::ffi::{CStr, c_int, c_void};
    unsafe extern "C" fn is_driver(
        library: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, whose name is null or terminated.
        let path = unsafe {
            Some((*library).dlpi_name)
                .filter(|name| !name.is_null())
                .map(|name| CStr::from_ptr(name))
        };
        let name = path.and_then(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next());
        name.is_some_and(|name| name.starts_with(b"libcuda")).into()
    }
    // SAFETY: the callback only reads its argument.
    unsafe { libc::dl_iterate_phdr(Some(is_driver), std::ptr::null_mut()) != 0 }
}

/// Whether the process may have loaded the driver's library.
#[cfg(not(target_os = "linux"))]
pub fn may_be_loaded() -> bool {
    true
}
