//! Capturing graphs, and the order of their launches.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use cuda_safe::{Context, Error, ErrorKind, Graph, Result, StreamRef, Until};

use crate::common::{Lab, Stall, Watchdog, add, add_kernel, refused};

#[test]
fn a_capture_runs_nothing_and_each_launch_runs_it_all() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut stream) = (add_kernel(&lab.context)?, lab.context.create_stream()?);
    let mut data = stream.alloc_zeroed::<u32>(300)?;
    let graph =
        stream.capture(|stream| (1..=3).try_for_each(|it| add(stream, &kernel, &mut data, it)))?;
    assert_eq!(stream.to_vec(&data)?, [0; 300]);
    for on in [&*stream, &lab.stream, &lab.context.default_stream()] {
        on.launch(&graph)?;
    }
    assert_eq!(stream.to_vec(&data)?, [18; 300]);
    stream.launch(
        &lab.context
            .create_stream()?
            .capture(|_| Ok::<_, Error>(()))?,
    )?;
    stream.synchronize()
}

#[test]
fn forks_are_ordered_by_their_buffers_and_joined_at_the_end() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut stream) = (add_kernel(&lab.context)?, lab.context.create_stream()?);
    let mut data = stream.alloc_zeroed::<u32>(1 << 16)?;
    let (mut escaped, mut copy) = (None, None);
    let graph = stream.capture(|stream| {
        let forks = (0..12).map(|_| stream.fork()).collect::<Result<Vec<_>>>()?;
        for fork in &forks {
            add(fork, &kernel, &mut data, 1)?;
        }
        forks[0].copy(copy.insert(forks[0].alloc(1 << 16)?), &data)?;
        escaped = Some(forks[3].fork()?);
        Ok::<_, Error>(())
    })?;
    stream.launch(&graph)?;
    stream.launch(&graph)?;
    assert!(
        lab.stream
            .to_vec(&copy.unwrap())?
            .iter()
            .all(|&it| it == 24)
    );
    let filled = escaped.unwrap().fill(&mut data, 0);
    refused(filled, ErrorKind::Capturing, &["has ended"]);
    Ok(())
}

crate::across_devices!(a_graph_spans_two_contexts);

fn a_graph_spans_two_contexts(lab: &Lab, other: Context) -> Result<()> {
    let (kernel, mut stream) = (add_kernel(&other)?, lab.context.create_stream()?);
    let (mut here, mut host) = (stream.alloc_zeroed::<u32>(9)?, other.alloc_pinned(9)?);
    let mut there = other.alloc_unpooled::<u32>(9)?;
    let graph = stream.capture(|stream| {
        let fork = stream.fork_to(&other)?;
        stream.copy(&mut host, &here)?;
        fork.copy(&mut there, &host)?;
        add(&fork, &kernel, &mut there, 2)?;
        fork.copy(&mut host, &there)?;
        stream.copy(&mut here, &host)
    })?;
    (0..3).try_for_each(|_| stream.launch(&graph))?;
    assert_eq!(stream.to_vec(&here)?, [6; 9]);
    let launched = other.create_stream()?.launch(&graph);
    refused(launched, ErrorKind::WrongDevice, &["graph"]);
    Ok(())
}

#[test]
fn an_event_orders_only_the_capture_that_recorded_it() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let (event, flag) = (stream.create_event()?, lab.context.create_host_flag(0_u32)?);
    let graph = stream.capture(|stream| {
        let fork = stream.fork()?;
        refused(fork.wait(&event), ErrorKind::Capturing, &["not part"]);
        stream.write_flag(&flag, 1)?;
        stream.record(&event)?;
        refused(lab.stream.wait(&event), ErrorKind::Capturing, &["after"]);
        fork.wait(&event)?;
        fork.write_flag(&flag, 2)
    })?;
    stream.launch(&graph)?;
    refused(event.synchronize(), ErrorKind::Capturing, &["after"]);
    stream.record(&event)?;
    event.synchronize()?;
    assert_eq!(flag.load()?, 2);
    Ok(())
}

#[test]
fn what_no_graph_can_hold_is_refused_and_the_capture_stays_valid() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let (mut data, done) = (stream.alloc::<u8>(4)?, lab.stream.completion()?);
    let inner = stream.capture(|stream| stream.fill(&mut data, 1))?;
    let graph = stream.capture(|stream| {
        assert!(stream.is_capturing()?);
        for refusal in [
            stream.synchronize(),
            stream.is_done().map(drop),
            stream.completion().map(drop),
            stream.upload(&mut data, &[9; 4]),
            stream.to_vec(&data).map(drop),
            stream.host_function(|| panic!("it was captured")),
            stream.launch(&inner),
            stream.wait(&done),
            stream.join(&lab.stream),
            lab.stream.join(stream),
            stream.free(lab.stream.alloc::<u8>(1)?),
            stream.fork()?.capture(|_| Ok::<_, Error>(())).map(drop),
        ] {
            refused(refusal, ErrorKind::Capturing, &["captured"]);
        }
        stream.fill(&mut data, 2)
    })?;
    stream.launch(&graph)?;
    assert_eq!(stream.to_vec(&data)?, [2; 4]);
    Ok(())
}

#[test]
fn an_error_or_a_panic_leaves_the_stream_and_the_buffers_usable() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let (mut data, mut host) = (stream.alloc_zeroed::<u8>(4)?, lab.context.alloc_pinned(4)?);
    for panics in [false, true] {
        let record = |stream: &StreamRef| {
            stream.fork()?.fill(&mut data, 9)?;
            stream.copy(&mut host, &data)?;
            match panics {
                true => resume_unwind(Box::new(())),
                false => stream.synchronize(),
            }
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| stream.capture(record).is_err()));
        assert_eq!(outcome.ok(), (!panics).then_some(true));
        stream.copy(&mut host, &data)?;
        assert_eq!(host.write()?, [0; 4]);
    }
    Ok(())
}

#[test]
fn an_invalidated_capture_is_an_error_and_the_next_one_works() -> Result<()> {
    let lab = Lab::new();
    let mut stream = lab.context.create_stream()?;
    let mut data = stream.alloc::<u8>(4)?;
    let spoilt = stream.capture(|stream| {
        stream.fork()?.fill(&mut data, 1)?;
        refused(lab.context.synchronize(), ErrorKind::Capturing, &[]);
        refused(
            stream.fill(&mut data, 1),
            ErrorKind::Capturing,
            &["capture again"],
        );
        Ok::<_, Error>(())
    });
    refused(spoilt, ErrorKind::Capturing, &["invalidated"]);
    drop(lab.simulator().map(|it| it.take_violations()));
    let graph = stream.capture(|stream| stream.fill(&mut data, 2))?;
    stream.launch(&graph)?;
    assert_eq!(stream.to_vec(&data)?, [2; 4]);
    Ok(())
}

#[test]
fn an_update_is_in_place_where_it_can_be_and_spares_queued_launches() -> Result<()> {
    let lab = Lab::new();
    let (kernel, mut stream) = (add_kernel(&lab.context)?, lab.context.create_stream()?);
    let (mut old, mut new) = (stream.alloc_zeroed(9)?, stream.alloc_zeroed(999)?);
    let mut graph = stream.capture(|stream| add(stream, &kernel, &mut old, 1))?;
    let stall = Stall::new(&lab.stream)?;
    lab.stream.launch(&graph)?;
    let opened = stall.open_soon();
    assert!(graph.update(&mut stream, |stream| add(stream, &kernel, &mut new, 2))?);
    stream.launch(&graph)?;
    assert!(
        graph
            .update(&mut stream, |stream| stream.synchronize())
            .is_err()
    );
    stream.launch(&graph)?;
    let twice = |stream: &StreamRef| (0..2).try_for_each(|_| add(stream, &kernel, &mut new, 10));
    assert!(!graph.update(&mut stream, twice)?);
    stream.launch(&graph)?;
    assert_eq!(
        (stream.to_vec(&old)?, stream.to_vec(&new)?),
        (vec![1; 9], vec![24; 999])
    );
    opened.join().unwrap()
}

#[test]
fn a_launch_makes_the_same_few_calls_for_any_number_of_buffers() -> Result<()> {
    let lab = Lab::simulated("");
    let mut stream = lab.context.create_stream()?;
    let mut buffers = (0..300)
        .map(|_| lab.stream.alloc::<u8>(4))
        .collect::<Result<Vec<_>>>()?;
    let graph =
        stream.capture(|stream| buffers.iter_mut().try_for_each(|it| stream.fill(it, 1)))?;
    stream.launch(&graph)?;
    lab.machine().clear_calls();
    lab.context.with_current(|| stream.launch(&graph))??;
    let calls = lab.machine().calls();
    let calls: Vec<_> = calls
        .iter()
        .map(|it| it.name)
        .filter(|it| !it.starts_with("cuCtx"))
        .collect();
    assert_eq!(calls, ["cuGraphLaunch"]);
    Ok(())
}

/// Adds to one of four buffers, or copies part of one into another.
#[derive(Clone, Copy)]
enum Step {
    Add(usize, u32),
    Copy(usize, usize, usize),
}

#[test]
fn any_mix_of_launches_and_other_work_runs_as_if_in_turn() -> Result<()> {
    const LEN: usize = 64;
    for seed in 0..20 {
        let (lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(seed));
        let kernel = add_kernel(&lab.context)?;
        let mut streams = [(); 3].map(|()| lab.context.create_stream().unwrap());
        let mut buffers = [(); 4].map(|()| lab.stream.alloc_zeroed::<u32>(LEN).unwrap());
        let (mut model, mut graphs) = ([[0_u32; LEN]; 4], Vec::<(Graph, Vec<Step>)>::new());
        let mut queue = |stream: &StreamRef, step| match step {
            Step::Add(to, amount) => add(stream, &kernel, &mut buffers[to], amount),
            Step::Copy(to, from, start) => {
                let [dst, src] = buffers.get_disjoint_mut([to, from]).unwrap();
                stream.copy(&mut dst.slice_mut(start..)?, &src.slice(start..)?)
            }
        };
        let mut apply = |step| match step {
            Step::Add(to, amount) => model[to].iter_mut().for_each(|it| *it += amount),
            Step::Copy(to, from, start) => {
                let source = model[from];
                model[to][start..].copy_from_slice(&source[start..]);
            }
        };
        for _ in 0..60 {
            let any_step = |_| match (random.usize(..4), random.usize(..4)) {
                (to, from) if to < from => Step::Add(to, random.u32(1..99)),
                (to, from) => Step::Copy(to, (to + 1 + from % 3) % 4, random.usize(..LEN)),
            };
            let steps: Vec<_> = (0..3).map(any_step).collect();
            let (stream, which) = (&mut streams[random.usize(..3)], random.usize(..4));
            let mut record =
                |stream: &StreamRef| steps.iter().try_for_each(|&it| queue(&*stream.fork()?, it));
            match (random.u8(..10), which < graphs.len()) {
                (0..=4, true) => {
                    stream.launch(&graphs[which].0)?;
                    graphs[which].1.iter().copied().for_each(&mut apply);
                }
                (5, true) => drop(graphs.remove(which)),
                (6, true) => {
                    graphs[which].0.update(stream, &mut record)?;
                    graphs[which].1.clone_from(&steps);
                }
                (0..=6, false) => graphs.push((stream.capture(&mut record)?, steps.clone())),
                _ => queue(stream, steps[0]).map(|()| apply(steps[0]))?,
            }
        }
        for (buffer, expected) in buffers.iter().zip(model) {
            assert_eq!(lab.stream.to_vec(buffer)?, expected, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn threads_that_launch_and_use_the_buffers_take_turns() -> Result<()> {
    const ROUNDS: u32 = 200;
    let lab = Lab::new();
    let (kernel, mut stream) = (add_kernel(&lab.context)?, lab.context.create_stream()?);
    let (mut data, mut host) = (stream.alloc_zeroed(64)?, lab.context.alloc_pinned(64)?);
    let mut record = |stream: &StreamRef| {
        add(stream, &kernel, &mut data, 1)?;
        stream.copy(&mut host, &data)
    };
    let graphs = [stream.capture(&mut record)?, stream.capture(&mut record)?];
    thread::scope(|scope| {
        for graph in [&graphs[0], &graphs[0], &graphs[1]] {
            let stream = lab.context.create_stream()?;
            scope.spawn(move || (0..ROUNDS).for_each(|_| stream.launch(graph).unwrap()));
        }
        (0..ROUNDS).try_for_each(|_| {
            add(&lab.stream, &kernel, &mut data, 1)?;
            host.with_slice(.., |it| assert!(it.iter().all(|word| *word == it[0])))
        })
    })?;
    assert_eq!(stream.to_vec(&data)?, [4 * ROUNDS; 64]);
    Ok(())
}

#[test]
fn a_graph_that_waits_for_a_flag_holds_up_no_free_and_no_earlier_buffer() -> Result<()> {
    let lab = Lab::new();
    let (mut stream, go) = (
        lab.context.create_stream()?,
        lab.context.create_host_flag(0_u32)?,
    );
    let graph = stream.capture(|stream| stream.wait_flag(&go, Until::Equal(1)))?;
    let _watchdog = Watchdog::new(&go, Until::Equal(1));
    let (data, unused) = (
        stream.alloc_zeroed::<u8>(4)?,
        lab.context.alloc_pinned::<u8>(4)?,
    );
    stream.launch(&graph)?;
    drop(unused);
    assert!(!lab.cuda.reclaim()?);
    assert_eq!(lab.stream.to_vec(&data)?, [0; 4]);
    assert!(!go.was_cancelled());
    go.store(1)?;
    stream.synchronize()
}
