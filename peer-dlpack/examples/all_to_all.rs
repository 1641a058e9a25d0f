//! Ranks in separate processes exchange data and meet at a barrier, as expert-parallel libraries do.
//!
//! Each rank has a window of shared GPU memory that all ranks map. In a round it copies a part into
//! every window, and then queues one batch of flag writes and waits. No host takes part in a round.
//!
//! `cargo run --release --example all_to_all -- [ROUNDS]`

#[cfg(target_os = "linux")]
fn main() -> ranks::Result {
    let rounds = std::env::args()
        .nth(1)
        .map_or(Ok(10_000), |it| it.parse())?;
    let mut command = std::process::Command::new(std::env::current_exe()?);
    ranks::run(rounds, command.arg(rounds.to_string()))
}

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("sharing between processes needs Linux");
}

#[cfg(target_os = "linux")]
pub mod ranks {
    //! Rank 0 starts the others, with a socket to it as their standard input.

    use std::io::{IoSlice, IoSliceMut, Read, Write};
    use std::mem::MaybeUninit;
    use std::net::Shutdown;
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::process::Command;
    use std::sync::Arc;
    use std::time::{Duration, Instant};
    use std::{env, io, thread};

    use peer_dlpack::cuda_safe::{Flag, FlagArray, Until};
    use peer_dlpack::{DType, Device, Mover, Options, Tensor};
    use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};

    /// What any step gives.
    pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

    const RANKS: usize = 4;
    /// What one rank sends another in a round.
    const WORDS: usize = 256;
    /// How many rounds are queued before their data is checked.
    const QUEUED: usize = 100;

    struct Rank {
        mover: Mover,
        rank: usize,
        gpu: usize,
        /// Each has two halves, so that a round never overwrites what the last one still reads.
        windows: Vec<Tensor>,
        /// A row for each rank, in which each rank writes the rounds that it has sent.
        flags: FlagArray<u32>,
    }

    /// Runs this process's rank. `command` must start this program again.
    pub fn run(rounds: usize, command: &mut Command) -> Result {
        let rank = env::var("ALL_TO_ALL_RANK").map_or(Ok(0), |it| it.parse())?;
        let (mover, options) = (Mover::new()?, Options::new());
        let gpu = rank % mover.cuda()?.device_count();
        let context = mover.context(gpu)?;
        let window = mover.empty_shared(&[2, RANKS, WORDS], DType::U32, Device::Cuda(gpu))?;
        let (mut sockets, mut children) = (Vec::new(), Vec::new());
        let (windows, flags) = if rank == 0 {
            for other in 1..RANKS {
                let (ours, theirs) = UnixStream::pair()?;
                let command = command.env("ALL_TO_ALL_RANK", other.to_string());
                children.push(command.stdin(OwnedFd::from(theirs)).spawn()?);
                // The command must not keep the other end open, or a death would not show.
                command.stdin(std::process::Stdio::null());
                sockets.push(ours);
            }
            let (mut windows, flags) = (vec![window], context.create_host_flags(RANKS * RANKS)?);
            for socket in &sockets {
                windows.extend(mover.recv(socket, &options)?);
            }
            for socket in &sockets {
                mover.send_many(socket, &windows, &options)?;
                send_descriptor(socket, flags.export()?)?;
            }
            (windows, flags)
        } else {
            let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
            mover.send(&socket, &window, &options)?;
            let windows = mover.recv(&socket, &options)?;
            let flags = context.import_host_flags(receive_descriptor(&socket)?, RANKS * RANKS)?;
            sockets.push(socket);
            (windows, flags)
        };

        let sockets = Arc::new(sockets);
        for index in 0..sockets.len() {
            let (sockets, row) = (
                Arc::clone(&sockets),
                flags[rank * RANKS..][..RANKS].to_vec(),
            );
            thread::spawn(move || watch(&sockets, index, &row, rounds as u32));
        }
        let start = Instant::now();
        Rank {
            mover,
            rank,
            gpu,
            windows,
            flags,
        }
        .exchange(rounds)?;
        let seconds = start.elapsed().as_secs_f64();
        if rank != 0 {
            return Ok((&sockets[0]).write_all(b"done")?);
        }
        for mut child in children {
            child
                .wait()?
                .success()
                .then_some(())
                .ok_or("a rank failed")?;
        }
        println!("{RANKS} ranks passed {rounds} rounds with exact data, in {seconds:.2} s");
        Ok(())
    }

    impl Rank {
        fn exchange(mut self, rounds: usize) -> Result {
            let (mover, rank, device) = (&self.mover, self.rank, Device::Cuda(self.gpu));
            mover.warm_up(&self.windows.iter().map(Tensor::device).collect::<Vec<_>>())?;
            let context = mover.context(self.gpu)?;
            let (stream, mut barrier) = (context.create_stream()?, context.create_batch());
            let (queued, row) = (
                Options::new().on(&stream),
                &self.flags[rank * RANKS..][..RANKS],
            );
            for first in (0..rounds).step_by(QUEUED) {
                let rounds = first..rounds.min(first + QUEUED);
                let parts = |ranks: fn(usize, usize) -> (usize, usize)| -> Vec<u32> {
                    let each = rounds
                        .clone()
                        .flat_map(|it| (0..RANKS).map(move |peer| (it, peer)));
                    each.flat_map(|(round, peer)| part(round, ranks(rank, peer)))
                        .collect()
                };
                let outgoing = Tensor::from_vec(parts(|rank, peer| (rank, peer)));
                let mut outgoing = mover.to(&outgoing, device, &Options::new())?;
                let (len, mut log) = (
                    outgoing.len(),
                    mover.empty(outgoing.shape(), DType::U32, device)?,
                );
                for round in rounds.clone() {
                    let (half, own) = (round % 2 * RANKS, (round - first) * RANKS);
                    for (peer, window) in self.windows.iter_mut().enumerate() {
                        window.set_layout(&[WORDS], &[1], (half + rank) * WORDS)?;
                        outgoing.set_layout(&[WORDS], &[1], (own + peer) * WORDS)?;
                        mover.copy(window, &outgoing, &queued)?;
                    }
                    // All writes come before any wait. The other order would deadlock.
                    barrier.clear();
                    for peer in 0..RANKS {
                        barrier.write(&self.flags[peer * RANKS + rank], round as u32 + 1)?;
                    }
                    for flag in row {
                        barrier.wait(flag, Until::AtLeast(round as u32 + 1))?;
                    }
                    stream.submit(&barrier)?;
                    self.windows[rank].set_layout(&[RANKS * WORDS], &[1], half * WORDS)?;
                    log.set_layout(&[RANKS * WORDS], &[1], own * WORDS)?;
                    mover.copy(&mut log, &self.windows[rank], &queued)?;
                }
                log.set_layout(&[len], &[1], 0)?;
                let arrived = mover.to_vec::<u32>(&log)?;
                if row.iter().any(Flag::was_cancelled) {
                    return Err(format!("rank {rank} stops, since another has died").into());
                } else if arrived != parts(|rank, peer| (peer, rank)) {
                    return Err(format!("rank {rank} got wrong data in rounds {rounds:?}").into());
                }
            }
            Ok(())
        }
    }

    /// What one rank sends another in `round`. No word of it comes twice in 10,000 rounds.
    fn part(round: usize, (from, to): (usize, usize)) -> impl Iterator<Item = u32> {
        let first = ((round * RANKS + from) * RANKS + to) * WORDS;
        (first..first + WORDS).map(|it| (it as u32).wrapping_mul(0x9e37_79b1))
    }

    /// If the peer on a socket ends without saying "done", ends this rank's waits and tells the rest.
    fn watch(sockets: &[UnixStream], index: usize, row: &[Flag<u32>], rounds: u32) {
        if matches!((&sockets[index]).read(&mut [0; 4]), Ok(1..)) {
            return;
        }
        sockets
            .iter()
            .for_each(|it| drop(it.shutdown(Shutdown::Both)));
        // The ranks that live still write lower rounds, so one release is not enough.
        while row
            .iter()
            .all(|flag| flag.release(Until::AtLeast(rounds)).is_ok())
        {
            thread::sleep(Duration::from_micros(100));
        }
    }

    fn send_descriptor(socket: &UnixStream, descriptor: OwnedFd) -> Result {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, all) = (
            net::SendAncillaryBuffer::new(&mut room),
            [descriptor.as_fd()],
        );
        control.push(SendAncillaryMessage::ScmRights(&all));
        net::sendmsg(
            socket,
            &[IoSlice::new(&[0])],
            &mut control,
            net::SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    fn receive_descriptor(socket: &UnixStream) -> Result<OwnedFd> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, flags) = (
            net::RecvAncillaryBuffer::new(&mut room),
            net::RecvFlags::CMSG_CLOEXEC,
        );
        net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            flags,
        )?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut all)) => all.next(),
            _ => None,
        }
        .ok_or("rank 0 sent no descriptor".into())
    }
}
