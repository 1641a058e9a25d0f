//! Reading one message from a socket, whatever its sender has put there.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use bytemuck::pod_read_unaligned;
use cuda_safe::internal::Interrupt;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown,
};

use super::socket::{BATCH, Header, MAGIC, MOST_BODY_BYTES, PACKET, Socket, VERSION, markers};
use super::{failed, refused};
use crate::error::{Error, ErrorKind, Result};

const MOST_DESCRIPTORS: usize = 1 << 20;
/// The most descriptors that Linux passes at once.
const MOST_AT_ONCE: usize = 253;

impl Socket<'_> {
    /// Shuts down the direction in which a message was lost, and closes what it holds. The caller
    /// would otherwise take a part of that message, or the next one, for it.
    pub(crate) fn stop_reading(&self) {
        let _ = net::shutdown(self.descriptor, Shutdown::Read);
        let mut discarded = vec![0; PACKET];
        while let Ok((1.., _)) = net::recv(self.descriptor, &mut discarded[..], RecvFlags::DONTWAIT)
        {
        }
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
                let error = refused("did not come from `send`; both sides must take turns alike");
                return Err(self.abandon(error));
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

    fn abandon(&mut self, error: Error) -> Error {
        self.socket.stop_reading();
        self.broken.insert(error).clone()
    }
}
