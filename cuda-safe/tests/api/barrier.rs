//! The barrier between streams.

use cuda_safe::{Context, ErrorKind, Flag, Result, StreamRef};

use crate::common::{Lab, PATIENCE, add, add_kernel, refused};

/// Waits for `streams`. If they are stuck, it first lets them go, so that no GPU is left waiting.
fn finish_or_release(streams: &[&StreamRef], flags: &[Flag<u32>]) -> Result<()> {
    let are_done = |time| {
        streams
            .iter()
            .all(|it| it.synchronize_timeout(time).unwrap_or(true))
    };
    let (were_done, mut value) = (are_done(PATIENCE), 0);
    while !are_done(PATIENCE / 10_000) {
        value ^= 1;
        flags.iter().try_for_each(|flag| flag.store(value))?;
    }
    assert!(were_done, "the barrier is stuck");
    Ok(())
}

crate::across_devices!(a_barrier_is_right_on_each_of_1000_replays);

/// Each rank counts, publishes its count, and after the barrier keeps its neighbour's.
fn a_barrier_is_right_on_each_of_1000_replays(lab: &Lab, other: Context) -> Result<()> {
    const REPLAYS: usize = 1000;
    const AHEAD: usize = 10;
    let contexts = [lab.context.clone(), other, lab.context.clone()];
    let flags = lab.context.create_host_flags::<u32>(3 * 3)?;
    let counts = lab.context.alloc_pinned::<u32>(3)?;
    let mut ranks = Vec::new();
    for (rank, context) in contexts.iter().enumerate() {
        let (kernel, mut stream) = (add_kernel(context)?, context.create_stream()?);
        let (mut count, mut seen) = (stream.alloc_zeroed(1)?, stream.alloc::<u32>(1)?);
        let history = stream.alloc::<u32>(REPLAYS)?;
        let mut barrier = context.create_batch();
        barrier.arrive_and_wait(&flags, rank)?;
        let [mine, next] = [rank, (rank + 1) % 3].map(|it| counts.address() + 4 * it as u64);
        let graph = stream.capture(|stream| {
            let (from, to) = (count.address(), seen.address());
            add(stream, &kernel, &mut count, 1)?;
            let work = stream
                .work()
                .keeps_alive(&counts)
                .reads(&count)
                .writes(&mut seen);
            // SAFETY: all is declared, and the barriers order the uses of `counts`.
            unsafe {
                work.enqueue_with(|_| {
                    stream.copy_raw(mine, from, 4)?;
                    stream.submit(&barrier)?;
                    stream.copy_raw(to, next, 4)?;
                    stream.submit(&barrier)
                })?
            }
        })?;
        ranks.push((stream, graph, seen, history));
    }
    for replay in 0..REPLAYS {
        // The ranks take turns to come first.
        ranks.rotate_left(1);
        for (stream, graph, seen, history) in &mut ranks {
            stream.launch(graph)?;
            stream.copy(&mut history.slice_mut(replay..=replay)?, seen)?;
        }
        if (replay + 1) % AHEAD == 0 {
            finish_or_release(&Vec::from_iter(ranks.iter().map(|it| &*it.0)), &flags)?;
        }
    }
    for (stream, _, _, history) in &ranks {
        assert_eq!(stream.to_vec(history)?, Vec::from_iter(1..=REPLAYS as u32));
    }
    assert!(flags.iter().all(|flag| flag.load().unwrap() == 0));
    Ok(())
}

#[test]
fn a_barrier_needs_a_flag_for_each_pair_of_ranks() -> Result<()> {
    let lab = Lab::new();
    let (flags, mut batch) = (
        lab.context.create_host_flags(4)?,
        lab.context.create_batch(),
    );
    for (flags, rank) in [(&flags[..3], 0), (&flags[..], 2), (&flags[..0], 0)] {
        refused(
            batch.arrive_and_wait(flags, rank),
            ErrorKind::InvalidArgument,
            &["n * n"],
        );
    }
    assert!(batch.arrive_and_wait(&flags[..1], 0)?.is_empty());
    Ok(())
}
