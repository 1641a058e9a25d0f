//! A context's limits and preferences. They are kept and read back, and change nothing else.

use super::device::PERSISTING_L2;
use crate::ffi::Out;
use crate::session::Session;
use crate::status::*;

const STACK: u32 = 0;
const SYNC_DEPTH: u32 = 3;
const L2_FETCH: u32 = 5;
const PERSISTING: u32 = 6;
const LARGEST_STACK: u64 = 512 << 10;

pub(crate) struct Settings {
    /// By `CUlimit`: stack, printf buffer, heap, sync depth, pending launches, L2 fetch, persisting L2.
    limits: [u64; 7],
    cache_preference: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: [1024, 1 << 20, 8 << 20, 0, 2048, 64, 0],
            cache_preference: 0,
        }
    }
}

impl Session<'_> {
    fn settings(&mut self) -> Outcome<&mut Settings> {
        let context = self.current()?;
        Ok(&mut self
            .contexts
            .get_mut(&context)
            .ok_or(INVALID_CONTEXT)?
            .settings)
    }

    fn limit(&mut self, limit: u32) -> Outcome<&mut u64> {
        let value = self
            .settings()?
            .limits
            .get_mut(limit as usize)
            .ok_or(INVALID_VALUE)?;
        // Only devices before compute capability 9 can synchronise within a kernel.
        require(limit != SYNC_DEPTH, UNSUPPORTED_LIMIT).map(|()| value)
    }

    pub fn get_limit(&mut self, out: Out<u64>, limit: u32) -> Outcome {
        out.set(*self.limit(limit)?)
    }

    pub fn set_limit(&mut self, limit: u32, value: u64) -> Outcome {
        self.limit(limit)?;
        self.forbid_during_capture()?;
        *self.limit(limit)? = match limit {
            STACK if value <= LARGEST_STACK => value.next_multiple_of(16),
            L2_FETCH if value <= 128 => value,
            PERSISTING => value.min(PERSISTING_L2),
            STACK | L2_FETCH => return Err(INVALID_VALUE.into()),
            _ => require(value <= self.spec.memory, OUT_OF_MEMORY).map(|()| value)?,
        };
        Ok(())
    }

    pub fn cache_preference(&mut self, out: Out<u32>) -> Outcome {
        out.set(self.settings()?.cache_preference)
    }

    pub fn set_cache_preference(&mut self, preference: u32) -> Outcome {
        check_argument(preference <= 3, "an unknown cache preference")?;
        self.settings()?.cache_preference = preference;
        Ok(())
    }

    pub fn set_context_flags(&mut self, flags: u32) -> Outcome {
        let context = self.current()?;
        check_argument(flags <= 0xFF, "unknown flags")?;
        self.contexts
            .entry(context)
            .and_modify(|it| it.flags = flags);
        Ok(())
    }
}
