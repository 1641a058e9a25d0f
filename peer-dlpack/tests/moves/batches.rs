//! Many tensors in one call.

use peer_dlpack::{DType, Device, Options, Tensor};

use crate::common::*;

#[test]
fn hundreds_of_mixed_sizes_tour_the_devices() {
    let world = World::new();
    let size = |index: usize| [index * 3, 1, 40_000 + index, 0][index % 17 / 14 * (index % 4)];
    let all: Vec<_> = (0..600).map(|i| pattern(size(i), i as u64)).collect();
    let mut tensors: Vec<_> = all.iter().cloned().map(Tensor::from_vec).collect();
    for (device, route) in [
        ("0", "auto"),
        ("1", "auto"),
        ("1", "auto"),
        ("1", "staged"),
        ("0", "staged"),
        ("cpu", "auto"),
    ] {
        let options = Options::new().route(route.parse().unwrap());
        let device = device.parse().unwrap();
        tensors = world.mover.to_many(&tensors, device, &options).unwrap();
        assert_eq!(tensors.len(), all.len());
        for (index, (tensor, bytes)) in tensors.iter().zip(&all).enumerate() {
            assert_same(&world.peek(tensor), bytes, (device, route, index));
        }
    }
}

#[test]
fn one_batch_may_take_every_route_at_once() {
    let world = World::new().limited_to(TINY_LIMIT);
    let stream = world.new_stream(1);
    for options in [blocking(), Options::new().on(&stream)] {
        let (mut dsts, mut srcs, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (from, to, _)) in WAYS.into_iter().cycle().take(36).enumerate() {
            let bytes = pattern(1 + index * 997, index as u64);
            srcs.push(world.tensor(from, &bytes));
            dsts.push(world.tensor(to, &vec![0; bytes.len()]));
            all.push(bytes);
        }
        world.mover.copy_many(&mut dsts, &srcs, &options).unwrap();
        stream.synchronize().unwrap();
        for (index, (dst, bytes)) in dsts.iter().zip(&all).enumerate() {
            assert_same(&world.peek(dst), bytes, index);
        }
    }
}

#[test]
fn every_source_is_read_before_another_pair_overwrites_it() {
    const PART: usize = 10_000;
    let world = World::new();
    for place in [Place::Pageable, Place::Pinned, Place::Plain(0)] {
        let block = world.block(place, 3 * PART, 1);
        let part = |index: usize| block.view(&View::bytes(PART).at(index * PART));
        let (mut dsts, srcs) = ([0, 1, 2].map(part), [2, 0, 1].map(part));
        (world.mover.copy_many(&mut dsts, &srcs, &blocking())).unwrap();
        let mut wanted = pattern(3 * PART, 1);
        wanted.rotate_right(PART);
        assert_same(&block.read(), &wanted, place);
    }
}

#[test]
fn an_empty_batch_does_nothing() {
    let world = World::new();
    let copies = world.mover.to_many(&[], Device::Cuda(0), &blocking());
    assert!(copies.unwrap().is_empty());
    world.mover.copy_many(&mut [], &[], &blocking()).unwrap();
}

#[test]
fn dropping_one_result_frees_its_memory_and_no_other() {
    let world = World::new();
    let bytes = pattern(MIB, 1);
    let srcs: Vec<_> = (0..4).map(|_| Tensor::from_vec(bytes.clone())).collect();
    let copies = world.mover.to_many(&srcs, Device::Cuda(0), &blocking());
    let mut copies = copies.unwrap();
    let address = copies.remove(1).address();
    world.mover.trim().unwrap();
    assert_eq!(world.cuda.pointer_info(address).unwrap(), None);
    for copy in &copies {
        assert_same(&world.peek(copy), &bytes, "a survivor");
    }
}

#[test]
fn small_tensors_share_transfers() {
    let world = World::simulated("peer=none").warm();
    let mut tensors: Vec<_> = (0..1000).map(|i| Tensor::from_vec(vec![i; 25])).collect();
    for device in [Device::Cuda(0), Device::Cuda(1), Device::Cpu] {
        world.machine().clear_calls();
        tensors = world.mover.to_many(&tensors, device, &blocking()).unwrap();
        let work = world.calls("cuMemcpy") + world.calls("cuLaunch");
        assert!(work < 20, "{work} copies and launches to {device}");
    }
    assert_eq!(tensors[999].as_slice::<i32>().unwrap(), [999; 25]);
}

/// Tensors of `size` bytes that follow each other in `block`.
fn parts_of(block: &Block<'_>, size: usize) -> Vec<Tensor> {
    let part = |index| block.view(&View::bytes(size).at(index * size));
    (0..block.len / size).map(part).collect()
}

#[test]
fn neighbours_move_exactly_within_one_allocation_and_across_several() {
    const SIZE: usize = 512;
    let world = World::new();
    let bytes = pattern(40 * SIZE, 1);
    let from_host =
        || -> Vec<_> { (bytes.chunks(SIZE).map(|it| Tensor::from_vec(it.to_vec()))).collect() };
    let staged = blocking().route("staged".parse().unwrap());
    // The driver places small allocations side by side.
    for per_block in [1, 7, 40] {
        let len = |first: usize| SIZE * per_block.min(40 - first);
        let blocks = |gpu| -> Vec<_> {
            let firsts = (0..40).step_by(per_block);
            firsts
                .map(|it| world.block(Place::Plain(gpu), len(it), 2))
                .collect()
        };
        let all = [blocks(0), blocks(1)];
        let [mut first, mut second] = (all.each_ref()).map(|it| {
            it.iter()
                .flat_map(|it| parts_of(it, SIZE))
                .collect::<Vec<_>>()
        });
        world
            .mover
            .copy_many(&mut first, &from_host(), &blocking())
            .unwrap();
        world.mover.copy_many(&mut second, &first, &staged).unwrap();
        let back = world
            .mover
            .to_many(&second, Device::Cpu, &blocking())
            .unwrap();
        for tensors in [&first, &second, &back] {
            let got: Vec<_> = tensors.iter().flat_map(|it| world.peek(it)).collect();
            assert_same(&got, &bytes, per_block);
        }
    }
}

#[test]
fn gaps_between_near_neighbours_stay_as_they_are() {
    let world = World::new();
    for (size, step) in [(100, 128), (100, 100), (64, 128)] {
        let block = world.block(Place::Plain(0), 20 * step, 1);
        let part = |index| block.view(&View::bytes(size).at(index * step));
        let mut dsts: Vec<_> = (0..20).map(part).collect();
        let srcs: Vec<_> = (0..20_u8)
            .map(|it| Tensor::from_vec(vec![it; size]))
            .collect();
        world
            .mover
            .copy_many(&mut dsts, &srcs, &blocking())
            .unwrap();
        let mut wanted = pattern(20 * step, 1);
        (wanted.chunks_mut(step).zip(0_u8..)).for_each(|(part, it)| part[..size].fill(it));
        assert_same(&block.read(), &wanted, (size, step));
    }
}

#[test]
fn a_destination_that_is_listed_twice_holds_its_last_source() {
    let world = World::new().warm();
    for from in [Place::Pageable, Place::Pinned, Place::Plain(1)] {
        let block = world.block(Place::Plain(0), 8 * KIB, 0);
        let mut dsts = parts_of(&block, KIB);
        dsts.extend(parts_of(&block, KIB));
        let bytes = pattern(16 * KIB, 1);
        let srcs: Vec<_> = bytes.chunks(KIB).map(|it| world.tensor(from, it)).collect();
        let options = blocking().route("staged".parse().unwrap());
        world.mover.copy_many(&mut dsts, &srcs, &options).unwrap();
        assert_same(&block.read(), &bytes[8 * KIB..], from);
    }
}

#[test]
fn overlapping_destinations_are_written_in_turn_whatever_the_layouts() {
    let world = World::new().warm();
    let (flat, gapped) = (View::bytes(KIB), View::new(DType::U8, &[KIB], &[2]));
    for from in [Place::Pageable, Place::Pinned, Place::Plain(1)] {
        let block = world.block(Place::Plain(0), 2 * KIB, 0);
        let sources: Vec<_> = (1..=7).map(|it| world.block(from, 2 * KIB, it)).collect();
        let srcs: Vec<_> = sources.iter().map(|it| it.view(&gapped)).collect();
        let mut dsts: Vec<_> = (0..6).map(|_| block.view(&flat)).collect();
        dsts.push(block.view(&gapped));
        let options = blocking().route("staged".parse().unwrap());
        world.mover.copy_many(&mut dsts, &srcs, &options).unwrap();
        let sixth = flat.filled(pattern(2 * KIB, 0), &gapped, &sources[5].read());
        let wanted = gapped.filled(sixth, &gapped, &sources[6].read());
        assert_same(&block.read(), &wanted, from);
    }
}
