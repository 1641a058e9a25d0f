//! The segments of this process, by address and by identity.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Weak};

use cuda_safe::Device;
use cuda_safe::internal::lock;

use super::Segment;

/// An identity, and the GPU that this process sees the memory on.
pub(super) type Key = (u128, Option<Device>);

/// No segment is dropped under its lock.
#[derive(Default)]
pub(super) struct Registry {
    by_address: BTreeMap<u64, Weak<Segment>>,
    by_key: HashMap<Key, Weak<Segment>>,
    /// The segment that new host tensors share, how much of it they have, and whose it is.
    pub(super) slab: (Weak<Segment>, usize, u32),
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    thread_local! {
        static HELD: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
    }
    extern "C" fn hold() {
        let _ = HELD.try_with(|held| held.set(Some(Registry::get())));
    }
    extern "C" fn let_go() {
        let _ = HELD.try_with(Cell::take);
    }
    // Forked workers share host tensors, so no other thread may have the lock during a fork.
    // SAFETY: the handlers only lock and unlock, and do not unwind.
    unsafe { libc::pthread_atfork(Some(hold), Some(let_go), Some(let_go)) };
    Mutex::default()
});

impl Registry {
    pub(super) fn get() -> MutexGuard<'static, Self> {
        lock(&REGISTRY)
    }

    pub(super) fn add(segment: Segment) -> Arc<Segment> {
        let (segment, mut registry) = (Arc::new(segment), Self::get());
        (registry.by_address).insert(segment.addresses.start, Arc::downgrade(&segment));
        (registry.by_key).insert(segment.key(), Arc::downgrade(&segment));
        segment
    }

    pub(super) fn remove(segment: &Segment) {
        let (mut registry, key) = (Self::get(), segment.key());
        registry.by_address.remove(&segment.addresses.start);
        // The same memory may have been imported again meanwhile.
        if (registry.by_key.get(&key)).is_some_and(|it| it.strong_count() == 0) {
            registry.by_key.remove(&key);
        }
    }

    /// The last segment that starts at or before `address`.
    pub(super) fn before(address: u64) -> Option<Arc<Segment>> {
        Self::get()
            .by_address
            .range(..=address)
            .next_back()?
            .1
            .upgrade()
    }

    pub(super) fn known_as(key: Key) -> Option<Arc<Segment>> {
        Self::get().by_key.get(&key)?.upgrade()
    }
}
