//! Stream capture, as far as its rules go: captured work is dropped, and a graph cannot be launched.

use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::status::*;
use crate::violation::Kind;
use crate::work::Role;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub(crate) struct Capture {
    origin: usize,
    thread: u64,
    mode: u32,
    invalidated: bool,
}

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

    /// Whether work for `lane` goes into a graph.
    pub fn is_captured(&self, lane: usize) -> Outcome<bool> {
        let capture = self.lanes[lane]
            .capture
            .and_then(|id| self.captures.get(&id));
        require(
            !capture.is_some_and(|capture| capture.invalidated),
            CAPTURE_INVALIDATED,
        )?;
        Ok(capture.is_some())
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

    fn implicit_captures(&self, lane: usize) -> Vec<u64> {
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

    /// Makes `lane` wait for an event that was recorded in the capture `id`.
    pub fn join_capture(&mut self, lane: usize, id: u64) -> Outcome {
        check_argument(
            self.captures.contains_key(&id),
            "the event was recorded in a capture that has ended",
        )?;
        match self.lanes[lane].capture {
            Some(other) if other != id => {
                self.invalidate([id, other], CAPTURE_MERGE, "two captures are joined")
            }
            _ if self.lanes[lane].role == Role::Legacy => self.invalidate(
                [id],
                CAPTURE_IMPLICIT,
                "the legacy stream waits for captured work",
            ),
            _ => {
                self.lanes[lane].capture = Some(id);
                Ok(())
            }
        }
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Outcome {
        let origin = self.lane(stream)?;
        check_argument(mode <= RELAXED, "an unknown mode")?;
        require(self.lanes[origin].role != Role::Legacy, CAPTURE_UNSUPPORTED)?;
        require(self.lanes[origin].capture.is_none(), ILLEGAL_STATE)?;
        let (id, thread) = (self.new_id(), self.thread);
        self.captures.insert(
            id,
            Capture {
                origin,
                thread,
                mode,
                invalidated: false,
            },
        );
        self.lanes[origin].capture = Some(id);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle, out: Out<Handle>) -> Outcome {
        let lane = self.find_lane(stream)?;
        let id = self.lanes[lane].capture.ok_or(ILLEGAL_STATE)?;
        out.set_if_wanted(0);
        if self
            .captures
            .get(&id)
            .is_some_and(|capture| capture.origin != lane)
        {
            return self.invalidate(
                [id],
                CAPTURE_UNMATCHED,
                "the capture began on another stream",
            );
        }
        let valid = self.is_captured(lane);
        self.abandon_capture(lane);
        valid?;
        let graph = self.new_handle();
        out.set(graph)?;
        self.graphs.insert(graph);
        Ok(())
    }

    /// Takes `lane` out of its capture, which ends if it began there.
    pub fn abandon_capture(&mut self, lane: usize) {
        let Some(id) = self.lanes[lane].capture.take() else {
            return;
        };
        if self
            .captures
            .get(&id)
            .is_some_and(|capture| capture.origin == lane)
        {
            self.captures.remove(&id);
            self.lanes
                .iter_mut()
                .filter(|lane| lane.capture == Some(id))
                .for_each(|lane| lane.capture = None);
        }
    }

    pub fn capture_status(&mut self, stream: Handle, status: Out<u32>) -> Outcome {
        let lane = self.find_lane(stream)?;
        require(self.implicit_captures(lane).is_empty(), CAPTURE_IMPLICIT)?;
        status.set(self.is_captured(lane).map_or(2, u32::from))
    }

    pub fn exchange_capture_mode(&mut self, mode: Out<u32>) -> Outcome {
        let new = mode.get()?;
        check_argument(new <= RELAXED, "an unknown mode")?;
        mode.set(self.change_thread(|thread| std::mem::replace(&mut thread.capture_mode, new)))
    }

    pub fn graph_destroy(&mut self, graph: Handle) -> Outcome {
        if self.graphs.remove(&graph) {
            Ok(())
        } else {
            Err(self.stale("graph", graph))
        }
    }
}
