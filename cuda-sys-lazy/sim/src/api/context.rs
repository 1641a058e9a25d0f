//! Contexts, the threads' stacks of them, and sticky faults.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Device;
use super::settings::Settings;
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::state::State;
use crate::status::*;
use crate::violation::Kind;
use crate::work::{Lane, Role};

pub(crate) struct Context {
    pub id: u64,
    pub device: usize,
    pub flags: u32,
    pub fault: Option<u32>,
    /// The primary context, if this is a green one.
    pub parent: Option<Handle>,
    /// The contexts whose memory this one can reach.
    pub peers: BTreeSet<Handle>,
    pub settings: Settings,
    pub legacy: usize,
    pub per_thread: HashMap<u64, usize>,
}

#[derive(Default)]
pub(crate) struct Thread {
    pub stack: Vec<Handle>,
    pub capture_mode: u32,
}

impl State {
    pub fn context(&self, handle: Handle) -> Outcome<&Context> {
        self.contexts.get(&handle).ok_or_else(|| {
            let mut failure = self.stale("context", handle);
            if failure.violation.is_some() {
                failure.status = if handle == 0 {
                    INVALID_CONTEXT
                } else {
                    CONTEXT_IS_DESTROYED
                };
            }
            failure
        })
    }

    /// Fails with the context's sticky error.
    pub fn health(&self, context: Handle) -> Outcome {
        match self
            .contexts
            .get(&context)
            .map_or(Some(CONTEXT_IS_DESTROYED), |context| context.fault)
        {
            Some(status) => Err(status.into()),
            None => Ok(()),
        }
    }

    pub fn fault_device(&mut self, device: usize, status: u32) {
        let contexts: Vec<_> = self
            .contexts
            .iter()
            .filter(|entry| entry.1.device == device)
            .map(|entry| *entry.0)
            .collect();
        for context in contexts {
            self.fault_context(context, status);
        }
    }

    pub fn fault_context(&mut self, handle: Handle, status: u32) {
        let Some(context) = self.contexts.get_mut(&handle) else {
            return;
        };
        context.fault.get_or_insert(status);
        self.devices[context.device].has_faulted = true;
        // Its work will touch nothing more, so whatever that work named may be freed.
        for lane in self.lanes.iter().filter(|lane| lane.context == handle) {
            Arc::make_mut(&mut self.host).set(lane.end());
        }
    }

    pub fn open_context(&mut self, handle: Handle, device: usize, flags: u32) -> &mut Context {
        let (id, legacy) = (self.new_id(), self.new_lane(handle, Role::Legacy, 0));
        let context = Context {
            id,
            device,
            flags,
            fault: None,
            parent: None,
            peers: BTreeSet::new(),
            settings: Settings::default(),
            legacy,
            per_thread: HashMap::new(),
        };
        self.contexts.entry(handle).or_insert(context)
    }

    pub fn retain_primary(&mut self, device: usize) -> Handle {
        let Device {
            primary,
            primary_flags,
            ..
        } = self.devices[device];
        if !self.contexts.contains_key(&primary) {
            self.open_context(primary, device, primary_flags);
        }
        self.devices[device].retains += 1;
        primary
    }
}

impl Session<'_> {
    pub fn top(&self) -> Handle {
        self.threads
            .get(&self.thread)
            .and_then(|thread| thread.stack.last().copied())
            .unwrap_or(0)
    }

    /// The current context, which may have faulted.
    pub fn bound(&self) -> Outcome<Handle> {
        match self.top() {
            0 => Err(misuse(
                INVALID_CONTEXT,
                Kind::WrongContext,
                "no context is current on this thread",
            )),
            top => self.context(top).map(|_| top),
        }
    }

    /// The current context, which is healthy.
    pub fn current(&self) -> Outcome<Handle> {
        let context = self.bound()?;
        self.health(context).map(|()| context)
    }

    /// The context `handle`, or the current one if it is null. Asking with none current is no violation.
    pub fn asked_context(&self, handle: Handle) -> Outcome<&Context> {
        let handle = if handle == 0 { self.top() } else { handle };
        require(handle != 0, INVALID_CONTEXT)?;
        self.context(handle)
    }

    pub fn change_thread<T>(&mut self, change: impl FnOnce(&mut Thread) -> T) -> T {
        let key = self.thread;
        let thread = self.threads.entry(key).or_default();
        let result = change(thread);
        if thread.stack.is_empty() && thread.capture_mode == 0 {
            self.threads.remove(&key);
        }
        result
    }

    pub fn context_push(&mut self, context: Handle) -> Outcome {
        check_argument(context != 0, "a null context")?;
        self.context(context)?;
        self.change_thread(|thread| thread.stack.push(context));
        Ok(())
    }

    pub fn context_pop(&mut self, out: Out<Handle>) -> Outcome {
        let popped = self.change_thread(|thread| thread.stack.pop());
        out.set_if_wanted(
            popped
                .ok_or_else(|| misuse(INVALID_CONTEXT, Kind::WrongContext, "no context to pop"))?,
        );
        Ok(())
    }

    pub fn context_set(&mut self, context: Handle) -> Outcome {
        if context != 0 {
            self.context(context)?;
        }
        self.change_thread(|thread| {
            thread.stack.pop();
            thread.stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }

    pub fn context_create(
        &mut self,
        out: Out<Handle>,
        flags: u32,
        device: i32,
        has_parameters: bool,
    ) -> Outcome {
        if has_parameters {
            return Err(not_modelled("a context with affinity or other parameters"));
        }
        let (device, handle) = (self.ordinal(device)?, self.new_handle());
        out.set(handle)?;
        self.open_context(handle, device, flags);
        self.context_push(handle)
    }

    pub fn context_destroy(&mut self, context: Handle) -> Outcome {
        if self.devices[self.context(context)?.device].primary == context {
            return Err(misuse(
                INVALID_CONTEXT,
                Kind::WrongContext,
                "a primary context is released, not destroyed",
            ));
        }
        if self.top() == context {
            self.change_thread(|thread| thread.stack.pop());
        }
        self.close_context(context)
    }

    pub fn primary_retain(&mut self, out: Out<Handle>, device: i32) -> Outcome {
        let device = self.ordinal(device)?;
        out.set(self.devices[device].primary)?;
        self.retain_primary(device);
        Ok(())
    }

    pub fn primary_release(&mut self, device: i32) -> Outcome {
        let ordinal = self.ordinal(device)?;
        let device = &mut self.devices[ordinal];
        let unretained = || {
            misuse(
                INVALID_CONTEXT,
                Kind::DoubleFree,
                format!("device {ordinal} is not retained"),
            )
        };
        device.retains = device.retains.checked_sub(1).ok_or_else(unretained)?;
        let (retains, primary) = (device.retains, device.primary);
        if retains == 0 {
            self.close_context(primary)
        } else {
            Ok(())
        }
    }

    pub fn primary_state(&self, device: i32, flags: Out<u32>, active: Out<i32>) -> Outcome {
        let device = &self.devices[self.ordinal(device)?];
        flags.set(device.primary_flags)?;
        active.set(self.contexts.contains_key(&device.primary).into())
    }

    pub fn primary_set_flags(&mut self, device: i32, flags: u32) -> Outcome {
        let device = self.ordinal(device)?;
        self.devices[device].primary_flags = flags;
        let primary = self.devices[device].primary;
        self.contexts
            .entry(primary)
            .and_modify(|context| context.flags = flags);
        Ok(())
    }

    pub fn context_synchronize(&mut self, context: Handle) -> Outcome {
        let context = if context == 0 {
            self.bound()?
        } else {
            self.context(context).map(|_| context)?
        };
        self.health(context)?;
        self.forbid_captures_in(context)?;
        self.finish_work_of(context)?;
        self.health(context)
    }

    fn finish_work_of(&mut self, context: Handle) -> Outcome {
        let is_covered =
            |lane: &&Lane| [lane.context, self.parent_of(lane.context)].contains(&context);
        let lanes: Vec<_> = self
            .lanes
            .iter()
            .filter(is_covered)
            .map(|lane| lane.index)
            .collect();
        let marks: Vec<_> = lanes
            .into_iter()
            .map(|lane| self.lanes[lane].mark())
            .collect();
        marks.iter().try_for_each(|mark| self.synchronize(mark))
    }

    pub fn close_context(&mut self, handle: Handle) -> Outcome {
        let finished = self.finish_work_of(handle);
        // The lock was released meanwhile, so another thread may have retained it.
        if self
            .devices
            .iter()
            .any(|device| device.primary == handle && device.retains > 0)
        {
            return Ok(());
        }
        let state: &mut State = self;
        let leaks = state.leaks_of(handle);
        state.leaked.extend(leaks);
        state.contexts.remove(&handle);
        for other in state.contexts.values_mut() {
            other.peers.remove(&handle);
        }
        state
            .streams
            .retain(|_, lane| state.lanes[*lane].context != handle);
        state.events.retain(|_, event| event.context != handle);
        state.modules.retain(|_, module| module.context != handle);
        state
            .functions
            .retain(|_, function| state.modules.contains_key(&function.module));
        for index in 0..state.lanes.len() {
            if state.lanes[index].context == handle {
                state.abandon_capture(index);
                (state.lanes[index].destroyed, state.lanes[index].context) = (true, 0);
            }
        }
        let memory = state
            .memory
            .live()
            .filter(|allocation| allocation.context == handle);
        for place in memory
            .map(|allocation| allocation.place(allocation.base))
            .collect::<Vec<_>>()
        {
            state.memory.remove(place);
        }
        // A fault does not keep a context from ending.
        finished.or_else(|failure| {
            if failure.violation.is_some() {
                Err(failure)
            } else {
                Ok(())
            }
        })
    }
}
