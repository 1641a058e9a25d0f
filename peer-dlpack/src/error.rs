//! The one error type.

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A tensor's description is wrong, or does not match its memory.
    InvalidTensor,
    /// Shapes or dtypes differ, a destination cannot be written, or a setting is wrong.
    InvalidArgument,
    /// There is no such device.
    InvalidDevice,
    /// The tensor or the request is legal, but cannot be served.
    Unsupported,
    /// There is no usable driver, or it sees no GPU.
    Unavailable,
    /// Host or device memory ran out.
    OutOfMemory,
    /// The direct route was demanded where it does not work.
    RouteImpossible,
    /// A stream is being captured into a graph.
    Capturing,
    /// The interrupt check of [`Options`](crate::Options) ended a wait.
    Interrupted,
    /// The process was forked after CUDA was first used.
    Forked,
    /// A fault has ended a GPU's context.
    DeviceFault,
    /// Any other failure of a driver call.
    Driver,
    /// The peer closed the socket between messages.
    Closed,
    /// The peer closed the socket within a message.
    Truncated,
    /// The peer has gone, or failed before it had written what it sent.
    Disconnected,
    /// A message from another process is malformed, too large, or of another version.
    InvalidMessage,
    /// A socket's timeout passed.
    TimedOut,
    /// A non-blocking socket is not ready.
    WouldBlock,
    /// A call to the operating system failed, as when descriptors run out.
    System,
}

/// A failure, with its cause and remedy in the message.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    cuda: Option<cuda_safe::Error>,
}

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The failure in the layer below, if that is where this one began.
    pub fn cuda_error(&self) -> Option<&cuda_safe::Error> {
        self.cuda.as_ref()
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self {
            kind,
            message: message.into(),
            cuda: None,
        }
    }

    pub(crate) fn tensor(message: impl Into<Box<str>>) -> Self {
        Self::new(ErrorKind::InvalidTensor, message)
    }

    pub(crate) fn argument(message: impl Into<Box<str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn unsupported(message: impl Into<Box<str>>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub(crate) fn is_fault(&self) -> bool {
        self.kind == ErrorKind::DeviceFault
    }
}

/// None where memory ran out. A move needs none on the GPU: whatever it asks for there only speeds
/// it up, and another library's cache may hold it all.
pub(crate) fn unless_full<T>(result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}

impl From<cuda_safe::Error> for Error {
    #[cold]
    fn from(error: cuda_safe::Error) -> Self {
        use cuda_safe::ErrorKind as Below;
        let kind = match error.kind() {
            Below::Unavailable => ErrorKind::Unavailable,
            Below::InvalidDevice => ErrorKind::InvalidDevice,
            Below::WrongDevice => ErrorKind::InvalidArgument,
            Below::OutOfMemory => ErrorKind::OutOfMemory,
            Below::Unsupported => ErrorKind::Unsupported,
            Below::Capturing => ErrorKind::Capturing,
            Below::Forked => ErrorKind::Forked,
            Below::DeviceFault => ErrorKind::DeviceFault,
            Below::Interrupted => ErrorKind::Interrupted,
            Below::System => ErrorKind::System,
            _ => ErrorKind::Driver,
        };
        Self {
            kind,
            message: error.to_string().into(),
            cuda: (kind != ErrorKind::Interrupted).then_some(error),
        }
    }
}
