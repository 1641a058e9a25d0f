//! Short programs that between them use every constructor and operation. Each checks its bytes,
//! and none can be left waiting if it ends early.

use std::sync::mpsc;

use cuda_safe::{BarrierScope, BorrowedStream, Context, Cuda, Result, Rows, StreamRef, Until};

use crate::common::{PATIENCE, add, add_kernel, counting};

pub type Scenario = fn(Cuda) -> Result<()>;

pub const ALL: [(&str, Scenario); 14] = [
    ("devices", devices),
    ("streams", streams),
    ("events", events),
    ("memory", memory),
    ("registration", registration),
    ("large copies", large_copies),
    ("borrowed streams", borrowed_streams),
    ("two devices", two_devices),
    ("pools", pools),
    ("flags", flags),
    ("virtual memory", virtual_memory),
    ("sharing", sharing),
    ("kernels", kernels),
    ("graphs", graphs),
];

fn primary(cuda: Cuda) -> Result<Context> {
    cuda.device(0)?.primary_context()
}

fn devices(cuda: Cuda) -> Result<()> {
    let device = cuda.device(1)?;
    _ = (device.name()?, device.uuid()?, device.pci_bus_id()?);
    _ = (device.total_memory()?, device.compute_capability()?);
    for context in [device.primary_context()?, device.create_context()?] {
        _ = (context.memory_info()?, context.stream_priorities()?);
        context.with_current(|| context.synchronize())??;
    }
    Ok(())
}

fn streams(cuda: Cuda) -> Result<()> {
    let stream = primary(cuda)?.create_stream()?;
    let (fork, (sender, receiver)) = (stream.fork()?, mpsc::channel());
    let buffer = stream.alloc::<u8>(1)?;
    fork.host_function(move || _ = sender.send(buffer.len()))?;
    stream.join(&fork)?;
    stream.synchronize()?;
    assert_eq!(receiver.try_recv(), Ok(1));
    assert!(stream.synchronize_timeout(PATIENCE)?);
    Ok(())
}

fn events(cuda: Cuda) -> Result<()> {
    let stream = primary(cuda)?.create_stream()?;
    let (start, end) = (stream.create_timed_event()?, stream.create_timed_event()?);
    stream.record(&start)?;
    stream.record(&end)?;
    stream.wait(&stream.create_event()?)?;
    end.elapsed_since(&start)?;
    stream.completion()?.synchronize()?;
    pollster::block_on(stream.completion()?.into_future())?;
    let (sender, receiver) = mpsc::channel();
    stream
        .completion()?
        .when_done(move |result| _ = sender.send(result));
    receiver.recv_timeout(PATIENCE).unwrap()
}

fn memory(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let (first, second) = (context.create_stream()?, context.create_stream()?);
    let (mut pooled, mut plain) = (first.alloc_copy(&[1_u64; 6])?, context.alloc_unpooled(6)?);
    let mut pinned = context.alloc_pinned(6)?;
    second.fill(&mut pooled.slice_mut(1..)?, 1 << 40)?;
    first.copy(&mut plain, &pooled)?;
    second.copy_2d(&mut pinned, &plain, Rows::new(3, 2))?;
    second.copy(&mut first.alloc(6)?, &pooled)?;
    assert!(cuda.pointer_info(plain.address())?.is_some() && context.can_reach(plain.address())?);
    drop((pooled, plain));
    assert_eq!(pinned.read()?[..3], [1, 1 << 40, 1 << 40]);
    Ok(())
}

fn registration(cuda: Cuda) -> Result<()> {
    let (context, mut elements) = (primary(cuda)?, counting(6));
    let registered = context.register(&mut elements);
    let source = registered.inspect_err(|_| assert_eq!(elements, counting(6)))?;
    let (stream, mut large) = (context.create_stream()?, context.alloc_pinned(4 << 20)?);
    let mut device = stream.alloc(6)?;
    stream.copy(&mut device, &source)?;
    drop(source);
    stream.copy(&mut large.slice_mut(..6)?, &device)?;
    assert_eq!(large.read()?[..7], [0, 1, 2, 3, 4, 5, 0]);
    Ok(())
}

fn large_copies(cuda: Cuda) -> Result<()> {
    const BYTES: usize = 1 << 20;
    let context = primary(cuda)?;
    let (stream, mut pinned) = (context.create_stream()?, context.alloc_pinned::<u8>(BYTES)?);
    let mut device = stream.alloc(BYTES)?;
    pinned.write()?[BYTES - 1] = 1;
    stream.copy(&mut device, &pinned)?;
    pinned.write()?[BYTES - 1] = 2;
    assert_eq!(stream.to_vec(&device.slice(BYTES - 1..)?)?, [1]);
    Ok(())
}

fn borrowed_streams(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let owner = context.create_stream()?;
    // SAFETY: `owner` outlives the borrow.
    let borrowed = unsafe { BorrowedStream::from_raw(&context, owner.as_raw()) }?;
    let (mut buffer, mut pinned) = (borrowed.alloc::<u32>(4)?, context.alloc_pinned(4)?);
    borrowed.fill(&mut buffer, 3)?;
    drop(borrowed);
    drop(owner);
    context.default_stream().copy(&mut pinned, &buffer)?;
    drop(buffer);
    assert_eq!(pinned.read()?, [3; 4]);
    Ok(())
}

fn two_devices(cuda: Cuda) -> Result<()> {
    let (near, far) = (primary(cuda)?, cuda.device(1)?.primary_context()?);
    let (sender, receiver) = (near.create_stream()?, far.create_stream()?);
    far.enable_access_to(&near)?;
    far.disable_access_to(&near)?;
    let (src, mut dst) = (sender.alloc_copy(&counting(4))?, receiver.alloc(4)?);
    receiver.copy(&mut dst, &src)?;
    sender.copy_2d(&mut dst, &src, Rows::new(2, 1).with_src_pitch(2))?;
    drop(src);
    assert_eq!(receiver.to_vec(&dst)?, [0, 2, 2, 3]);
    Ok(())
}

fn pools(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let (stream, pool) = (context.create_stream()?, context.create_pool()?);
    let devices: Vec<_> = cuda.devices().collect();
    pool.set_accessors(&devices[1..2])?;
    if let Err(error) = pool.set_accessors(&devices[2..]) {
        assert_eq!(
            pool.accessors()?,
            devices[1..2],
            "a failed change is undone"
        );
        return Err(error);
    }
    pool.set_release_threshold(1 << 20)?;
    stream.fill(&mut stream.alloc_from(&pool, 4)?, 1_u8)?;
    _ = (pool.usage()?, context.default_pool()?);
    pool.trim(0)
}

fn flags(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let (stream, mut batch) = (context.create_stream()?, context.create_batch());
    let (host, device) = (
        context.create_host_flag(1_u32)?,
        context.create_device_flag(0_u64)?,
    );
    stream.wait_flag(&host, Until::AtLeast(1))?;
    stream.write_flag(&device, 1)?;
    batch
        .wait(&host, Until::AtLeast(1))?
        .barrier(BarrierScope::System)?;
    (2..=300).try_for_each(|value| batch.write(&device, value).map(drop))?;
    stream.submit(&batch)?;
    drop((batch, host));
    stream.synchronize()?;
    assert_eq!(device.load()?, 300);
    device.release(Until::Equal(0)).map(drop)
}

fn kernels(cuda: Cuda) -> Result<()> {
    let context = cuda.device(0)?.create_context()?;
    let (stream, kernel) = (context.create_stream()?, add_kernel(&context)?);
    let mut data = stream.alloc_zeroed(4)?;
    add(&stream, &kernel, &mut data, 2)?;
    drop(kernel);
    // SAFETY: nothing is queued.
    unsafe {
        context
            .default_stream()
            .work()
            .reads(&data)
            .enqueue_with(drop)
    }?;
    assert_eq!(stream.to_vec(&data)?, [2; 4]);
    Ok(())
}

fn virtual_memory(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let (stream, memory) = (context.create_stream()?, context.create_physical(1)?);
    let (mut mapping, mut cache) = (
        context.map::<u32>(&memory)?,
        context.alloc_growable(1 << 20)?,
    );
    mapping.set_accessors(&[cuda.device(1)?])?;
    stream.fill(&mut mapping.slice_mut(..3)?, 4)?;
    for len in [3, 1 << 20] {
        cache.grow(len)?;
        stream.copy(&mut cache.slice_mut(len - 3..)?, &mapping.slice(..3)?)?;
    }
    cache.truncate(3)?;
    assert_eq!(stream.to_vec(&cache)?, [4; 3]);
    mapping.unmap()
}

fn sharing(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let host = context.create_host_flags::<u32>(2)?;
    let device = context.create_device_flags::<u32>(2)?;
    #[cfg(target_os = "linux")]
    let (host, device) = (
        context.import_host_flags(host.export()?, 2)?,
        context.import_device_flags(device.export()?, 2)?,
    );
    let stream = context.create_stream()?;
    stream.submit(
        context
            .create_batch()
            .write(&host[1], 5_u32)?
            .write(&device[1], 6_u32)?,
    )?;
    stream.synchronize()?;
    assert_eq!(
        [host[1].load()?, device[0].load()?, device[1].load()?],
        [5, 0, 6]
    );
    Ok(())
}

fn graphs(cuda: Cuda) -> Result<()> {
    let context = primary(cuda)?;
    let (kernel, mut stream) = (add_kernel(&context)?, context.create_stream()?);
    let (mut data, mut host) = (stream.alloc_zeroed(4)?, context.alloc_managed(4)?);
    let mut record = |stream: &StreamRef| {
        let mut sum = stream.alloc(4)?;
        add(&*stream.fork()?, &kernel, &mut data, 1)?;
        stream.copy(&mut sum, &data)?;
        stream.copy(&mut host, &sum)
    };
    let mut graph = stream.capture(&mut record)?;
    stream.launch(&graph)?;
    graph.update(&mut stream, record)?;
    stream.launch(&graph)?;
    host.with_slice(.., |it| assert_eq!(it, [2; 4]))
}
