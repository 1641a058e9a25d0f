//! Logging that survives a logger's panic. Records come from destructors and driver callbacks.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `function`, and says whether it returned and did not panic.
pub fn returns(function: impl FnOnce()) -> bool {
    // Forget the payload: its destructor could panic in turn.
    let outcome = catch_unwind(AssertUnwindSafe(function));
    outcome.map_err(mem::forget).is_ok()
}

/// As `log::log!`, with the level by its bare name or in braces. Clippy refuses every other way.
#[doc(hidden)]
#[macro_export]
macro_rules! log_at {
    ($level:ident, $($message:tt)+) => {
        $crate::log_at!({ log::Level::$level }, $($message)+)
    };
    ($level:block, $($message:tt)+) => {{
        #[allow(clippy::disallowed_macros, reason = "a panic is caught here")]
        let log = || log::log!($level, $($message)+);
        std::mem::forget(std::panic::catch_unwind(std::panic::AssertUnwindSafe(log)));
    }};
}
