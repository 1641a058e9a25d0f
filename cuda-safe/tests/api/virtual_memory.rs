//! Reservations, physical memory, mappings and growable buffers.

use cuda_safe::{DeviceBuffer, ErrorKind, MemoryKind, Result};

use crate::common::{Lab, Stall, add, add_kernel, counting, refused, soon};

#[test]
fn a_mapping_is_tracked_and_keeps_what_it_is_made_of() -> Result<()> {
    let lab = Lab::new();
    let (context, other, kernel) = (
        &lab.context,
        lab.context.create_stream()?,
        add_kernel(&lab.context)?,
    );
    let mut mapping = context.map::<u32>(&context.create_physical(1)?)?;
    assert_eq!(mapping.len() * 4, context.granularity()?);
    assert_eq!(
        lab.cuda.pointer_info(mapping.address())?.unwrap().kind,
        MemoryKind::Mapped
    );
    let mut result = context.alloc_pinned::<u32>(mapping.len())?;
    lab.stream.fill(&mut mapping, 1)?;
    add(&lab.stream, &kernel, &mut mapping, 1)?;

    let stall = Stall::new(&lab.stream)?;
    add(&lab.stream, &kernel, &mut mapping, 3)?;
    other.copy(&mut result, &mapping)?;
    let address = mapping.address();
    drop(mapping);
    assert!(context.can_reach(address)?);
    stall.open()?;
    assert!(result.read()?.iter().all(|&it| it == 5));
    assert!(soon(|| matches!(lab.cuda.pointer_info(address), Ok(None))));
    Ok(())
}

#[test]
fn memory_moves_between_addresses_and_is_never_mapped_twice() -> Result<()> {
    let lab = Lab::new();
    let (context, granule) = (&lab.context, lab.context.granularity()?);
    let addresses = context.reserve(4 * granule - 1)?;
    let (wide, narrow) = (
        context.create_physical(granule + 1)?,
        context.create_physical(granule)?,
    );
    assert_eq!(
        (addresses.bytes(), wide.bytes()),
        (4 * granule, 2 * granule)
    );
    let mut first = addresses.map::<u8>(granule, &wide)?;
    for (offset, memory, words) in [
        (3 * granule, &wide, "must fit"),
        (usize::MAX, &narrow, "must fit"),
        (4096, &narrow, "multiple"),
        (2 * granule, &narrow, "part of the range is mapped"),
    ] {
        refused(
            addresses.map::<u8>(offset, memory),
            ErrorKind::InvalidArgument,
            &[words],
        );
    }
    refused(
        context.map::<u8>(&wide),
        ErrorKind::InvalidArgument,
        &["memory is mapped", "unmap"],
    );
    let _beside = addresses.map::<u8>(0, &narrow)?;

    let stall = Stall::new(&lab.stream)?;
    lab.stream.fill(&mut first, 9)?;
    let opener = stall.open_soon();
    first.unmap()?;
    opener.join().unwrap()?;
    let moved = DeviceBuffer::from(addresses.map::<u8>(2 * granule, &wide)?);
    assert_eq!(lab.stream.to_vec(&moved)?, vec![9; 2 * granule]);
    lab.stream.free(moved)?;
    context.map::<u8>(&wide).map(drop)
}

#[test]
fn a_buffer_grows_in_place_beside_its_pending_work() -> Result<()> {
    let lab = Lab::new();
    let (context, granule) = (&lab.context, lab.context.granularity()? / 4);
    let (mut cache, kernel) = (
        context.alloc_growable::<u32>(1 << 36)?,
        add_kernel(context)?,
    );
    let (address, data) = (cache.address(), counting(3 * granule + 5));
    assert_eq!((cache.len(), cache.max_len()), (0, 1 << 36));
    cache.grow(100)?;
    lab.stream.upload(&mut cache, &data[..100])?;
    add(&lab.stream, &kernel, &mut cache, 0)?;

    let stall = Stall::new(&lab.stream)?;
    add(&lab.stream, &kernel, &mut cache, 0)?;
    for len in [7, granule, granule + 1, data.len()] {
        cache.grow(len)?;
        assert_eq!((cache.address(), cache.len()), (address, len.max(100)));
    }
    stall.open()?;
    lab.stream
        .upload(&mut cache.slice_mut(100..)?, &data[100..])?;
    refused(
        cache.grow((1 << 36) + 1),
        ErrorKind::InvalidArgument,
        &["max_len"],
    );
    refused(
        cache.grow(1 << 36),
        ErrorKind::OutOfMemory,
        &["cuMemCreate"],
    );
    assert_eq!(lab.stream.to_vec(&cache)?, data);

    add(&lab.stream, &kernel, &mut cache, 0)?;
    cache.truncate(granule + 1)?;
    let is_backed = |index: usize| context.can_reach(address + 4 * index as u64);
    assert!(is_backed(granule)? && !is_backed(2 * granule)?);
    cache.grow(3 * granule)?;
    assert_eq!(
        lab.stream.to_vec(&cache.slice(..=granule)?)?,
        data[..=granule]
    );
    Ok(())
}

#[test]
fn sizes_that_cannot_be_are_refused() {
    let lab = Lab::new();
    for bytes in [0, usize::MAX, usize::MAX / 2] {
        refused(
            lab.context.reserve(bytes),
            ErrorKind::InvalidArgument,
            &["GPU 0"],
        );
        refused(
            lab.context.create_physical(bytes),
            ErrorKind::InvalidArgument,
            &["GPU 0"],
        );
    }
    refused(
        lab.context.reserve(1 << 60),
        ErrorKind::OutOfMemory,
        &["cuMemAddressReserve"],
    );
}

fn access_follows_the_planner(lab: &Lab) -> Result<()> {
    let (context, peer) = (&lab.context, lab.primary(1)?);
    let mut cache = context.alloc_growable::<u8>(64 << 20)?;
    let memory = context.create_physical(1)?;
    let mapping = context.map::<u8>(&memory)?;
    cache.grow(1)?;
    assert!(!peer.can_reach(mapping.address())?);
    if !peer.device().can_access_memory_of(context.device())? {
        refused(
            mapping.set_accessors(&[peer.device()]),
            ErrorKind::PeerUnreachable,
            &["[1]"],
        );
        mapping.unmap()?;
        refused(
            peer.map::<u8>(&memory),
            ErrorKind::PeerUnreachable,
            &["[1]", "GPU 0"],
        );
        return Ok(());
    }
    let all = [context.device(), peer.device()];
    assert_eq!(
        (
            mapping.set_accessors(&all)?.add,
            cache.set_accessors(&all)?.add
        ),
        (vec![1], vec![1])
    );
    assert_eq!(mapping.accessors()?, [peer.device()]);
    cache.grow(9 << 20)?;
    assert!(peer.can_reach(mapping.address())? && peer.can_reach(cache.address() + (8 << 20))?);
    assert_eq!(mapping.set_accessors(&[])?.remove, [1]);
    assert!(!peer.can_reach(mapping.address())? && context.can_reach(mapping.address())?);

    mapping.unmap()?;
    let (mut theirs, stream) = (peer.map::<u8>(&memory)?, peer.create_stream()?);
    stream.fill(&mut theirs, 6)?;
    theirs.unmap()?;
    assert_eq!(
        lab.stream
            .to_vec(&context.map::<u8>(&memory)?.slice(..2)?)?,
        [6, 6]
    );
    Ok(())
}

#[test]
fn access_on_a_simulated_pair() -> Result<()> {
    (["peer=full", "peer=none"].iter())
        .try_for_each(|it| access_follows_the_planner(&Lab::simulated(it)))
}

#[test]
#[ignore = "needs two GPUs"]
fn access_on_two_gpus() -> Result<()> {
    access_follows_the_planner(&Lab::real())
}

#[test]
fn a_host_function_may_drop_all_of_it() -> Result<()> {
    let lab = Lab::simulated("");
    let (addresses, memory) = (lab.context.reserve(1)?, lab.context.create_physical(1)?);
    let mut mapping = addresses.map::<u8>(0, &memory)?;
    lab.stream.fill(&mut mapping, 1)?;
    lab.stream
        .host_function(|| drop((mapping, addresses, memory)))?;
    lab.stream.synchronize()?;
    assert!(soon(|| lab.machine().live().allocations == 0));
    Ok(())
}

#[test]
fn a_gpu_without_it_says_so() -> Result<()> {
    let lab = Lab::simulated("vmm=none");
    let words = ["GPU 0", "virtual memory"];
    refused(lab.context.reserve(1), ErrorKind::Unsupported, &words);
    refused(
        lab.context.create_physical(1),
        ErrorKind::Unsupported,
        &words,
    );
    refused(
        lab.context.alloc_growable::<u8>(1),
        ErrorKind::Unsupported,
        &words,
    );
    assert_eq!(lab.context.create_device_flags::<u32>(3)?[2].load()?, 0);

    let lab = Lab::simulated("vmm=private");
    refused(
        lab.context.create_shareable_physical(1),
        ErrorKind::Unsupported,
        &["between processes"],
    );
    lab.context.create_physical(1).map(drop)
}
