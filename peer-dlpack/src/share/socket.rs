//! Messages and their descriptors on the caller's Unix socket.
//!
//! A message is a header, a body, and one byte for each batch of descriptors after the first, which
//! comes with the header. Every version keeps this frame, so that any other can skip its messages.
//! Batches keep few descriptors open at a time on both sides.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use cuda_safe::internal::{Backoff, Interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketType,
};

use super::{failed, refused};
use crate::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 8] = *b"pdlpack\0";
const VERSION: u32 = 1;
const MOST_BODY_BYTES: usize = 16 << 20;
const MOST_DESCRIPTORS: usize = 1 << 20;
const BATCH: usize = 32;
/// The most that Linux passes at once.
const MOST_AT_ONCE: usize = 253;
/// The most bytes of one write, which a socket that keeps boundaries must take whole.
const PACKET: usize = 32 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    body_bytes: u32,
    descriptors: u32,
}

/// The bytes that follow a body, for so many descriptors.
fn markers(descriptors: usize) -> usize {
    descriptors.div_ceil(BATCH).saturating_sub(1)
}

/// A connected Unix socket, for one call.
pub struct Socket<'a> {
    descriptor: BorrowedFd<'a>,
    is_stream: bool,
    /// How long a wait may last. Zero holds only until a message has begun.
    pub timeout: Option<Duration>,
}

impl<'a> Socket<'a> {
    /// With the socket's own timeout for sending or for receiving, which is zero if it never blocks.
    pub fn new(descriptor: BorrowedFd<'a>, sends: bool) -> Result<Self> {
        if sockopt::socket_domain(descriptor) != Ok(AddressFamily::UNIX) {
            return Err(Error::argument(
                "only a Unix socket carries shared memory; pass a connected one, as `socketpair` makes",
            ));
        }
        let ask = || {
            let direction = if sends { Timeout::Send } else { Timeout::Recv };
            let mode = rustix::fs::fcntl_getfl(descriptor)?;
            Ok(Self {
                descriptor,
                is_stream: sockopt::socket_type(descriptor)? == SocketType::STREAM,
                timeout: match mode.contains(rustix::fs::OFlags::NONBLOCK) {
                    true => Some(Duration::ZERO),
                    false => sockopt::socket_timeout(descriptor, direction)?,
                },
            })
        };
        ask().map_err(|errno| failed("getsockopt", errno))
    }

    /// Repeats `call` until it would not block, waiting for `events` in between.
    fn when_ready<T>(
        &self,
        (events, has_begun): (PollFlags, bool),
        interrupt: Interrupt<'_>,
        mut call: impl FnMut() -> Result<T, Errno>,
    ) -> Result<Result<T, Errno>> {
        const LOOK_UP_EVERY: Duration = Duration::from_millis(20);
        let timeout = self.timeout.filter(|it| !(has_begun && it.is_zero()));
        let (start, mut backoff) = (Instant::now(), Backoff::new(interrupt));
        loop {
            let errno = match call() {
                Err(errno @ (Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS)) => errno,
                done => return Ok(done),
            };
            let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(start.elapsed()));
            if left.is_zero() {
                let message = "the socket timed out, or would block; its peer is not ready";
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            // The user's descriptors in flight are at their limit. No event says when that ends.
            if errno == Errno::TOOMANYREFS {
                backoff.idle()?;
                continue;
            }
            let pause = Timespec::try_from(left.min(LOOK_UP_EVERY)).ok();
            let _ = poll(&mut [PollFd::new(&self.descriptor, events)], pause.as_ref());
            backoff.progressed()?;
        }
    }

    /// Sends `body` with the `count` descriptors that `descriptors` opens as they are needed.
    pub(crate) fn send(
        &self,
        body: &[u8],
        (count, mut descriptors): (usize, impl Iterator<Item = Result<OwnedFd>>),
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        if body.len() > MOST_BODY_BYTES {
            return Err(Error::argument(format!(
                "the tensors take {} bytes to describe, and a message holds {MOST_BODY_BYTES}; send \
                 fewer at a time",
                body.len()
            )));
        }
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            body_bytes: body.len() as u32,
            descriptors: count as u32,
        };
        let mut batch = || descriptors.by_ref().take(BATCH).collect::<Result<Vec<_>>>();
        let (bytes, mut has_begun) = ([bytes_of(&header), body].concat(), false);
        let mut write = |bytes: &[u8], batch| {
            // Half a message would be taken for the start of the next.
            self.write(bytes, batch, &mut has_begun, interrupt)
                .inspect_err(|_| {
                    let _ = has_begun.then(|| net::shutdown(self.descriptor, Shutdown::Write));
                })
        };
        write(&bytes, batch()?)?;
        // Without its descriptors the receiver refuses the message, and can take the next.
        let mut opened = Ok(());
        for _ in 0..markers(count) {
            let next = opened.clone().and_then(|()| batch());
            write(
                &[0],
                next.unwrap_or_else(|error| (opened = Err(error), Vec::new()).1),
            )?;
        }
        opened
    }

    fn write(
        &self,
        mut bytes: &[u8],
        mut batch: Vec<OwnedFd>,
        has_begun: &mut bool,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            let send = || {
                let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
                let borrowed: Vec<_> = batch.iter().map(AsFd::as_fd).collect();
                let mut control = SendAncillaryBuffer::new(&mut room);
                if !borrowed.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(&borrowed));
                }
                let packet = [IoSlice::new(&bytes[..bytes.len().min(PACKET)])];
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                net::sendmsg(self.descriptor, &packet, &mut control, flags)
            };
            match self.when_ready((PollFlags::OUT, *has_begun), interrupt, send)? {
                Ok(sent) => (bytes, batch, *has_begun) = (&bytes[sent..], Vec::new(), true),
                Err(Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN) => {
                    let message =
                        "send found the socket closed or not connected; its peer may have died";
                    return Err(Error::new(ErrorKind::Disconnected, message));
                }
                Err(errno) => return Err(failed("sendmsg", errno)),
            }
        }
        Ok(())
    }

    /// Calls `take` with the next message's body and descriptors. However that ends, the rest of
    /// the message is read and closed, so that the socket is ready for the next.
    pub(crate) fn receive<T>(
        &self,
        interrupt: Interrupt<'_>,
        take: impl FnOnce(Vec<u8>, &mut Reader<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut reader = Reader {
            socket: self,
            interrupt,
            bytes: Vec::new(),
            descriptors: VecDeque::new(),
            declared: 0,
            arrived: 0,
            length: 0,
            has_lost_some: false,
            broken: None,
        };
        let header = reader.header()?;
        let body = size_of::<Header>()..size_of::<Header>() + header.body_bytes as usize;
        reader.declared = header.descriptors as usize;
        reader.length = body.end + markers(reader.declared);
        reader.fill(body.end)?;
        let taken = match header.version {
            VERSION => take(reader.bytes[body].to_vec(), &mut reader),
            other => Err(refused(format_args!(
                "has version {other}, and this library reads version {VERSION}; use one release of \
                 peer-dlpack on both sides"
            ))),
        };
        while reader.bytes.len() < reader.length {
            reader.descriptors.clear();
            reader.fill(reader.bytes.len() + 1)?;
        }
        let taken = taken?;
        match (reader.arrived, reader.bytes.len()) == (reader.declared, reader.length) {
            true => Ok(taken),
            false => Err(refused(
                "has more descriptors or bytes than its header says",
            )),
        }
    }
}

/// One message on its way in.
pub(crate) struct Reader<'a> {
    socket: &'a Socket<'a>,
    interrupt: Interrupt<'a>,
    bytes: Vec<u8>,
    descriptors: VecDeque<OwnedFd>,
    /// The descriptors that the header promises.
    pub(crate) declared: usize,
    arrived: usize,
    /// The bytes that the header promises.
    length: usize,
    has_lost_some: bool,
    /// Why no more can be read.
    broken: Option<Error>,
}

impl Reader<'_> {
    fn header(&mut self) -> Result<Header> {
        while self.bytes.len() < size_of::<Header>() {
            self.read(size_of::<Header>() - self.bytes.len())?;
            if !self
                .bytes
                .iter()
                .zip(MAGIC)
                .all(|(&got, wanted)| got == wanted)
            {
                return Err(refused(
                    "did not come from `send`; both sides must take turns alike",
                ));
            }
        }
        let header: Header = pod_read_unaligned(&self.bytes[..size_of::<Header>()]);
        let Header {
            version,
            body_bytes,
            descriptors,
            ..
        } = header;
        if body_bytes as usize > MOST_BODY_BYTES || descriptors as usize > MOST_DESCRIPTORS {
            return Err(self.abandon(refused(format_args!(
                "of version {version} has {body_bytes} bytes and {descriptors} descriptors, where \
                 the limits are {MOST_BODY_BYTES} and {MOST_DESCRIPTORS}"
            ))));
        }
        Ok(header)
    }

    pub(crate) fn next_descriptor(&mut self) -> Result<OwnedFd> {
        if self.descriptors.is_empty() && self.bytes.len() < self.length && !self.has_lost_some {
            self.fill(self.bytes.len() + 1)?;
        }
        let next = self.descriptors.pop_front();
        // After a gap, the rest would stand for the wrong memory.
        let batches =
            1 + markers(self.declared).saturating_sub(self.length.saturating_sub(self.bytes.len()));
        let is_short = self.arrived < self.declared.min(batches * BATCH);
        match next {
            _ if self.has_lost_some => Err(Error::new(
                ErrorKind::System,
                "recv has no room for a message's descriptors; close some, or raise `ulimit -n`",
            )),
            Some(next) if !is_short => Ok(next),
            _ => Err(refused(format_args!(
                "is short of descriptors: {} came, of {}",
                self.arrived, self.declared
            ))),
        }
    }

    fn fill(&mut self, length: usize) -> Result<()> {
        while self.bytes.len() < length {
            self.read(length - self.bytes.len())?;
        }
        Ok(())
    }

    /// Reads at least one byte. On a stream it is at most `wanted`, so never the next message's.
    fn read(&mut self, wanted: usize) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)?;
        let (socket, start) = (self.socket, self.bytes.len());
        let room = if socket.is_stream {
            wanted.min(PACKET)
        } else {
            PACKET
        };
        self.bytes.resize(start + room, 0);
        let interrupt = self.interrupt;
        let got = socket.when_ready((PollFlags::IN, start > 0), interrupt, || {
            self.read_now(start)
        });
        self.bytes
            .truncate(start + got.as_ref().map_or(0, |it| it.unwrap_or(0)));
        let error = match got {
            Ok(Ok(1..)) => return Ok(()),
            Ok(Ok(0) | Err(Errno::CONNRESET)) if start == 0 => Error::new(
                ErrorKind::Closed,
                "recv found the socket closed by its peer",
            ),
            Ok(Ok(0) | Err(Errno::CONNRESET)) => Error::new(
                ErrorKind::Truncated,
                format!(
                    "recv refused a message that is truncated: its socket closed after {start} bytes"
                ),
            ),
            Ok(Err(Errno::NOTCONN | Errno::INVAL)) => {
                Error::new(ErrorKind::Disconnected, "recv needs a connected socket")
            }
            Ok(Err(errno)) => failed("recvmsg", errno),
            Err(error) => error,
        };
        Err(if start > 0 {
            self.abandon(error)
        } else {
            error
        })
    }

    fn read_now(&mut self, start: usize) -> Result<usize, Errno> {
        // With room for the credentials that a caller may have asked for.
        let mut room = [MaybeUninit::uninit();
            rustix::cmsg_space!(ScmRights(MOST_AT_ONCE), ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let into = &mut [IoSliceMut::new(&mut self.bytes[start..])];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = net::recvmsg(self.socket.descriptor, into, &mut control, flags)?;
        self.has_lost_some |= received.flags.contains(ReturnFlags::CTRUNC);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(batch) = message {
                self.arrived += batch.len();
                self.descriptors.extend(batch);
            }
        }
        // More than a sender passes ahead of its bytes would fill the process's table.
        self.descriptors.truncate(MOST_AT_ONCE);
        Ok(received.bytes)
    }

    /// Stops reading a socket on which the next message cannot be found, and closes what it holds.
    fn abandon(&mut self, error: Error) -> Error {
        let _ = net::shutdown(self.socket.descriptor, Shutdown::Read);
        let mut discarded = vec![0; PACKET];
        while let Ok((1.., _)) = net::recv(
            self.socket.descriptor,
            &mut discarded[..],
            RecvFlags::DONTWAIT,
        ) {}
        self.broken.insert(error).clone()
    }
}
