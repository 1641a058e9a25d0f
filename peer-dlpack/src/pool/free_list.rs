//! Resources between moves, each with the moves that may still be using it.

use std::sync::Mutex;

use cuda_safe::internal::{Fence, Fences, Kind, StreamInfo, drop_after, lock};
use smallvec::SmallVec;

/// A resource, which outlives the moves in `busy`.
struct Item<T> {
    value: T,
    /// Oldest first.
    busy: Fences,
    /// The caller's stream in its last move. Only a hint, since a handle can be reused.
    caller: Option<StreamInfo>,
}

impl<T: Send + 'static> Item<T> {
    fn is_idle(&mut self) -> bool {
        self.busy.retain(|fence| !fence.is_over());
        self.busy.is_empty()
    }

    fn release(mut self) {
        if !self.is_idle() {
            let device = self.busy[0].device();
            drop_after((Kind::Buffer, device, 0), &self.busy, None, self.value);
        }
    }
}

/// The resources that no move has leased, oldest first.
pub(super) struct FreeList<T: Send + 'static>(Mutex<Vec<Item<T>>>);

/// Resources that one move has to itself while it is queued. Dropping it gives them back.
pub(crate) struct Lease<'a, T: Send + 'static> {
    list: &'a FreeList<T>,
    items: SmallVec<[Item<T>; 1]>,
    /// If false, they are released once idle.
    pub(crate) is_reusable: bool,
}

impl<T: Send + 'static> FreeList<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// A lease that is still empty.
    pub(super) fn lease(&self) -> Lease<'_, T> {
        Lease {
            list: self,
            items: SmallVec::new(),
            is_reusable: true,
        }
    }

    /// How many are still busy with moves on the stream `caller`.
    pub(super) fn busy_on(&self, caller: StreamInfo) -> usize {
        let is_held = |item: &mut Item<T>| item.caller == Some(caller) && !item.is_idle();
        lock(&self.0)
            .iter_mut()
            .map(is_held)
            .filter(|&it| it)
            .count()
    }

    /// Removes the idle resources that are `unwanted`, but for the `kept` newest. The caller drops
    /// them, outside the lock.
    pub(super) fn remove_idle(&self, kept: usize, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut items = lock(&self.0);
        let older = ..items.len().saturating_sub(kept);
        let idle = items.extract_if(older, |item| unwanted(&item.value) && item.is_idle());
        idle.map(|item| item.value).collect()
    }
}

impl<T: Send + 'static> Lease<'_, T> {
    /// Takes one that `fits` and delays no move on the stream `caller`: last used there, or idle.
    /// The stream's own come first, so that a stalled stream does not collect them all.
    pub(super) fn take_ready(
        &mut self,
        caller: Option<StreamInfo>,
        fits: impl Fn(&T) -> bool,
    ) -> bool {
        let is_own = |item: &Item<T>| caller.is_some() && item.caller == caller;
        self.take_last(|item| is_own(item) && fits(&item.value))
            || self.take_last(|item| fits(&item.value) && item.is_idle())
    }

    /// Takes the one that `fits` whose move was queued last. The oldest is the likeliest to be stalled.
    pub(super) fn take_busy(&mut self, fits: impl Fn(&T) -> bool) -> bool {
        self.take_last(|item| fits(&item.value))
    }

    fn take_last(&mut self, wanted: impl FnMut(&mut Item<T>) -> bool) -> bool {
        let mut items = lock(&self.list.0);
        let Some(index) = items.iter_mut().rposition(wanted) else {
            return false;
        };
        let mut item = items.remove(index);
        drop(items);
        item.is_idle();
        self.items.push(item);
        true
    }

    /// Adds a new one.
    pub(super) fn push(&mut self, value: T) {
        self.items.push(Item {
            value,
            busy: Fences::new(),
            caller: None,
        });
    }

    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = &T> {
        self.items.iter().map(|item| &item.value)
    }

    /// The first. A lease that a pool has handed out is never empty.
    pub(crate) fn get(&self) -> &T {
        &self.items[0].value
    }

    /// The earlier moves that may still use them.
    pub(crate) fn busy(&self) -> impl Iterator<Item = &Fence> {
        self.items.iter().flat_map(|item| &item.busy)
    }

    /// Notes a move on the stream `caller`, which follows those in [`busy`](Self::busy).
    pub(crate) fn set_busy(&mut self, fence: &Fence, caller: Option<StreamInfo>) {
        for item in &mut self.items {
            item.busy.retain(|earlier| !fence.supersedes(earlier));
            item.busy.push(fence.clone());
            item.caller = caller;
        }
    }
}

impl<T: Send + 'static> Drop for Lease<'_, T> {
    fn drop(&mut self) {
        match self.is_reusable {
            true => lock(&self.list.0).extend(self.items.drain(..).rev()),
            false => self.items.drain(..).for_each(Item::release),
        }
    }
}

impl<T: Send + 'static> Drop for FreeList<T> {
    fn drop(&mut self) {
        let items = self.0.get_mut().unwrap_or_else(|it| it.into_inner());
        items.drain(..).for_each(Item::release);
    }
}
