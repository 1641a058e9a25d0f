//! A driver handle that may cross threads.

/// An opaque pointer, which the driver lets any thread use.
pub(crate) struct Handle<T>(*mut T);

impl<T> Handle<T> {
    pub(crate) const fn new(raw: *mut T) -> Self {
        Self(raw)
    }

    pub(crate) const fn get(self) -> *mut T {
        self.0
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

// SAFETY: the pointer is an opaque name that only the thread-safe driver dereferences.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}
