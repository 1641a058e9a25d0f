//! User objects: counted references whose end runs a destructor of the program's.

use crate::clock::Clock;
use crate::ffi::Out;
use crate::handle::Handle;
use crate::session::Session;
use crate::state::State;
use crate::status::*;
use crate::thread::{as_callback, lock};
use crate::violation::Kind;
use crate::work::HostFunction;

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

pub(crate) struct UserObject {
    destructor: HostFunction,
    data: usize,
    /// The program's own references.
    owned: u64,
    /// The graphs, executables and queued launches that hold it.
    holders: u64,
    /// The end of the launches that have held it.
    clock: Clock,
}

impl UserObject {
    /// Whether the program has to release it.
    pub fn is_owned(&self) -> bool {
        self.owned > 0
    }
}

fn check_count(count: u32) -> Outcome<u64> {
    let is_valid = (1..=i32::MAX as u32).contains(&count);
    check_argument(is_valid, "a count of references is from 1 to INT_MAX").map(|()| count.into())
}

fn subtract(references: &mut u64, count: u64) -> Outcome {
    let message = "more references are given up than are held";
    *references = (references.checked_sub(count))
        .ok_or_else(|| misuse(INVALID_VALUE, Kind::DoubleFree, message))?;
    Ok(())
}

impl State {
    fn user_object(&mut self, handle: Handle) -> Outcome<&mut UserObject> {
        let stale = self.stale("user object", handle);
        self.user_objects.get_mut(&handle).ok_or(stale)
    }

    pub(super) fn hold_objects(&mut self, objects: &[Handle]) {
        for &handle in objects {
            self.user_objects
                .entry(handle)
                .and_modify(|it| it.holders += 1);
        }
    }

    /// Ends one hold on each object, by a holder that is ordered after `clock`.
    pub fn release_objects(&mut self, objects: &[Handle], clock: &Clock) {
        for &handle in objects {
            self.user_objects.entry(handle).and_modify(|object| {
                object.holders -= 1;
                object.clock.join(clock);
            });
            self.destroy_if_unused(handle);
        }
    }

    /// The destructor gets a thread of its own, as a host function does.
    fn destroy_if_unused(&mut self, handle: Handle) {
        let is_unused = |it: &UserObject| it.owned == 0 && it.holders == 0;
        if self.user_objects.get(&handle).is_some_and(is_unused)
            && let Some(object) = self.user_objects.remove(&handle)
            && let Some(shared) = self.owner.upgrade()
        {
            // The destructor may tell any thread that those launches have ended.
            self.learn(&object.clock);
            let run = move || {
                // SAFETY: the program that made the object vouched for the destructor and for its data.
                as_callback(|| unsafe { (object.destructor)(object.data) });
                lock(&shared.state).destructors -= 1;
                shared.changed.notify_all();
            };
            let thread = std::thread::Builder::new().name("cuda-sim-destructor".into());
            self.destructors += usize::from(thread.spawn(run).is_ok());
        }
    }
}

impl Session<'_> {
    pub fn object_create(
        &mut self,
        out: Out<Handle>,
        data: usize,
        destructor: Option<HostFunction>,
        count: u32,
        flags: u32,
    ) -> Outcome {
        check_argument(
            flags == NO_DESTRUCTOR_SYNC,
            "flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC",
        )?;
        let object = UserObject {
            destructor: destructor.ok_or_else(|| bad_argument("a null destructor"))?,
            data,
            owned: check_count(count)?,
            holders: 0,
            clock: Clock::default(),
        };
        let handle = self.new_handle();
        out.set(handle)?;
        self.user_objects.insert(handle, object);
        Ok(())
    }

    pub fn object_retain(&mut self, object: Handle, count: u32) -> Outcome {
        self.user_object(object)?.owned += check_count(count)?;
        Ok(())
    }

    pub fn object_release(&mut self, object: Handle, count: u32) -> Outcome {
        subtract(&mut self.user_object(object)?.owned, check_count(count)?)?;
        self.destroy_if_unused(object);
        Ok(())
    }

    pub fn graph_retain_object(
        &mut self,
        graph: Handle,
        object: Handle,
        count: u32,
        flags: u32,
    ) -> Outcome {
        check_argument(flags <= MOVE, "unknown flags")?;
        let count = check_count(count)?;
        self.graph(graph)?;
        let moved = if flags == MOVE { count } else { 0 };
        subtract(&mut self.user_object(object)?.owned, moved)?;
        let references = self.graph(graph)?.objects.entry(object).or_default();
        *references += count;
        if *references == count {
            self.hold_objects(&[object]);
        }
        Ok(())
    }

    pub fn graph_release_object(&mut self, graph: Handle, object: Handle, count: u32) -> Outcome {
        let objects = &mut self.graph(graph)?.objects;
        subtract(
            objects.get_mut(&object).unwrap_or(&mut 0),
            check_count(count)?,
        )?;
        if objects.get(&object) == Some(&0) {
            objects.remove(&object);
            self.release_objects(&[object], &Clock::default());
        }
        Ok(())
    }
}
