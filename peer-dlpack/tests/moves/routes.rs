//! Dense tensors of every size, over every route.

use peer_dlpack::{DType, Device, Options, RouteChoice, RouteKind, Tensor};

use crate::common::*;

/// Each size goes between the same two blocks, one byte off their alignment if it is odd.
fn check_sizes(world: &World, ways: &[Way], sizes: &[usize]) {
    let room = sizes.iter().max().unwrap() + 2;
    let (source, blank) = (pattern(room, 1), pattern(room, 2));
    for &way @ (from, to, route) in ways {
        let from = Block::holding(world, from, &source);
        let to = Block::new(world, to, room);
        for &size in sizes {
            let (skip, options) = (size % 2, Options::new().route(route));
            let mut wanted = blank[..skip + size + 1].to_vec();
            to.write(0, &wanted);
            wanted[skip..][..size].copy_from_slice(&source[..size]);
            let mut dst = to.view(&View::bytes(size).at(skip));
            let src = from.view(&View::bytes(size));
            world.mover.copy(&mut dst, &src, &options).unwrap();
            let got = world.read(dst.device(), to.address, wanted.len());
            assert_same(&got, &wanted, (way, size));
        }
    }
}

fn around(edges: &[usize]) -> Vec<usize> {
    let near = |&edge: &usize| [edge - 1, edge, edge + 1];
    edges.iter().flat_map(near).collect()
}

#[test]
fn sizes_around_every_turn_of_a_tiny_ring() {
    let slots = [1, 2, 4, 5, 8, 9, 16, 64, 65, 257].map(|slots| slots * TINY_SLOT);
    let sizes = [around(&[1, 64]), around(&slots)].concat();
    check_sizes(&World::new().limited_to(TINY_LIMIT), &WAYS, &sizes);
}

#[test]
fn sizes_around_the_usual_chunks() {
    let sizes = around(&[256 * KIB, 512 * KIB, MIB, 4 * MIB]);
    check_sizes(&World::new(), &WAYS, &sizes);
}

#[test]
fn a_tensor_that_circles_the_full_ring() {
    let ways = [WAYS[1], WAYS[2], WAYS[8], WAYS[10]];
    check_sizes(&World::new(), &ways, &[72 * MIB + 1]);
}

#[test]
#[ignore = "needs two GPUs"]
fn every_size_on_two_gpus() {
    let sizes = around(&[1, 512 * KIB, 4 * MIB, 40 * MIB]);
    check_sizes(&World::with_two_gpus(), &WAYS, &sizes);
}

#[test]
fn every_kind_of_memory_reaches_every_other() {
    use Place::*;
    let host = [Pageable, Pinned, Registered, ManagedAsHost];
    let gpus = [0, 1].map(|gpu| [Managed(gpu), Plain(gpu), Pooled(gpu)]);
    let places = [&host[..], gpus.as_flattened()].concat();
    let to_each = |&from: &Place| places.iter().map(move |&to| (from, to, RouteChoice::Auto));
    let ways: Vec<_> = places.iter().flat_map(to_each).collect();
    check_sizes(&World::new(), &ways, &[1, RING_LEN + 1]);
}

#[test]
fn new_tensors_are_exact_aligned_and_where_asked() {
    let world = World::new();
    for size in [0, 1, 1000, MIB + 3] {
        let bytes = pattern(size, 5);
        let mut tensor = Tensor::from_vec(bytes.clone());
        for device in ["cpu", "0", "0", "1", "1", "0", "cpu", "1", "cpu"] {
            let device = device.parse().unwrap();
            let copy = world.mover.to(&tensor, device, &blocking()).unwrap();
            assert_eq!((copy.device(), copy.shape()), (device, &[size][..]));
            assert!(copy.address().is_multiple_of(256));
            assert!(size == 0 || copy.address() != tensor.address());
            assert_same(&world.peek(&copy), &bytes, (size, device));
            tensor = copy;
        }
    }
}

#[test]
fn a_dense_permutation_keeps_its_strides_and_others_become_row_major() {
    let world = World::new();
    let block = world.block(Place::Plain(0), 4 * 60, 1);
    for (strides, wanted) in [([1, 15, 3], [1, 15, 3]), ([1, 0, 3], [20, 5, 1])] {
        let view = View::new(DType::F32, &[3, 4, 5], &strides);
        for device in [Device::Cpu, Device::Cuda(0), Device::Cuda(1)] {
            let src = block.view(&view);
            let copy = world.mover.to(&src, device, &blocking()).unwrap();
            assert_eq!(copy.strides(), wanted);
            assert_eq!(src.result_strides(), wanted);
            let got = view.of_copy(&copy).gathered(&world.peek(&copy));
            assert_same(&got, &view.gathered(&block.read()), device);
        }
    }
}

#[test]
fn slices_walk_a_tensor_in_row_major_order() {
    let world = World::new();
    for place in [Place::Pageable, Place::Pinned, Place::Plain(1)] {
        for rows in [0, 3, 300] {
            let view = View::new(DType::U32, &[rows, 301], &[1, rows as isize + 1]);
            let block = world.block(place, 4 * 301 * (rows + 1), 1);
            let elements: Vec<u32> = (0..rows as u32 * 301).collect();
            let mut tensor = block.view(&view);
            world.mover.upload(&mut tensor, &elements).unwrap();
            let got = view.gathered(&block.read());
            assert_same(&got, bytemuck::cast_slice(&elements), (place, rows));

            let mut back = vec![u32::MAX; elements.len()];
            world.mover.download(&mut back, &tensor).unwrap();
            assert!(back == elements);
            assert!(world.mover.to_vec::<u32>(&tensor).unwrap() == elements);
        }
    }
}

#[test]
fn buffers_of_the_layer_below_become_tensors() {
    let world = World::new();
    let (stream, mover) = (world.new_stream(0), &world.mover);
    let mut pinned = world.context(0).alloc_pinned::<u32>(5000).unwrap();
    let mut buffer = stream.alloc::<u32>(5000).unwrap();
    stream.fill(&mut buffer, 7).unwrap();
    stream.copy(&mut pinned, &buffer).unwrap();
    stream.fill(&mut buffer, 8).unwrap();
    let on_gpu = Tensor::from_device_buffer(buffer, &world.new_stream(0)).unwrap();
    assert_eq!(mover.to_vec::<u32>(&on_gpu).unwrap(), [8; 5000]);
    let on_host = Tensor::from_pinned(pinned).unwrap();
    assert_eq!(on_host.as_slice::<u32>().unwrap(), [7; 5000]);
}

#[test]
fn packed_elements_are_rounded_up_once() {
    let world = World::new();
    let source = pattern(64, 1);
    for (bits, shape, bytes) in [(4, [3, 5], 8), (6, [3, 3], 7), (1, [1, 9], 2)] {
        let view = View::row_major(DType::new(17, bits, 1), &shape);
        for way @ (from, to, route) in WAYS {
            let src = Block::holding(&world, from, &source).view(&view);
            let to = Block::holding(&world, to, &[0; 64]);
            assert_eq!(src.byte_len(), bytes);
            let options = Options::new().route(route);
            (world.mover.copy(&mut to.view(&view), &src, &options)).unwrap();
            let got = to.read();
            assert_same(&view.gathered(&got), &view.gathered(&source), (way, bits));
            assert!(got[bytes..].iter().all(|&byte| byte == 0));
        }
    }
}

#[test]
fn overlapping_tensors_copy_as_if_through_a_temporary() {
    let world = World::new().limited_to(TINY_LIMIT);
    let matrix = |strides: [isize; 2]| View::new(DType::U16, &[100, 100], &strides);
    let (rows, last) = (matrix([100, 1]), 2 * (100 * 100 - 1));
    for place in [Place::Pageable, Place::Pinned, Place::Plain(1)] {
        for (dst, src) in [
            (rows.clone(), rows.clone()),
            (rows.clone().at(2), rows.clone()),
            (rows.clone(), rows.clone().at(5001)),
            (matrix([1, 100]), rows.clone()),
            (rows.clone(), matrix([-100, -1]).at(last)),
            (matrix([200, 2]), matrix([200, 2]).at(2)),
        ] {
            for route in [RouteChoice::Auto, RouteChoice::Staged] {
                let (block, options) = (world.block(place, 40_002, 1), blocking().route(route));
                let wanted = dst.filled(block.read(), &src, &block.read());
                let copied = (world.mover).copy(&mut block.view(&dst), &block.view(&src), &options);
                copied.unwrap();
                assert_same(&block.read(), &wanted, (place, route, &dst, &src));
            }
        }
    }
}

#[test]
fn each_pair_of_devices_names_its_route() {
    use Device::{Cpu, Cuda};
    let world = World::new();
    let between = match world.simulator() {
        Some(_) => RouteKind::Direct,
        None => RouteKind::Staged,
    };
    for (src, dst, auto, forced) in [
        (Cpu, Cpu, RouteKind::Host, RouteKind::Host),
        (Cpu, Cuda(1), RouteKind::Upload, RouteKind::Upload),
        (Cuda(0), Cpu, RouteKind::Download, RouteKind::Download),
        (Cuda(1), Cuda(1), RouteKind::Local, RouteKind::Staged),
        (Cuda(0), Cuda(1), between, RouteKind::Staged),
    ] {
        for (choice, kind) in [(RouteChoice::Auto, auto), (RouteChoice::Staged, forced)] {
            let route = world.mover.route(src, dst, &blocking().route(choice));
            let route = route.unwrap();
            assert_eq!(route.kind, kind, "{src} to {dst}: {}", route.reason);
            assert!(!route.reason.is_empty());
        }
    }
}

/// The driver reports no start for such memory, though it copies it.
#[test]
fn memory_from_a_pool_on_the_host_moves_both_ways() {
    use peer_dlpack::cuda_safe::sys::{CUmemAllocationType, CUmemLocationType, CUmemPoolProps};
    let world = World::new();
    let (driver, stream) = (world.cuda.driver(), world.own_stream(0));
    let (mut properties, mut pool, mut address) =
        (CUmemPoolProps::default(), std::ptr::null_mut(), 0);
    properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
    // SAFETY: the outputs are valid, and the memory is freed after its last use.
    unsafe {
        driver.cuMemPoolCreate(&mut pool, &properties).unwrap();
        driver
            .cuMemAllocFromPoolAsync(&mut address, RING_LEN, pool, stream.as_raw().get())
            .unwrap();
        stream.synchronize().unwrap();
        let mut host = View::bytes(RING_LEN).describe(address, Place::Registered.label(), |it| {
            peer_dlpack::Tensor::from_raw_parts(it, 0, ()).unwrap()
        });
        let src = world.tensor(Place::Plain(0), &pattern(RING_LEN, 1));
        world.mover.copy(&mut host, &src, &blocking()).unwrap();
        let back = world.mover.to(&host, src.device(), &blocking()).unwrap();
        assert_same(&world.peek(&back), &pattern(RING_LEN, 1), "there and back");
        driver
            .cuMemFreeAsync(address, stream.as_raw().get())
            .unwrap();
        stream.synchronize().unwrap();
        driver.cuMemPoolDestroy(pool).unwrap();
    }
}

#[test]
fn stats_count_each_tensor_under_its_route() {
    for way @ (from, to, route) in WAYS {
        let world = World::new();
        world.assert_moves(way, RING_LEN);
        world.assert_moves(way, 0);
        world.assert_moves(way, 5);
        let options = blocking().route(route);
        let kind = world
            .mover
            .route(from.device(), to.device(), &options)
            .unwrap()
            .kind;
        for (counted, stats) in world.mover.stats() {
            let expected = if counted == kind {
                (2, RING_LEN as u64 + 5)
            } else {
                (0, 0)
            };
            assert_eq!((stats.moves, stats.bytes), expected, "{way:?}, {counted}");
        }
    }
}
