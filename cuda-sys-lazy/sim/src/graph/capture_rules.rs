//! The calls that a stream capture forbids.

use super::capture::{Capture, GLOBAL, RELAXED};
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::status::*;
use crate::violation::Kind;
use crate::work::Role;

impl Session<'_> {
    /// Invalidates `captures`, and fails if there is any.
    pub fn invalidate(
        &mut self,
        captures: impl IntoIterator<Item = u64>,
        status: u32,
        why: &str,
    ) -> Outcome {
        let mut outcome = Ok(());
        for id in captures {
            if let Some(capture) = self.captures.get_mut(&id) {
                capture.invalidated = true;
                outcome = Err(misuse(
                    status,
                    Kind::Capture,
                    format!("{why}, which invalidates the capture"),
                ));
            }
        }
        outcome
    }

    pub fn forbid_capture_of(&mut self, lane: usize) -> Outcome {
        self.invalidate(
            self.lanes[lane].capture,
            CAPTURE_UNSUPPORTED,
            "the stream is being captured",
        )
    }

    pub fn forbid_captures_in(&mut self, context: Handle) -> Outcome {
        let lanes = self.lanes.iter().filter(|lane| lane.context == context);
        let captures: Vec<_> = lanes.filter_map(|lane| lane.capture).collect();
        self.invalidate(
            captures,
            CAPTURE_UNSUPPORTED,
            "a stream of the context is being captured",
        )
    }

    pub(super) fn implicit_captures(&self, lane: usize) -> Vec<u64> {
        let legacy = &self.lanes[lane];
        if legacy.role != Role::Legacy {
            return Vec::new();
        }
        let blocking = self
            .lanes
            .iter()
            .filter(|lane| lane.context == legacy.context && lane.role == Role::Blocking);
        blocking.filter_map(|lane| lane.capture).collect()
    }

    pub fn forbid_implicit_capture(&mut self, lane: usize) -> Outcome {
        let why = "the legacy stream is used while a blocking stream is being captured";
        self.invalidate(self.implicit_captures(lane), CAPTURE_IMPLICIT, why)
    }

    /// For the calls that CUDA deems unsafe while this thread, or in global mode any thread, is capturing.
    pub fn forbid_during_capture(&mut self) -> Outcome {
        let mode = self
            .threads
            .get(&self.thread)
            .map_or(GLOBAL, |thread| thread.capture_mode);
        let forbids = |capture: &Capture| match capture.thread == self.thread {
            true => capture.mode != RELAXED && mode != RELAXED,
            false => capture.mode == GLOBAL && mode == GLOBAL,
        };
        let captures: Vec<_> = self
            .captures
            .iter()
            .filter(|entry| forbids(entry.1))
            .map(|entry| *entry.0)
            .collect();
        self.invalidate(
            captures,
            CAPTURE_UNSUPPORTED,
            "not allowed in this thread's capture mode",
        )
    }

    /// For calls that may be captured, but are unsafe on any other stream meanwhile.
    pub fn forbid_beside_capture(&mut self, lane: usize) -> Outcome {
        match self.lanes[lane].capture {
            Some(_) => Ok(()),
            None => self.forbid_during_capture(),
        }
    }

    pub fn exchange_capture_mode(&mut self, mode: Out<u32>) -> Outcome {
        let new = mode.get()?;
        check_argument(new <= RELAXED, "an unknown mode")?;
        mode.set(self.change_thread(|thread| std::mem::replace(&mut thread.capture_mode, new)))
    }
}
