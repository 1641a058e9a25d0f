//! What a graph keeps alive, and what it keeps the host from.

use std::mem;
use std::sync::Arc;

use cuda_safe::{DeviceBuffer, Error, ErrorKind, Graph, Result, Stream, Until, Writable};

use crate::common::{Lab, Stall, add, add_kernel, refused, soon};

/// A graph that passes a count through `buffer` into `total`, and a flag and a module that it alone has.
fn count_through(
    stream: &mut Stream,
    buffer: &mut impl Writable<u32>,
    total: &mut DeviceBuffer<u32>,
) -> Result<Graph> {
    let context = stream.context().clone();
    let (kernel, flag) = (add_kernel(&context)?, context.create_device_flag(0_u32)?);
    stream.capture(|stream| {
        let mut part = buffer.view_mut().into_slice(..total.len())?;
        stream.submit(
            context
                .create_batch()
                .write(&flag, 1)?
                .wait(&flag, Until::Equal(1))?,
        )?;
        stream.copy(&mut part, total)?;
        add(stream, &kernel, &mut part, 1)?;
        stream.copy(total, &part)
    })
}

fn outlives_its_owner<B: Writable<u32>>(lab: &Lab, make: impl Fn() -> Result<B>) -> Result<()> {
    let mut stream = lab.context.create_stream()?;
    let (mut buffer, mut total) = (make()?, stream.alloc_zeroed(64)?);
    let (address, graph) = (
        buffer.view().address(),
        count_through(&mut stream, &mut buffer, &mut total)?,
    );
    drop(buffer);
    lab.context.synchronize()?;
    let mut next = make()?;
    stream.fill(&mut next, 77)?;
    let stall = Stall::new(&lab.stream)?;
    (0..3).try_for_each(|_| lab.stream.launch(&graph))?;
    drop(graph);
    stall.open()?;
    assert_eq!(stream.to_vec(&total)?, [3; 64]);
    assert!(stream.to_vec(&next)?.iter().all(|&it| it == 77));
    let is_freed = || {
        lab.context.synchronize().is_ok()
            && lab.cuda.pointer_info(address).is_ok_and(|it| it.is_none())
    };
    assert!(soon(is_freed));
    Ok(())
}

#[test]
fn every_kind_of_buffer_lives_until_the_last_launch_has_ended() -> Result<()> {
    let lab = Lab::new();
    let context = &lab.context;
    outlives_its_owner(&lab, || lab.stream.alloc(64))?;
    outlives_its_owner(&lab, || lab.stream.alloc_from(&context.create_pool()?, 64))?;
    outlives_its_owner(&lab, || context.alloc_unpooled(64))?;
    outlives_its_owner(&lab, || context.alloc_pinned(64))?;
    outlives_its_owner(&lab, || context.register(&mut vec![0; 64]))?;
    outlives_its_owner(&lab, || context.alloc_managed(64))?;
    outlives_its_owner(&lab, || context.map(&context.create_physical(256)?))?;
    outlives_its_owner(&lab, || {
        let mut cache = context.alloc_growable(1 << 20)?;
        cache.grow(64).map(|()| cache)
    })?;
    outlives_its_owner(&lab, || {
        let owner = context.alloc_unpooled::<u32>(64)?;
        // SAFETY: `owner` keeps the memory, and nothing else uses it.
        unsafe { DeviceBuffer::from_raw_parts(&lab.stream, owner.address(), 64, owner) }
    })
}

#[test]
fn a_buffer_that_is_freed_or_forgotten_stays_and_a_forgotten_graph_only_leaks() -> Result<()> {
    let lab = Lab::simulated("");
    lab.machine().allow_leaks();
    let mut stream = lab.context.create_stream()?;
    let mut total = stream.alloc_zeroed(4)?;
    let (mut freed, mut forgotten) = (stream.alloc(4)?, stream.alloc(4)?);
    let first = count_through(&mut stream, &mut freed, &mut total)?;
    let second = count_through(&mut stream, &mut forgotten, &mut total)?;
    stream.free(freed)?;
    mem::forget(forgotten);
    lab.stream.launch(&first)?;
    stream.launch(&second)?;
    mem::forget(first);
    assert_eq!(stream.to_vec(&total)?, [2; 4]);
    Ok(())
}

#[test]
fn work_from_before_a_capture_stays_out_of_it() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let (mut earlier, dropped) = (stream.alloc::<u8>(4)?, stream.alloc::<u8>(4)?);
    let (mut data, address) = (lab.stream.alloc::<u8>(4)?, dropped.address());
    stream.fill(&mut earlier, 5)?;
    let graph = stream.capture(|stream| {
        // Both would otherwise make a call on the captured stream.
        drop(dropped);
        assert_eq!(lab.stream.to_vec(&earlier)?, [5; 4]);
        stream.copy(&mut data, &earlier)
    })?;
    lab.context.synchronize()?;
    assert_eq!(lab.cuda.pointer_info(address)?, None);
    (0..2).try_for_each(|_| stream.launch(&graph))?;
    assert_eq!(stream.to_vec(&data)?, [5; 4]);
    Ok(())
}

#[test]
fn a_slice_never_meets_a_launch() -> Result<()> {
    let (lab, invalid) = (Lab::new(), ErrorKind::InvalidArgument);
    let mut stream = lab.context.create_stream()?;
    let (mut input, mut output) = (
        lab.context.alloc_pinned::<u8>(4)?,
        lab.context.alloc_pinned(8)?,
    );
    let graph = stream.capture(|stream| {
        let mut state = stream.alloc(4)?;
        stream.copy(&mut state, &input)?;
        stream.copy(&mut output.slice_mut(4..)?, &state)
    })?;
    refused(input.write(), invalid, &["graph", "with_slice_mut"]);
    refused(output.read(), invalid, &["graph", "with_slice"]);
    assert_eq!(input.read()?, [0; 4]);
    let inside = output.with_slice(3.., |_| stream.launch(&graph))?;
    refused(inside, invalid, &["after that closure"]);
    output.with_slice_mut(..4, |_| stream.launch(&graph))??;

    input.with_slice_mut(.., |it| it.fill(1))?;
    let stall = Stall::new(&stream)?;
    stream.launch(&graph)?;
    assert_eq!(output.with_slice(..4, <[u8]>::to_vec)?, [0; 4]);
    let opened = stall.open_soon();
    drop(graph);
    input.write()?.fill(2);
    assert_eq!(output.read()?[4..], [1; 4]);
    opened.join().unwrap()
}

#[test]
fn memory_that_a_graph_uses_is_not_unmapped() -> Result<()> {
    const GRANULE: usize = 2 << 20;
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let mut cache = lab.context.alloc_growable::<u8>(4 * GRANULE)?;
    let mut mapping = lab.context.map::<u8>(&lab.context.create_physical(1)?)?;
    (1..=3).try_for_each(|it| cache.grow(it * GRANULE))?;
    let graph = stream.capture(|stream| {
        stream.fill(&mut mapping, 1)?;
        stream.fill(&mut cache.slice_mut(..=GRANULE)?, 1)
    })?;
    refused(mapping.unmap(), ErrorKind::InvalidArgument, &["graph"]);
    refused(
        cache.truncate(GRANULE),
        ErrorKind::InvalidArgument,
        &["graph"],
    );
    cache.truncate(2 * GRANULE)?;
    stream.launch(&graph)?;
    drop(graph);
    cache.truncate(1)?;
    assert_eq!(stream.to_vec(&cache)?, [1]);
    Ok(())
}

#[test]
fn an_update_lets_go_of_what_only_the_old_work_used() -> Result<()> {
    let lab = Lab::new();
    let (mut stream, token) = (lab.context.create_stream()?, Arc::new(()));
    let mut graph = stream.capture(|_| Ok::<_, Error>(()))?;
    for _ in 0..20 {
        let memory = lab.context.alloc_unpooled::<u8>(4)?;
        let (address, owner) = (memory.address(), (memory, Arc::clone(&token)));
        // SAFETY: `owner` keeps the memory, and nothing else uses it.
        let mut buffer = unsafe { DeviceBuffer::<u8>::from_raw_parts(&stream, address, 4, owner) }?;
        graph.update(&mut stream, |stream| stream.fill(&mut buffer, 1))?;
        stream.launch(&graph)?;
    }
    stream.synchronize()?;
    assert!(soon(|| Arc::strong_count(&token) == 2));
    Ok(())
}

#[test]
fn a_host_function_may_drop_a_graph() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let mut total = stream.alloc_zeroed(4)?;
    let graph = count_through(&mut stream, &mut lab.stream.alloc(4)?, &mut total)?;
    stream.launch(&graph)?;
    stream.host_function(move || drop(graph))?;
    assert_eq!(stream.to_vec(&total)?, [1; 4]);
    Ok(())
}

#[test]
fn a_graph_keeps_the_context_of_a_fork() -> Result<()> {
    let lab = Lab::new();
    let (mut stream, flag) = (
        lab.context.create_stream()?,
        lab.context.create_host_flag(0_u32)?,
    );
    let other = lab.context.device().create_context()?;
    let graph = stream.capture(|stream| stream.fork_to(&other)?.write_flag(&flag, 1))?;
    drop(other);
    stream.launch(&graph)?;
    stream.synchronize()?;
    assert_eq!(flag.load()?, 1);
    Ok(())
}
