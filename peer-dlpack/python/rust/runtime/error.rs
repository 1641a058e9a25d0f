//! Which Python exception each failure becomes.

use peer_dlpack::ErrorKind;
use pyo3::exceptions::{
    PyBlockingIOError, PyBufferError, PyConnectionError, PyEOFError, PyKeyboardInterrupt,
    PyMemoryError, PyOSError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;

use crate::runtime::signals::{postpone, tolerate};

pyo3::import_exception!(peer_dlpack._errors, CopyRequiredError);
pyo3::import_exception!(peer_dlpack._errors, TruncatedMessageError);

/// Remedies that name Rust's interface, and what a Python program can do instead.
const REMEDIES: [(&str, &str); 2] = [
    (
        "pass that one to `Builder::contexts`",
        "allocate it in the GPU's primary context, as PyTorch, CuPy and JAX do, or copy it to the \
         host with its own library",
    ),
    (
        "check `capabilities()` first",
        "use another GPU or a newer driver",
    ),
];

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<peer_dlpack::Error>> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error.into()))
    }
}

fn exception(error: &peer_dlpack::Error) -> PyErr {
    let in_python = |message: String, (rust, python): &(&str, &str)| message.replace(rust, python);
    let message = REMEDIES.iter().fold(error.to_string(), in_python);
    match error.kind() {
        ErrorKind::InvalidTensor | ErrorKind::Unsupported => PyBufferError::new_err(message),
        ErrorKind::InvalidArgument | ErrorKind::InvalidDevice => PyValueError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        ErrorKind::Closed => PyEOFError::new_err(message),
        ErrorKind::Truncated => TruncatedMessageError::new_err(message),
        ErrorKind::Disconnected => PyConnectionError::new_err(message),
        ErrorKind::InvalidMessage => PyValueError::new_err(message),
        ErrorKind::TimedOut => PyTimeoutError::new_err(message),
        ErrorKind::WouldBlock => PyBlockingIOError::new_err(message),
        ErrorKind::System => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// The name of `object`'s type, for a message.
pub fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = tolerate(object.py(), object.get_type().fully_qualified_name());
    let name = postpone(name).flatten();
    name.map_or("an unknown type".into(), |it| it.to_string_lossy().into())
}
