//! What a signal handler raises is never lost. Any Python call may run one, `str` of an integer
//! included. So an error is ignored only through these, and no object is formatted with `Display`.

use std::ffi::{c_int, c_void};

use pyo3::exceptions::{PyAttributeError, PyException};
use pyo3::ffi;
use pyo3::prelude::*;

/// None after an ordinary exception, for a call that runs no Python code of its own accord.
/// `KeyboardInterrupt` and `SystemExit` pass through.
pub fn tolerate<T>(py: Python<'_>, result: PyResult<T>) -> PyResult<Option<T>> {
    match result {
        Err(error) if error.is_instance_of::<PyException>(py) => Ok(None),
        other => other.map(Some),
    }
}

/// None if an attribute is missing, as in a module that is half imported.
pub fn unless_missing<T>(py: Python<'_>, result: PyResult<T>) -> PyResult<Option<T>> {
    match result {
        Err(error) if error.is_instance_of::<PyAttributeError>(py) => Ok(None),
        other => other.map(Some),
    }
}

/// None after an exception, for code that cannot raise. The main thread raises it soon after.
pub fn postpone<T>(result: PyResult<T>) -> Option<T> {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: this is the box made below, and Python calls this once, with the GIL.
        unsafe { Box::from_raw(error.cast::<PyErr>()).restore(Python::assume_attached()) };
        -1
    }
    // SAFETY: it may be called at any time. If Python's queue is full, the box is leaked.
    let queue = |error: PyErr| unsafe {
        ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast())
    };
    result.map_err(queue).ok()
}

/// `str(object)`.
pub fn text_of(object: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(object.str()?.to_string_lossy().into_owned())
}
