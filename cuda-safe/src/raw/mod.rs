//! The owners of bare driver handles. They know nothing of pending work.

mod context;
mod event;
mod handle;
mod stream;

pub(crate) use context::{Ownership, RawContext};
pub(crate) use event::{RawEvent, RecordedEvent};
pub(crate) use handle::Handle;
pub use stream::{RawStream, StreamInfo, StreamKind};
