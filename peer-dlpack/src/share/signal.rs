//! Telling a receiver that the sender's queued work has ended, through flags in a shared host page.
//!
//! A page has a counter for each slot, and beside it the value at which that slot failed. A stream
//! of the sender raises the counter, and one of the receiver waits for it. Either host can fail the
//! signal with no driver call: the sender's after a fault, the receiver's when the sender has died.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use cuda_safe::internal::{SharedMemory, get_or_make, lock};
use cuda_safe::{Context, Flag, FlagArray, Until};

use super::descriptor::duplicate;
use super::{refused, refused_descriptor};
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::Arrival;

const SLOTS: usize = 512;
const BYTES: usize = 2 * SLOTS * size_of::<u32>();
/// How many senders' pages stay registered. Unregistering one waits for the whole GPU.
const MOST_KEPT: usize = 64;

struct SignalPage {
    id: u128,
    memory: SharedMemory,
    /// The counters as streams see them, once one has needed them.
    flags: OnceLock<FlagArray<u32>>,
}

impl SignalPage {
    fn import(descriptor: &OwnedFd) -> Result<Self> {
        let map = || {
            Ok(Self {
                id: SharedMemory::identify(descriptor.as_fd())?.0,
                memory: SharedMemory::import(descriptor.as_fd(), BYTES)?,
                flags: OnceLock::new(),
            })
        };
        map().map_err(refused_descriptor)
    }
}

/// One value of one slot.
#[derive(Clone)]
pub(crate) struct Signal {
    page: Arc<SignalPage>,
    pub(crate) slot: u32,
    pub(crate) value: u32,
}

impl Signal {
    /// The signal that a message names, in the page of `descriptor`.
    pub(crate) fn import(descriptor: &OwnedFd, (slot, value): (u32, u32)) -> Result<Self> {
        if slot as usize >= SLOTS {
            return Err(refused("names a flag outside its page"));
        }
        let page = Arc::new(SignalPage::import(descriptor)?);
        Ok(Self { page, slot, value })
    }

    fn counter(&self) -> &AtomicU32 {
        &self.page.memory.words()[self.slot as usize]
    }

    fn failed_at(&self) -> &AtomicU32 {
        &self.page.memory.words()[SLOTS + self.slot as usize]
    }

    pub(crate) fn until(&self) -> Until<u32> {
        Until::AtLeast(self.value)
    }

    fn has_come(&self) -> bool {
        self.until().is_met_by(self.counter().load(SeqCst))
    }

    /// The counter, for streams. `descriptor` is the page's.
    pub(crate) fn flag(&self, context: &Context, descriptor: &OwnedFd) -> Result<&Flag<u32>> {
        let register = || context.import_host_flags(descriptor, SLOTS);
        Ok(&get_or_make(&self.page.flags, register)?[self.slot as usize])
    }

    /// Raises the counter from the host.
    pub(crate) fn raise(&self) {
        self.counter().fetch_max(self.value, SeqCst);
    }

    /// Ends the wait with an error, and says so, unless the signal has come.
    pub(crate) fn fail(&self) -> bool {
        let is_pending = !self.has_come();
        if is_pending {
            // First, so that whoever sees the wait pass also sees why.
            self.failed_at().store(self.value, SeqCst);
            self.raise();
        }
        is_pending
    }
}

impl Arrival for Signal {
    fn outcome(&self) -> Option<Result<()>> {
        self.has_come().then(|| match self.failed_at().load(SeqCst) == self.value {
            false => Ok(()),
            true => Err(Error::new(
                ErrorKind::Disconnected,
                "the process that sent a tensor died or failed before it had written it, so its \
                 elements are not valid; a sender that gives a stream must synchronize before it exits",
            )),
        })
    }
}

/// A mover's own pages, and those of its recent senders.
#[derive(Default)]
pub(crate) struct Signals {
    own: Mutex<Vec<OwnPage>>,
    /// The most recently used is last.
    senders: Mutex<VecDeque<Arc<SignalPage>>>,
}

struct OwnPage {
    page: Arc<SignalPage>,
    descriptor: OwnedFd,
    /// The last value that each slot has promised.
    promised: Vec<u32>,
}

impl Signals {
    /// A new signal, which the caller must raise or fail, and a descriptor of its page.
    pub(crate) fn promise(&self) -> Result<(Signal, OwnedFd)> {
        let mut pages = lock(&self.own);
        loop {
            for own in pages.iter_mut() {
                let (counters, failures) = own.page.memory.words().split_at(SLOTS);
                // A slot is retired before a wait for its first value could see a wrap-around.
                let is_free = |&slot: &usize| {
                    let last = own.promised[slot];
                    let is_sound = failures[slot].load(SeqCst) == 0 && last < i32::MAX as u32;
                    counters[slot].load(SeqCst) == last && is_sound
                };
                if let Some(slot) = (0..SLOTS).find(is_free) {
                    let (page, descriptor) = (Arc::clone(&own.page), duplicate(&own.descriptor)?);
                    own.promised[slot] += 1;
                    let (slot, value) = (slot as u32, own.promised[slot]);
                    return Ok((Signal { page, slot, value }, descriptor));
                }
            }
            let descriptor = SharedMemory::create(BYTES)?.1;
            pages.push(OwnPage {
                page: Arc::new(SignalPage::import(&descriptor)?),
                descriptor,
                promised: vec![0; SLOTS],
            });
        }
    }

    /// Moves `signal` onto the page that is kept for its sender, which is registered only once.
    pub(crate) fn keep_page_of(&self, signal: &mut Signal) {
        let mut senders = lock(&self.senders);
        let known = senders.iter().position(|it| it.id == signal.page.id);
        if let Some(known) = known.and_then(|index| senders.remove(index)) {
            signal.page = known;
        }
        senders.push_back(Arc::clone(&signal.page));
        let _oldest = (senders.len() > MOST_KEPT).then(|| senders.pop_front());
    }

    /// Lets go of every page. A signal that is pending keeps its own.
    pub(crate) fn trim(&self) {
        lock(&self.own).clear();
        lock(&self.senders).clear();
    }
}
