//! The segments of this process, and what becomes of them in a forked child.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::os::fd::RawFd;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Weak};

use cuda_safe::Device;
use cuda_safe::internal::lock;

use super::Segment;

/// An identity, and the GPU that this process sees the memory on.
pub(super) type Key = (u128, Option<Device>);

/// No segment and no kept descriptor is dropped under its lock.
#[derive(Default)]
pub(super) struct Registry {
    by_address: BTreeMap<u64, Weak<Segment>>,
    by_key: HashMap<Key, Weak<Segment>>,
    /// The segment that new host tensors share, and how much of it they have.
    pub(super) slab: (Weak<Segment>, usize),
    /// The open descriptors that a forked child must not hold.
    pub(super) private: BTreeSet<RawFd>,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    // SAFETY: the handlers do not unwind, and the child's makes only calls that are safe there.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    Mutex::default()
});

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

/// Forked workers share host tensors, so no other thread may have the lock during a fork.
extern "C" fn before_fork() {
    let _ = HELD.try_with(|held| held.set(Some(Registry::get())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut registry)) = HELD.try_with(Cell::take) else {
        return;
    };
    // Else parent and child would hand out the same bytes.
    mem::forget(mem::take(&mut registry.slab));
    // Their owners close them later, so each number must stay open, on something harmless.
    // SAFETY: the registry lists only open descriptors, and the new one is ours.
    unsafe {
        let harmless = libc::eventfd(0, libc::EFD_CLOEXEC);
        for &private in &registry.private {
            libc::dup3(harmless, private, libc::O_CLOEXEC);
        }
        libc::close(harmless);
    }
}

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
