//! Tensors as cuda-safe's views, and moves of its buffers.

use peer_dlpack::cuda_safe::Writable;
use peer_dlpack::{DType, Device, ErrorKind, Options, Result, RouteChoice, Tensor};

use crate::common::*;

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn upload(world: &World, value: u32) -> Result<Tensor> {
    (world.mover).to(
        &Tensor::from_vec(vec![value; 99]),
        Device::Cuda(0),
        &blocking(),
    )
}

#[test]
fn a_tensor_that_is_dropped_behind_work_or_under_a_graph_keeps_its_bytes() -> Result<()> {
    let world = World::new().warm();
    let (mover, mut stream) = (&world.mover, world.new_stream(0));
    let (mut eager, mut captured) = (stream.alloc::<u32>(99)?, stream.alloc::<u32>(99)?);
    let tensors = [upload(&world, 1)?, upload(&world, 2)?];
    let graph =
        stream.capture(|it| Result::<_>::Ok(it.copy(&mut captured, &mover.view(&tensors[1])?)?))?;
    let stall = Stall::new(&stream);
    stream.copy(&mut eager, &mover.view(&tensors[0])?)?;
    drop(tensors);
    world.let_work_run();
    let _next = [upload(&world, 8)?, upload(&world, 9)?];
    stall.release();
    stream.launch(&graph)?;
    assert_eq!(
        [stream.to_vec(&eager)?, stream.to_vec(&captured)?],
        [[1; 99], [2; 99]]
    );
    Ok(())
}

#[test]
fn moves_and_work_on_views_follow_each_other() -> Result<()> {
    let world = World::new().warm();
    let (mover, [moves, kernels]) = (&world.mover, [0, 0].map(|gpu| world.new_stream(gpu)));
    let (ones, mut tensor) = (upload(&world, 1)?, upload(&world, 0)?);
    let mut copy = kernels.alloc::<u32>(99)?;
    // The first round starts before the tensor has ever been viewed.
    for value in [2, 3] {
        let stall = Stall::new(&moves);
        mover.copy(&mut tensor, &ones, &Options::new().on(&moves))?;
        kernels.copy(&mut copy, &mover.view(&tensor)?)?;
        kernels.fill(&mut mover.view_mut(&mut tensor)?, value)?;
        assert!(!tensor.is_done()?);
        assert_eq!(
            stall.release_during(|| mover.to_vec::<u32>(&tensor))?,
            [value; 99]
        );
        assert_eq!(kernels.to_vec(&copy)?, [1; 99]);
    }
    Ok(())
}

#[test]
fn only_a_row_major_gpu_tensor_is_viewed_and_only_as_its_dtype_or_bytes() -> Result<()> {
    let world = World::new();
    let (mover, mut tensor) = (&world.mover, upload(&world, 1)?);
    assert_eq!(mover.view::<u8>(&tensor)?.len(), 4 * 99);
    assert_refused(mover.view::<f32>(&tensor), INVALID, &["dtype"]);
    assert_refused(
        mover.view::<u8>(&Tensor::from_vec(vec![0_u8])),
        INVALID,
        &["GPU tensor"],
    );
    tensor.set_layout(&[9], &[1], 90)?;
    assert_eq!(mover.view::<u32>(&tensor)?.address(), tensor.address());
    tensor.set_layout(&[9], &[2], 0)?;
    assert_refused(mover.view::<u32>(&tensor), INVALID, &["row-major"]);
    let block = world.block(Place::Plain(0), 9, 1);
    let mut frozen = block.view(&View {
        flags: peer_dlpack::ffi::FLAG_READ_ONLY,
        ..View::bytes(9)
    });
    assert_refused(mover.view_mut::<u8>(&mut frozen), INVALID, &["read-only"]);
    assert_eq!(
        world.own_stream(0).to_vec(&mover.view::<u8>(&frozen)?)?,
        pattern(9, 1)
    );
    Ok(())
}

/// Moves through part of `buffer`, behind a stall, and drops it before the moves have run.
fn assert_passes_through(world: &World, mut buffer: impl Writable<u8>) -> Result<()> {
    let (mover, [early, late]) = (&world.mover, [0, 1].map(|gpu| world.new_stream(gpu)));
    let transposed = View::new(DType::U16, &[20, 30], &[1, 20]);
    let (src, dst) = (
        world.block(Place::Plain(0), 1200, 1),
        world.block(Place::Plain(1), 1200, 2),
    );
    let mut result = dst.view(&View::row_major(DType::U16, &[20, 30]));
    let stall = Stall::new(&early);
    let mut part = buffer.view_mut().into_slice(8..1208)?.into_cast::<u16>()?;
    mover.copy_to_buffer(
        &mut part,
        &src.view(&transposed),
        &Options::new().on(&early),
    )?;
    let staged = Options::new().route(RouteChoice::Staged).on(&late);
    mover.copy_from_buffer(&mut result, &buffer.view().slice(8..1208)?, &staged)?;
    drop(buffer);
    stall.release();
    result.wait()?;
    assert_same(
        &dst.read(),
        &transposed.gathered(&pattern(1200, 1)),
        "through a buffer",
    );
    Ok(())
}

#[test]
fn every_kind_of_buffer_is_moved_into_and_out_of() -> Result<()> {
    let world = World::new().warm();
    assert_passes_through(&world, world.own_stream(0).alloc(2000)?)?;
    assert_passes_through(&world, world.context(1).alloc_unpooled(2000)?)?;
    assert_passes_through(&world, world.context(1).alloc_pinned(2000)?)?;
    assert_passes_through(&world, world.context(0).alloc_managed(2000)?)?;
    let mut cache = world.context(0).alloc_growable(MIB)?;
    cache.grow(2000)?;
    assert_passes_through(&world, cache)
}

#[test]
fn a_buffer_remembers_its_moves_and_they_follow_its_work() -> Result<()> {
    let world = World::new().warm();
    let (mover, [filler, moves]) = (&world.mover, [0, 0].map(|gpu| world.new_stream(gpu)));
    let (mut src, mut host) = (
        filler.alloc::<u32>(9)?,
        world.context(0).alloc_pinned::<u32>(9)?,
    );
    let stall = Stall::new(&filler);
    filler.fill(&mut src, 5)?;
    mover.copy_buffer(&mut host, &src, &Options::new().on(&moves))?;
    world.own_stream(0).fill(&mut src, 6)?;
    assert_eq!(stall.release_during(|| host.read())?, [5; 9]);

    let short = mover.copy_buffer(&mut host.slice_mut(1..)?, &src, &blocking());
    assert_refused(short, INVALID, &["9 elements"]);
    let floats = Tensor::from_vec(vec![0_f32; 9]);
    assert_refused(
        mover.copy_to_buffer(&mut src, &floats, &blocking()),
        INVALID,
        &["dtype"],
    );
    mover.copy_buffer(&mut host.slice_mut(..0)?, &src.slice(9..)?, &blocking())?;
    mover.copy_to_buffer(&mut src.view_mut().into_bytes(), &floats, &blocking())?;
    assert_eq!(filler.to_vec(&src)?, [0; 9]);
    Ok(())
}
