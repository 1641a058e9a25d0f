//! Dropping and forgetting what the GPU still uses.

use std::sync::mpsc;
use std::{mem, thread};

use cuda_safe::{Context, ErrorKind, Result};

use crate::common::{
    Lab, Stall, add, add_kernel, all_contexts_close, counting, refused, simulate, soon,
};

const MILLION: usize = 1_000_000;

#[test]
fn an_upload_gets_its_ones_whatever_happens_to_the_source() -> Result<()> {
    for fate in ["changed", "dropped", "forgotten"] {
        let lab = Lab::new();
        let mut device = lab.stream.alloc_zeroed::<u32>(MILLION)?;
        let mut source = lab.context.alloc_pinned(MILLION)?;
        source.write()?.fill(1);
        let stall = Stall::new(&lab.stream)?;
        lab.stream.copy(&mut device, &source)?;
        let opening = stall.open_soon();
        match fate {
            "changed" => source.write()?.fill(2),
            "dropped" => drop(source),
            _ => {
                lab.simulator().inspect(|machine| machine.allow_leaks());
                mem::forget(source);
            }
        }
        lab.context.alloc_pinned::<u32>(MILLION)?.write()?.fill(3);
        opening.join().unwrap()?;
        assert!(lab.stream.to_vec(&device)? == vec![1; MILLION], "{fate}");
    }
    Ok(())
}

#[test]
fn an_upload_of_a_slice_waits() -> Result<()> {
    let lab = Lab::new();
    let (mut device, mut source) = (lab.stream.alloc::<u32>(MILLION)?, vec![1; MILLION]);
    let opening = Stall::new(&lab.stream)?.open_soon();
    lab.stream.upload(&mut device, &source)?;
    source.fill(2);
    opening.join().unwrap()?;
    assert!(lab.stream.to_vec(&device)? == vec![1; MILLION]);
    Ok(())
}

crate::across_devices!(
    both_ends_drop_under_a_stalled_copy,
    a_context_drops_under_a_stalled_copy
);

fn both_ends_drop_under_a_stalled_copy(lab: &Lab, other: Context) -> Result<()> {
    let (far, data) = (other.create_stream()?, counting(4096));
    let (near, mut seen) = (lab.context.create_stream()?, other.alloc_pinned(4096)?);
    for pooled in [true, false] {
        let alloc = |stream: &cuda_safe::Stream| match pooled {
            true => stream.alloc::<u32>(4096),
            false => stream.context().alloc_unpooled(4096),
        };
        let (mut src, mut dst) = (alloc(&near)?, alloc(&far)?);
        near.upload(&mut src, &data)?;
        seen.write()?.fill(0);
        let stall = Stall::new(&lab.stream)?;
        lab.stream.copy(&mut dst, &src)?;
        far.copy(&mut seen, &dst)?;
        drop((src, dst));
        for stream in [&near, &far] {
            stream.fill(&mut alloc(stream)?, u32::MAX)?;
        }
        stall.open()?;
        assert!(seen.read()? == data);
    }
    Ok(())
}

fn a_context_drops_under_a_stalled_copy(lab: &Lab, other: Context) -> Result<()> {
    let mut dst = lab.stream.alloc::<u32>(64)?;
    let src = other.create_stream()?.alloc_copy(&counting(64))?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.copy(&mut dst, &src)?;
    drop((src, other));
    stall.open()?;
    assert_eq!(lab.stream.to_vec(&dst)?, counting(64));
    assert!(lab.cuda.reclaim()?);
    Ok(())
}

#[test]
fn unrelated_drops_do_not_block_behind_a_flag_wait() -> Result<()> {
    let lab = Lab::new();
    let (context, second) = (&lab.context, lab.context.create_stream()?);
    let (pool, kernel) = (context.create_pool()?, add_kernel(context)?);
    let mut pooled = second.alloc_from::<u32>(&pool, 64)?;
    add(&second, &kernel, &mut pooled, 1)?;
    let unrelated = (
        (
            context.alloc_unpooled::<u8>(64 << 20)?,
            context.alloc_pinned::<u8>(64)?,
        ),
        (
            context.create_host_flag(0_u32)?,
            context.create_device_flag(0_u32)?,
        ),
        (second.create_event()?, pooled, pool, kernel),
    );
    let stall = Stall::new(&lab.stream)?;
    drop(unrelated);
    second.synchronize()?;
    drop((second, context.alloc_pinned::<u8>(1)?));
    assert!(!lab.cuda.reclaim()?);
    stall.open()?;
    lab.stream.synchronize()?;
    assert!(lab.cuda.reclaim()?);
    Ok(())
}

#[test]
fn closing_one_gpu_does_not_wait_for_another() -> Result<()> {
    let lab = Lab::simulated("");
    let (mut device, pinned) = (lab.stream.alloc::<u8>(8)?, lab.context.alloc_pinned(8)?);
    lab.stream.copy(&mut device, &pinned)?;
    drop(pinned);
    drop(lab.primary(1)?);
    assert_eq!(lab.count("Synchronize") + lab.count("cuMemFreeHost"), 0);
    assert_eq!(lab.machine().live().active_devices, [0]);
    Ok(())
}

#[test]
fn dropped_memory_does_not_pile_up() -> Result<()> {
    let lab = Lab::simulated("");
    (0..40).try_for_each(|_| lab.context.alloc_pinned::<u8>(4 << 20).map(drop))?;
    assert!(lab.machine().live().pinned_peak <= 36 << 20);
    (0..1000).try_for_each(|_| lab.context.create_host_flag(0_u32).map(drop))?;
    assert!(lab.machine().live().allocations <= 257);
    lab.context.synchronize()?;
    assert_eq!(lab.machine().live().allocations, 0);
    Ok(())
}

#[test]
fn running_out_of_memory_frees_what_was_dropped() -> Result<()> {
    let lab = Lab::simulated("memory=8M");
    drop(lab.context.alloc_unpooled::<u8>(6 << 20)?);
    let _held = lab.stream.alloc::<u8>(6 << 20)?;
    refused(
        lab.context.alloc_unpooled::<u8>(6 << 20),
        ErrorKind::OutOfMemory,
        &[],
    );
    Ok(())
}

#[test]
fn a_host_function_may_drop_anything() -> Result<()> {
    let lab = Lab::new();
    let (context, second) = (&lab.context, lab.context.create_stream()?);
    let (pool, plain) = (context.create_pool()?, context.alloc_unpooled::<u8>(8)?);
    let address = plain.address();
    let everything = (
        (
            second.alloc_zeroed::<u8>(8)?,
            second.alloc_from::<u8>(&pool, 8)?,
            plain,
        ),
        (
            context.alloc_pinned::<u8>(8)?,
            context.create_host_flag(0_u32)?,
        ),
        (
            second.create_event()?,
            second.completion()?,
            add_kernel(context)?,
        ),
        (pool, second),
    );
    lab.stream.host_function(move || drop(everything))?;
    lab.context.synchronize()?;
    assert_eq!(lab.cuda.pointer_info(address)?, None);
    if let Some(live) = lab.simulator().map(|machine| machine.live()) {
        assert_eq!(
            (live.allocations, live.pools, live.modules, live.streams),
            (0, 0, 0, 1)
        );
    }
    Ok(())
}

#[test]
fn a_host_function_may_drop_the_last_handle_of_its_context() -> Result<()> {
    let (machine, cuda) = simulate("");
    let stream = cuda.device(0)?.create_context()?.create_stream()?;
    let (sender, receiver) = mpsc::channel();
    stream.host_function(move || drop(receiver.recv()))?;
    sender
        .send((stream.alloc_zeroed::<u8>(8)?, stream))
        .unwrap();
    assert!(all_contexts_close(&machine));
    Ok(())
}

#[test]
fn a_flag_wait_queued_during_a_reclaim_does_not_block_it() -> Result<()> {
    let lab = Lab::simulated("");
    let (second, slow) = (
        lab.context.create_stream()?,
        lab.context.create_host_flag(0_u32)?,
    );
    // Stands in for a long kernel: we know nothing of this wait.
    // SAFETY: the stream is alive, and the flag outlives the wait.
    unsafe {
        (lab.cuda.driver()).cuStreamWaitValue32_v2(second.as_raw().get(), slow.address(), 1, 0)
    }
    .unwrap();
    second.fill(&mut lab.context.alloc_pinned::<u8>(4)?, 1)?;
    let cuda = lab.cuda;
    lab.machine().clear_calls();
    let reclaiming = thread::spawn(move || cuda.reclaim());
    assert!(soon(|| lab.count("cuEventSynchronize") > 0));
    let stall = Stall::new(&lab.stream)?;
    slow.store(1)?;
    assert!(!reclaiming.join().unwrap()?);
    stall.open()
}

#[test]
fn a_drop_never_waits_behind_another_buffers_stalled_use() -> Result<()> {
    let lab = Lab::new();
    let (second, third) = (lab.context.create_stream()?, lab.context.create_stream()?);
    let (pool, default) = (lab.context.create_pool()?, lab.context.default_stream());
    let mut held = second.alloc_from::<u8>(&pool, 64)?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.fill(&mut held, 1)?;
    drop(held);
    for _ in 0..1500 {
        let mut buffer = second.alloc_from::<u8>(&pool, 64)?;
        third.fill(&mut buffer, 2)?;
        drop((buffer, default.alloc_from::<u8>(&pool, 64)?));
    }
    assert!(soon(|| pool.usage().unwrap().used == 64));
    stall.open()?;
    lab.context.synchronize()?;
    assert_eq!(pool.usage()?.used, 0);
    Ok(())
}

#[test]
fn a_full_pool_waits_for_a_buffer_that_was_dropped_on_two_streams() -> Result<()> {
    let lab = Lab::simulated("memory=8M");
    let second = lab.context.create_stream()?;
    let mut buffer = second.alloc::<u8>(6 << 20)?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.fill(&mut buffer, 1)?;
    drop(buffer);
    let opening = stall.open_soon();
    second.alloc::<u8>(6 << 20)?;
    opening.join().unwrap()
}

#[test]
fn completions_queue_behind_a_stall_and_teach_the_tracker() -> Result<()> {
    let lab = Lab::new();
    let mut pinned = lab.context.alloc_pinned::<u8>(4)?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.fill(&mut pinned, 7)?;
    let all = (0..300)
        .map(|_| lab.stream.completion())
        .collect::<Result<Vec<_>>>()?;
    stall.open()?;
    all[0].synchronize()?;
    lab.simulator().inspect(|machine| machine.clear_calls());
    assert_eq!(pinned.read()?, [7; 4]);
    assert!(
        lab.simulator()
            .is_none_or(|machine| machine.calls().is_empty())
    );
    Ok(())
}

#[test]
fn a_context_closes_with_a_buffer_that_waits_for_two_streams() -> Result<()> {
    for _ in 0..50 {
        let (machine, cuda) = simulate("");
        let context = cuda.device(0)?.primary_context()?;
        let (first, second) = (context.create_stream()?, context.create_stream()?);
        let mut buffer = first.alloc_from::<u8>(&context.create_pool()?, 64)?;
        second.fill(&mut buffer, 1)?;
        drop((buffer, first, second, context));
        assert!(machine.live().active_devices.is_empty());
    }
    Ok(())
}
