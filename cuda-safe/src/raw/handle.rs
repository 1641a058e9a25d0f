//! A driver handle that may cross threads.

/// A pointer type of the driver's, such as `CUevent`, which it lets any thread use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle<P>(P);

impl<T> Handle<*mut T> {
    pub(crate) const fn new(raw: *mut T) -> Self {
        Self(raw)
    }

    pub(crate) const fn get(self) -> *mut T {
        self.0
    }
}

// SAFETY: the pointer is an opaque name that only the thread-safe driver dereferences.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}
