//! The examples of the README and of the pages on this crate, word for word.

use cuda_safe::{LaunchShape, Release, Result, Until};

use crate::common::{ADD_PTX, Lab};

#[test]
fn every_example_is_in_this_file() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let tested = words(include_str!("manual.rs"));
    for page in [
        include_str!("../../README.md"),
        include_str!("../../../docs/safety.md"),
        include_str!("../../../docs/graphs.md"),
        include_str!("../../../docs/kernels.md"),
    ] {
        let blocks: Vec<_> = page.split("```rust\n").skip(1).collect();
        assert!(!blocks.is_empty());
        for block in blocks {
            let example = block.split("```").next().unwrap();
            assert!(tested.contains(&words(example)), "not tested:\n{example}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn readme() {
    crate::common::child::in_own_process(|| -> Result<()> {
        use cuda_safe::Cuda;

        let context = Cuda::new()?.device(0)?.primary_context()?;
        let (first, second) = (context.create_stream()?, context.create_stream()?);

        let mut ones = first.alloc::<f32>(1024)?;
        first.fill(&mut ones, 1.0)?;
        // The buffer remembers the fill, so `second` waits for it.
        assert_eq!(second.to_vec(&ones)?, [1.0; 1024]);
        Ok(())
    });
}

#[test]
fn memory_in_flight() -> Result<()> {
    let lab = Lab::new();
    let (context, first, second) = (&lab.context, &lab.stream, lab.context.create_stream()?);
    let mut host = context.alloc_pinned::<u32>(4)?;
    let mut device = first.alloc::<u32>(4)?;
    host.write()?.fill(1);
    first.copy(&mut device, &host)?; // returns at once
    host.write()?.fill(2); // waits for that copy
    second.copy(&mut host, &device)?; // ordered after it too
    drop(device); // freed after both
    assert_eq!(host.read()?, [1; 4]);
    Ok(())
}

/// The example is its own watchdog.
#[test]
fn flags() -> Result<()> {
    let lab = Lab::new();
    let (context, first) = (&lab.context, &lab.stream);
    let go = context.create_host_flag(0_u32)?;
    first.wait_flag(&go, Until::AtLeast(1))?;
    // The signaller has died, so the host lets the stream go on.
    assert_eq!(go.release(Until::AtLeast(1))?, Release::Cancelled);
    first.synchronize()?;
    Ok(())
}

#[test]
fn graphs() -> Result<()> {
    let lab = Lab::new();
    let (context, mut stream) = (&lab.context, lab.context.create_stream()?);
    let mut input = context.alloc_pinned::<u32>(4)?;
    let mut state = stream.alloc::<u32>(4)?;
    let mut output = context.alloc_pinned::<u32>(4)?;
    let step = stream.capture(|stream| {
        stream.copy(&mut state, &input)?;
        stream.fork()?.copy(&mut output, &state) // follows that copy, and is joined at the end
    })?;
    drop(state); // the graph keeps it
    input.with_slice_mut(.., |slice| slice.fill(7))?;
    stream.launch(&step)?;
    assert_eq!(output.with_slice(.., |slice| slice[0])?, 7); // waits for the launch
    Ok(())
}

#[test]
fn kernels() -> Result<()> {
    let lab = Lab::new();
    let (context, stream, ptx) = (&lab.context, &lab.stream, ADD_PTX);
    let add = context.load_ptx(ptx)?.kernel("add_u32")?;
    let mut arena = stream.alloc_zeroed::<u8>(4096)?;
    let counts = arena.slice_mut(..1024)?.into_cast::<u32>()?;
    let work = stream.work().arg_view_mut(counts);
    let shape = LaunchShape::linear(1, 256).with_shared_bytes(64 << 10);
    // SAFETY: the kernel takes (unsigned *data, unsigned count, unsigned amount).
    unsafe { work.value(256_u32).value(5_u32).launch(&add, shape) }?;
    assert_eq!(stream.to_vec(&arena.slice(..4)?.cast::<u32>()?)?, [5]);
    Ok(())
}
