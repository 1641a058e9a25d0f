//! Streams, events, and the points on a stream that others wait for.

mod capture;
mod completion;
mod event;
mod fence;
mod handle;
mod host_function;
mod submit;
mod sync;

pub use capture::{ensure_not_capturing, has_work, keep_in_graph};
pub use completion::{Completion, CompletionFuture};
pub use event::{Event, Timed, Timing, Untimed, Waitable};
pub use fence::{Fence, Fences, drop_after, drop_on_queue};
pub use handle::{BorrowedStream, Stream, StreamRef};
