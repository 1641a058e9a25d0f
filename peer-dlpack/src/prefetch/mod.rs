//! Streams weights through a ring on the GPU, ahead of their use.
//!
//! A caller acquires the weights of one operation, queues it, and releases them. Streams order each
//! load after the last use of the bytes that it overwrites, and each use after its load, so the host
//! waits for neither. A wrong guess of what comes next costs time, and never a byte.
//!
//! `budget` says what streams at all, `order` what comes next, `ring` where it goes, and `loader`
//! copies it there.

mod budget;
mod loader;
mod order;
mod ring;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::mem;
use std::sync::Arc;

use cuda_safe::StreamRef;
use cuda_safe::internal::{Fence, Fences, Interrupt, StreamInfo, ensure_not_capturing};
use smallvec::SmallVec;

pub use self::budget::{Placement, Weights};
use self::loader::{Load, Loader};
use self::order::UseOrder;
use self::ring::Ring;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::mover::Mover;
use crate::options::Options;
use crate::route::RouteChoice;
use crate::tensor::{Tensor, Use, pending_fences};

/// As PyTorch aligns a tensor, since cuBLAS picks its kernel by the address.
const ALIGNMENT: usize = 512;

/// A weight that has a place in the ring.
struct Placed {
    offset: usize,
    /// None until it is started.
    load: Option<Arc<Load>>,
    /// Acquisitions that are not yet released.
    holders: usize,
    /// The last use on each stream.
    uses: SmallVec<[(StreamInfo, Fence); 1]>,
}

/// The weights that stream, and their ring. Each call takes the stream of the operation, which is
/// none only for a ring on the host.
pub struct Prefetcher {
    sizes: Vec<usize>,
    placed: Vec<Option<Placed>>,
    ring: Ring,
    order: UseOrder,
    loader: Loader,
    /// What the next load must follow.
    evicted: Vec<Fence>,
    /// The weights that the present round may not evict have its number here.
    kept_in: Vec<u64>,
    round: u64,
}

impl Prefetcher {
    /// The tensors must be dense bytes of one axis, with no pending work. It starts no load yet.
    pub fn new(
        mover: &Mover,
        weights: Vec<Tensor>,
        ring: Tensor,
        route: RouteChoice,
    ) -> Result<Self> {
        let is_bytes = |it: &Tensor| {
            (it.dtype(), it.shape().len()) == (DType::U8, 1) && it.layout.is_row_major()
        };
        if !(is_bytes(&ring) && weights.iter().all(|it| is_bytes(it) && !it.is_empty())) {
            return Err(Error::argument(
                "weights and their ring must be dense bytes",
            ));
        }
        // Prove the link now, and not in the middle of a pass.
        for weight in weights.iter().filter(|it| it.device() != Device::Cpu) {
            mover.route(weight.device(), ring.device(), &Options::new().route(route))?;
        }
        let sizes = Vec::from_iter(
            weights
                .iter()
                .map(|it| it.len().next_multiple_of(ALIGNMENT)),
        );
        Ok(Self {
            placed: sizes.iter().map(|_| None).collect(),
            kept_in: vec![0; sizes.len()],
            ring: Ring::new(ring.len()),
            order: UseOrder::new(sizes.clone(), ring.len()),
            loader: Loader::new(mover, weights, ring, route)?,
            evicted: Vec::new(),
            round: 0,
            sizes,
        })
    }

    /// Orders `stream` after the arrival of distinct `weights`, and gives their offsets in the ring.
    /// Those are theirs until [`release`](Self::release). One that finds no room has none.
    pub fn acquire(
        &mut self,
        weights: &[usize],
        stream: Option<&StreamRef>,
        interrupt: Interrupt<'_>,
    ) -> Result<Vec<Option<usize>>> {
        self.check(weights)?;
        stream.map_or(Ok(()), ensure_not_capturing)?;
        weights.iter().for_each(|&it| self.order.note(it));
        self.place_all(weights);
        weights.iter().for_each(|&it| self.start(it));
        self.prefetch(weights);
        for &weight in weights {
            self.wait_for(weight, stream, interrupt)?;
        }
        let hold = |&weight: &usize| {
            let placed = self.placed[weight].as_mut()?;
            placed.holders += 1;
            Some(placed.offset)
        };
        Ok(weights.iter().map(hold).collect())
    }

    /// Notes that all work on the `weights` that had an offset has been queued on `stream`.
    pub fn release(&mut self, weights: &[usize], stream: Option<&StreamRef>) -> Result<()> {
        self.check(weights)?;
        let usage = stream.map(|it| (it.stream_info(), self.record(it)));
        for &weight in weights {
            if let Some(placed) = &mut self.placed[weight] {
                placed.holders = placed.holders.saturating_sub(1);
                if let Some(usage) = &usage {
                    placed.uses.retain(|it| it.0 != usage.0);
                    placed.uses.push(usage.clone());
                }
            }
        }
        Ok(usage.map_or(Ok(()), |it| it.1.ensure_recorded())?)
    }

    /// Copies an acquired weight, which `stream` has changed, back to its store, and waits for that.
    pub fn write_back(&mut self, weight: usize, stream: Option<&StreamRef>) -> Result<()> {
        self.check(&[weight])?;
        let Some(placed) = &self.placed[weight] else {
            return Err(Error::argument(
                "only an acquired weight can be written back",
            ));
        };
        self.loader.flush(None)?;
        let options = stream.into_iter().fold(Options::new(), Options::on);
        self.loader.store(weight, placed.offset, options)
    }

    /// Forgets the ring's copy of a released weight. The next load follows the work now on `stream`,
    /// which may be writing to the store.
    pub fn invalidate(&mut self, weight: usize, stream: Option<&StreamRef>) -> Result<()> {
        self.check(&[weight])?;
        stream.map_or(Ok(()), ensure_not_capturing)?;
        let fence = stream.map(|it| self.record(it));
        self.evicted.extend(fence);
        self.evict_unless_held(weight);
        Ok(())
    }

    /// Blocks until nothing uses the ring or the stores any more.
    pub fn finish(&mut self, interrupt: Interrupt<'_>) -> Result<()> {
        (0..self.sizes.len()).for_each(|it| self.evict_unless_held(it));
        self.loader.flush(interrupt)?;
        let pending = pending_fences(self.loader.ring(), false)?;
        Ok(pending.iter().try_for_each(|it| it.wait(interrupt))?)
    }

    fn check(&self, weights: &[usize]) -> Result<()> {
        match weights.iter().find(|&&it| it >= self.sizes.len()) {
            Some(weight) => Err(Error::argument(format!("there is no weight {weight}"))),
            None => Ok(()),
        }
    }

    /// The end of the work on `stream`, which the ring's memory outlives.
    fn record(&self, stream: &StreamRef) -> Fence {
        let fence = Fence::record(&[stream], []);
        self.loader.ring().storage.note(&fence, Use::Read, &[]);
        fence
    }

    /// Finds room for as many of `weights` as fit together.
    fn place_all(&mut self, weights: &[usize]) {
        let mut largest_first = SmallVec::<[usize; 4]>::from_slice(weights);
        largest_first.sort_by_key(|&it| Reverse(self.sizes[it]));
        self.keep_only(weights, true);
        if largest_first.iter().all(|&it| self.place(it)) {
            return;
        }
        self.keep_only(weights, false);
        if largest_first.iter().all(|&it| self.place(it)) {
            return;
        }
        // They are in each other's way, so they start again from one end.
        weights.iter().for_each(|&it| self.evict_unless_held(it));
        self.ring.rewind();
        largest_first.iter().for_each(|&it| _ = self.place(it));
    }

    /// Starts the loads of what is expected next, as far as there is room.
    fn prefetch(&mut self, acquired: &[usize]) {
        self.keep_only(acquired, true);
        let mut room = self.loader.ring().len();
        let fits = |weight: &usize| {
            let left = room.checked_sub(self.sizes[*weight]);
            left.inspect(|&left| room = left).is_some()
        };
        let upcoming = self.order.upcoming().take(self.sizes.len());
        for weight in upcoming.take_while(fits).collect::<SmallVec<[usize; 32]>>() {
            if !self.place(weight) {
                return;
            }
            self.kept_in[weight] = self.round;
            self.start(weight);
        }
    }

    /// Begins a round in which `weights` stay, and if asked the others that are still in use.
    fn keep_only(&mut self, weights: &[usize], keeps_recent: bool) {
        self.round += 1;
        let recent = self.order.in_use().filter(|_| keeps_recent);
        for weight in recent.chain(weights.iter().copied()) {
            self.kept_in[weight] = self.round;
        }
    }

    /// Gives `weight` a place unless it has one, and says whether it now has.
    fn place(&mut self, weight: usize) -> bool {
        if self.placed[weight].is_some() {
            return true;
        }
        let is_held = |other: usize| self.placed[other].as_ref().is_some_and(|it| it.holders > 0);
        let is_kept = |other: usize| self.kept_in[other] == self.round || is_held(other);
        let Some(offset) = self.ring.find(self.sizes[weight], is_kept) else {
            return false;
        };
        let range = offset..offset + self.sizes[weight];
        let in_the_way: SmallVec<[_; 8]> = self.ring.within(range.clone()).collect();
        in_the_way
            .iter()
            .for_each(|it| self.evict_unless_held(it.0));
        self.ring.insert(weight, range);
        self.placed[weight] = Some(Placed {
            offset,
            load: None,
            holders: 0,
            uses: SmallVec::new(),
        });
        true
    }

    fn evict_unless_held(&mut self, weight: usize) {
        if let Some(placed) = self.placed[weight].take_if(|it| it.holders == 0) {
            self.ring.remove(placed.offset);
            placed.load.inspect(|it| it.cancel());
            self.evicted.extend(placed.uses.into_iter().map(|it| it.1));
        }
    }

    fn start(&mut self, weight: usize) {
        if let Some(placed) = self.placed[weight].as_mut().filter(|it| it.load.is_none()) {
            let after = mem::take(&mut self.evicted);
            placed.load = Some(self.loader.load(weight, placed.offset, after));
        }
    }

    /// Orders `stream` after the load of `weight`. A load that failed may be an old prefetch, whose
    /// cause has gone, so it is tried once more.
    fn wait_for(
        &mut self,
        weight: usize,
        stream: Option<&StreamRef>,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let fences = match self.queued(weight, interrupt)? {
            Ok(fences) => fences,
            Err(_) => self.queued(weight, interrupt)??,
        };
        for stream in stream.iter() {
            (fences.iter()).try_for_each(|it| it.order_before(stream, false))?;
        }
        Ok(())
    }

    /// The outcome of the load of `weight`, once it is queued. One that failed is forgotten.
    fn queued(&mut self, weight: usize, interrupt: Interrupt<'_>) -> Result<Result<Fences>> {
        self.start(weight);
        let Some(Placed { load, .. }) = &mut self.placed[weight] else {
            return Ok(Ok(Fences::new()));
        };
        let outcome = match load {
            Some(load) => load.queued(interrupt)?.clone(),
            None => Ok(Fences::new()),
        };
        Ok(outcome.inspect_err(|_| *load = None))
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        let loads = self.placed.iter().flatten().flat_map(|it| &it.load);
        loads.for_each(|it| it.cancel());
    }
}
