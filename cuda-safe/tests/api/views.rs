//! Parts and casts of buffers, the host's slices, and other libraries' memory and events.

use std::sync::Arc;

use cuda_safe::{
    BorrowedStream, DeviceBuffer, ErrorKind, Event, LaunchShape, Readable, Result, ViewMut,
    Writable,
};

use crate::common::{Lab, Stall, add, add_kernel, counting, refused, soon};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

#[test]
fn an_arena_is_cut_into_typed_views_that_can_be_returned() -> Result<()> {
    fn cut(arena: ViewMut<'_, u8>) -> Result<(ViewMut<'_, u32>, ViewMut<'_, u16>)> {
        let (front, back) = arena.into_split_at(8)?;
        Ok((front.into_cast()?, back.into_slice(2..)?.into_cast()?))
    }
    let lab = Lab::new();
    let mut arena = lab.stream.alloc_zeroed::<u8>(14)?;
    let (mut words, mut halves) = cut(arena.view_mut())?;
    lab.stream.fill(&mut words, 1)?;
    lab.stream.fill(&mut halves, 2)?;
    assert_eq!(
        lab.stream.to_vec(&arena)?,
        [1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 2, 0, 2, 0]
    );
    assert_eq!(
        lab.stream
            .to_vec(&arena.slice(4..10)?.cast::<[u16; 3]>()?)?,
        [[1, 0, 0]]
    );
    refused(arena.slice(2..6)?.cast::<u32>(), INVALID, &["aligned to 4"]);
    refused(arena.slice(..6)?.cast::<u32>(), INVALID, &["6 bytes"]);
    refused(arena.view().cast::<()>(), INVALID, &["0 bytes"]);
    Ok(())
}

#[test]
fn chunks_are_used_side_by_side() -> Result<()> {
    let lab = Lab::new();
    let (mut data, other) = (lab.stream.alloc::<u32>(5)?, lab.context.create_stream()?);
    let mut chunks: Vec<_> = data.view_mut().into_chunks(2)?.collect();
    for (index, stream) in [&lab.stream, &other, &lab.stream].into_iter().enumerate() {
        stream.fill(&mut chunks[index], index as u32)?;
    }
    assert_eq!(other.to_vec(&data)?, [0, 0, 1, 1, 2]);
    assert_eq!(data.slice(..0)?.chunks(2)?.len(), 0);
    refused(data.view().chunks(0).map(drop), INVALID, &["chunk"]);
    Ok(())
}

#[test]
fn a_launch_takes_unnamed_slices_and_shared_buffers() -> Result<()> {
    struct Engine {
        stream: BorrowedStream<'static>,
        weights: Arc<DeviceBuffer<u32>>,
    }
    let lab = Lab::new();
    let engine = Engine {
        stream: lab.primary(0)?.default_stream(),
        weights: Arc::new(lab.stream.alloc_copy(&counting(4))?),
    };
    let (kernel, mut data) = (add_kernel(&lab.context)?, Box::new(lab.stream.alloc(4)?));
    engine.stream.copy(&mut data, &engine.weights)?;
    let work = engine.stream.work().arg_view_mut(data.slice_mut(2..)?);
    // SAFETY: these are the kernel's parameters, and it stays within the count.
    unsafe {
        work.value(2_u32)
            .value(5_u32)
            .launch(&kernel, LaunchShape::linear(1, 2))
    }?;
    assert_eq!(lab.stream.to_vec(&data)?, [0, 1, 7, 8]);
    Ok(())
}

#[test]
fn part_of_a_pinned_buffer_is_read_while_the_rest_is_pending() -> Result<()> {
    let lab = Lab::new();
    let mut host = lab.context.alloc_pinned::<u32>(4)?;
    lab.stream.fill(&mut host.slice_mut(..2)?, 1)?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.fill(&mut host.slice_mut(2..)?, 2)?;
    assert_eq!(host.with_slice(..2, <[u32]>::to_vec)?, [1, 1]);
    host.with_slice_mut(1..2, |it| it[0] = 5)?;
    refused(host.with_slice(..5, |_| ()), INVALID, &["4 elements"]);
    stall.open()?;
    assert_eq!(host.read()?, [1, 5, 2, 2]);
    Ok(())
}

#[test]
fn the_host_and_kernels_take_turns_on_managed_memory() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut data) = (add_kernel(&lab.context)?, lab.context.alloc_managed(4)?);
    data.write()?[1] = 7;
    let opened = Stall::new(&lab.stream)?.open_soon();
    add(&lab.stream, &kernel, &mut data, 1)?;
    assert_eq!(data.read()?, [1, 8, 1, 1]);
    lab.stream.prefetch(&data, Some(lab.context.device()))?;
    add(&lab.stream, &kernel, &mut data, 1)?;
    lab.stream.prefetch(&data.slice(1..)?, None)?;
    assert_eq!(data.write()?, [2, 9, 2, 2]);
    assert!(lab.context.alloc_managed::<u8>(0)?.read()?.is_empty());
    let plain = lab.context.alloc_unpooled::<u8>(4)?;
    refused(lab.stream.prefetch(&plain, None), INVALID, &["managed"]);
    opened.join().unwrap()
}

#[test]
fn foreign_memory_follows_its_stream_and_its_owner_outlives_its_uses() -> Result<()> {
    let lab = Lab::new();
    let (theirs, token) = (lab.context.create_stream()?, Arc::new(()));
    let (mut memory, mut copy) = (theirs.alloc::<u32>(4)?, lab.stream.alloc(4)?);
    let stall = Stall::new(&theirs)?;
    theirs.fill(&mut memory, 3)?;
    let (address, owner) = (memory.address(), (memory, Arc::clone(&token)));
    // SAFETY: `owner` keeps the memory, whose only other use is on `theirs`.
    let ours = unsafe { DeviceBuffer::<u32>::from_raw_parts(&theirs, address, 4, owner) }?;
    lab.stream.copy(&mut copy, &ours)?;
    lab.stream.free(ours)?;
    assert_eq!(Arc::strong_count(&token), 2);
    stall.open()?;
    assert_eq!(lab.stream.to_vec(&copy)?, [3; 4]);
    assert!(soon(|| Arc::strong_count(&token) == 1));
    Ok(())
}

#[test]
fn a_foreign_event_is_waited_for_and_left_alive() -> Result<()> {
    let lab = Lab::new();
    let theirs = lab.context.create_stream()?;
    let (event, stall) = (theirs.create_event()?, Stall::new(&theirs)?);
    theirs.record(&event)?;
    // SAFETY: `event` outlives it, and is never captured.
    let ours: Event = unsafe { Event::from_raw(&lab.context, event.as_raw()) };
    lab.stream.wait(&ours)?;
    assert!(!ours.is_done()? && !lab.stream.is_done()?);
    drop(ours);
    stall.open()?;
    event.synchronize()
}
