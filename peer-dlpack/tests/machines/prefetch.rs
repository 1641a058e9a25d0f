//! The prefetcher behind `offload`. A "layer" here copies its weight out of the ring, and the
//! machine reports any load that is not ordered against that.

use peer_dlpack::cuda_safe::Stream;
use peer_dlpack::internal::{Prefetcher, pin_within};
use peer_dlpack::{Result, RouteChoice, RouteKind};

use crate::PEER_MODES;
use crate::common::*;
use crate::failed_calls::{UNKNOWN, assert_no_violation, failing, for_every_n};

const SIZES: [usize; 9] = [9000, 100, 4096, 12_000, 513, 7000, 12_288, 3000, 8000];
const RING: usize = 36 * KIB;

struct Model<'w> {
    prefetcher: Prefetcher,
    world: &'w World,
    ring: Block<'w>,
    streams: [Stream; 2],
    seeds: [u64; SIZES.len()],
    /// What each use read, and what it should have.
    outputs: Vec<(Block<'w>, Vec<u8>)>,
    spare_outputs: Vec<Block<'w>>,
}

impl<'w> Model<'w> {
    /// Up to `pinned` bytes of a store on the host are pinned.
    fn new(world: &'w World, store: Place, pinned: usize, ring_bytes: usize) -> Self {
        let seeds = std::array::from_fn(|it| 2 * it as u64);
        let weight = |it: usize| world.tensor(store, &pattern(SIZES[it], seeds[it]));
        let mut weights = Vec::from_iter((0..SIZES.len()).map(weight));
        pin_within(&world.mover, (&mut weights, 0), pinned, &|| false).unwrap();
        let ring = world.block(Place::Plain(0), ring_bytes, 99);
        Self {
            prefetcher: Prefetcher::new(&world.mover, weights, ring.whole(), RouteChoice::Auto)
                .unwrap(),
            world,
            ring,
            streams: [world.new_stream(0), world.new_stream(0)],
            seeds,
            outputs: Vec::new(),
            spare_outputs: Vec::new(),
        }
    }

    /// One operation on `weights`.
    fn run(&mut self, weights: &[usize], stream: usize) -> Result<()> {
        let stream = &*self.streams[stream];
        let offsets = self.prefetcher.acquire(weights, Some(stream), None)?;
        let mut queued = Ok(());
        for (&weight, offset) in weights.iter().zip(offsets) {
            let new = || Block::new(self.world, Place::Plain(0), 12_288);
            let output = self.spare_outputs.pop().unwrap_or_else(new);
            let source = self.ring.address + offset.expect("it fits") as u64;
            // SAFETY: the weight is acquired, and both blocks outlive the model's work.
            let copied = unsafe { stream.copy_raw(output.address, source, SIZES[weight]) };
            let len = if copied.is_ok() { SIZES[weight] } else { 0 };
            self.outputs
                .push((output, pattern(len, self.seeds[weight])));
            queued = queued.and(copied);
        }
        let released = self.prefetcher.release(weights, Some(stream));
        Ok(queued?).and(released)
    }

    fn pass(&mut self, order: &[usize]) -> Result<()> {
        order.iter().try_for_each(|&it| self.run(&[it], 0))
    }

    fn update(&mut self, weight: usize, seed: u64) {
        let stream = &*self.streams[1];
        let values = self.world.block(Place::Plain(0), SIZES[weight], seed);
        let offset = self
            .prefetcher
            .acquire(&[weight], Some(stream), None)
            .unwrap()[0];
        // As with a resident weight, its user orders a write after the reads.
        stream.join(&self.streams[0]).unwrap();
        let target = self.ring.address + offset.unwrap() as u64;
        // SAFETY: the weight is acquired, and the write back waits for this copy.
        unsafe { stream.copy_raw(target, values.address, values.len) }.unwrap();
        self.prefetcher.write_back(weight, Some(stream)).unwrap();
        self.prefetcher.release(&[weight], Some(stream)).unwrap();
        self.seeds[weight] = seed;
    }

    #[track_caller]
    fn assert_exact(&mut self, case: impl std::fmt::Debug) {
        self.streams.iter().for_each(|it| it.synchronize().unwrap());
        for (output, expected) in self.outputs.drain(..) {
            assert_same(&output.read()[..expected.len()], &expected, &case);
            self.spare_outputs.push(output);
        }
    }

    fn uploaded(&self) -> u64 {
        let mut stats = self.world.mover.stats().into_iter();
        stats.find(|it| it.0 == RouteKind::Upload).unwrap().1.bytes
    }
}

#[test]
fn any_order_on_any_stream_is_exact_from_every_store_over_every_link() {
    let on_gpus = PEER_MODES.map(|spec| (spec, Place::Plain(1), 0));
    let others = [
        ("pool_peer=drop", Place::Pooled(1), 0),
        ("", Place::Plain(0), 0),
        ("", Place::Pinned, usize::MAX),
        ("", Place::Pageable, usize::MAX),
        ("", Place::Pageable, 20_000),
        ("pinned=15000", Place::Pageable, usize::MAX),
    ];
    for (seed, case @ (spec, store, pinned)) in on_gpus.into_iter().chain(others).enumerate() {
        for ring_bytes in [24 * KIB + 512, RING] {
            let world = World::simulated(spec);
            let mut model = Model::new(&world, store, pinned, ring_bytes);
            for (step, dice) in pattern(450, 2 * seed as u64).chunks(3).enumerate() {
                let (next, any) = (step % SIZES.len(), usize::from(dice[1]) % SIZES.len());
                let stream = usize::from(dice[2] < 60);
                match dice[0] {
                    0..180 => model.run(&[next], stream).unwrap(),
                    180..220 => model.run(&[any], stream).unwrap(),
                    220..245 => model.run(&[any, (any + 3) % SIZES.len()], stream).unwrap(),
                    _ => model.update(any, 100 + 2 * step as u64),
                }
            }
            model.assert_exact(case);
            model.prefetcher.finish(None).unwrap();
        }
    }
}

#[test]
fn a_learnt_order_is_loaded_ahead_and_each_byte_once() {
    let in_turn = Vec::from_iter(0..SIZES.len());
    // Weight 0 is tied, 1 and 7 are skipped, and 2 and 4 alternate as experts do.
    let awkward = [0, 6, 5, 2, 4, 2, 4, 2, 4, 3, 8, 0];
    for order in [&in_turn[..], &awkward] {
        let world = World::simulated("");
        let mut model = Model::new(&world, Place::Pageable, usize::MAX, RING);
        (0..4).for_each(|_| model.pass(order).unwrap());
        let start = model.uploaded();
        (0..10).for_each(|_| model.pass(order).unwrap());
        let used = (0..SIZES.len()).filter(|it| order.contains(it));
        let pass_bytes = used.map(|it| SIZES[it] as u64).sum::<u64>();
        assert!(model.uploaded() - start <= 10 * pass_bytes + RING as u64);

        // With every later load failing, the next weight must be there already.
        let mut distinct = order.to_vec();
        distinct.dedup();
        for step in 0..distinct.len() {
            (0..3).for_each(|_| model.pass(order).unwrap());
            model.pass(&order[..step]).unwrap();
            world.machine().fail_always("cuMemcpyAsync", UNKNOWN);
            let stream = Some(&*model.streams[0]);
            let acquired = model.prefetcher.acquire(&order[step..=step], stream, None);
            world.machine().clear_failures();
            acquired.unwrap_or_else(|it| panic!("step {step} of {order:?}: {it}"));
            model
                .prefetcher
                .release(&order[step..=step], stream)
                .unwrap();
            model.pass(&order[step + 1..]).unwrap();
        }
        model.assert_exact(order);
    }
}

#[test]
fn passes_over_pinned_weights_queue_behind_a_stalled_stream() {
    let world = World::simulated("");
    let mut model = Model::new(&world, Place::Pageable, usize::MAX, RING);
    let stall = Stall::new(&model.streams[0]);
    (0..3).for_each(|_| model.pass(&[0, 1, 2, 3, 4, 5, 6, 7, 8]).unwrap());
    world.let_work_run();
    stall.release();
    model.assert_exact(());
}

#[test]
fn weights_that_do_not_fit_together_get_no_place() {
    let world = World::simulated("");
    let mut model = Model::new(&world, Place::Pinned, usize::MAX, 13 * KIB);
    let stream = Some(&*model.streams[0]);
    let offsets = model.prefetcher.acquire(&[0, 6, 1], stream, None).unwrap();
    assert_eq!(offsets, [None, Some(0), Some(12_288)]);
    model.prefetcher.release(&[6, 1], stream).unwrap();
    model.run(&[0, 7], 0).unwrap();
    model.assert_exact(());
}

#[test]
fn any_call_of_a_pass_may_fail() {
    let order = [0, 3, 6, 5, 8, 2];
    for case @ (spec, store, pinned) in [
        ("", Place::Pageable, usize::MAX),
        ("", Place::Pageable, 0),
        ("peer=full", Place::Plain(1), 0),
        ("peer=corrupt", Place::Plain(1), 0),
    ] {
        let world = World::simulated(spec).warm();
        let mut model = Model::new(&world, store, pinned, RING);
        (0..3).for_each(|_| model.pass(&order).unwrap());
        model.assert_exact(case);
        for_every_n(|n| {
            let (_, has_fired) = failing(&world, (n, UNKNOWN), || model.pass(&order));
            model.pass(&order).unwrap();
            model.assert_exact((case, n));
            assert_no_violation(&world, (case, n));
            has_fired
        });
    }
}
