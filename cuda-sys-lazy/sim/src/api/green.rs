//! Green contexts. Each has its own default stream, and shares the primary context's memory.

use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::state::State;
use crate::status::*;

const MULTIPROCESSORS: u32 = 1;
const DEFAULT_STREAM: u32 = 1;

impl State {
    /// The primary context behind a green one, and any other context itself.
    pub fn parent_of(&self, context: Handle) -> Handle {
        let parent = self.contexts.get(&context).and_then(|it| it.parent);
        parent.unwrap_or(context)
    }

    /// The context itself if it is green, and otherwise null.
    pub fn green_of(&self, context: Handle) -> Handle {
        if self.parent_of(context) == context {
            0
        } else {
            context
        }
    }
}

impl Session<'_> {
    /// Multiprocessors are not modelled, so only the resource's type is written.
    pub fn device_resource(&self, device: i32, out: Out<u32>, kind: u32) -> Outcome {
        self.ordinal(device)?;
        if kind != MULTIPROCESSORS {
            return Err(not_modelled("a resource other than multiprocessors"));
        }
        out.set(kind)
    }

    pub fn green_create(&mut self, out: Out<Handle>, device: i32, flags: u32) -> Outcome {
        check_argument(
            flags == DEFAULT_STREAM,
            "flags must ask for a default stream",
        )?;
        let (device, handle) = (self.ordinal(device)?, self.new_handle());
        out.set(handle)?;
        let parent = self.retain_primary(device);
        self.open_context(handle, device, 0).parent = Some(parent);
        Ok(())
    }

    fn ensure_green(&self, handle: Handle) -> Outcome {
        check_argument(
            self.context(handle)?.parent.is_some(),
            "not a green context",
        )
    }

    /// As on a real driver, both handles are the same number.
    pub fn context_of_green(&self, out: Out<Handle>, green: Handle) -> Outcome {
        self.ensure_green(green)?;
        out.set(green)
    }

    pub fn green_stream_create(
        &mut self,
        out: Out<Handle>,
        green: Handle,
        flags: u32,
        priority: i32,
    ) -> Outcome {
        self.ensure_green(green)?;
        check_argument(flags == 1, "a green context's stream must be non-blocking")?;
        self.stream_create_in(green, out, flags, priority)
    }

    pub fn green_destroy(&mut self, green: Handle) -> Outcome {
        self.ensure_green(green)?;
        let device = self.context(green)?.device;
        self.close_context(green)?;
        self.primary_release(device as i32)
    }
}
