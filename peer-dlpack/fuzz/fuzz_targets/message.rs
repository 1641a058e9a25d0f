//! `recv`, given a real message whose bytes and descriptors have been changed.

#![no_main]

use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use cuda_sim::Machine;
use libfuzzer_sys::fuzz_target;
use peer_dlpack::cuda_safe::Cuda;
use peer_dlpack::{DType, Device, ErrorKind, Mover, Options, Tensor};
use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};

#[derive(Arbitrary, Debug)]
struct Changes {
    /// Each replaces so many bytes at a place.
    splices: Vec<(u8, u8, Vec<u8>)>,
    /// Whether the header then gets the body's new length, so that the body is parsed.
    keeps_frame: bool,
    descriptors: Vec<u8>,
}

struct Original {
    mover: Mover,
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    machine: Machine,
}

static ORIGINAL: LazyLock<Original> = LazyLock::new(|| {
    let machine = Machine::new("delay=0").unwrap();
    machine.record_calls(false);
    let cuda = Cuda::with_driver(machine.driver()).unwrap();
    let mover = Mover::builder().cuda(cuda).build().unwrap();
    let tensors =
        [Device::Cpu, Device::Cuda(1)].map(|it| mover.empty(&[3, 5], DType::F16, it).unwrap());
    let (ours, theirs) = UnixStream::pair().unwrap();
    mover.send_many(&ours, &tensors, &Options::new()).unwrap();

    let (mut bytes, mut room) = (vec![0; 4096], [MaybeUninit::uninit(); 256]);
    let mut control = net::RecvAncillaryBuffer::new(&mut room);
    let into = &mut [IoSliceMut::new(&mut bytes)];
    let count = net::recvmsg(&theirs, into, &mut control, net::RecvFlags::empty())
        .unwrap()
        .bytes;
    bytes.truncate(count);
    let Some(RecvAncillaryMessage::ScmRights(passed)) = control.drain().next() else {
        panic!("the message has no descriptors");
    };
    // A pipe whose writer has gone stands for a lease, or for a sender that has died.
    let descriptors = passed.chain([std::io::pipe().unwrap().0.into()]).collect();
    Original {
        mover,
        bytes,
        descriptors,
        machine,
    }
});

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fuzz_target!(|changes: Changes| {
    const HEADER: usize = 20;
    let Original {
        mover,
        bytes,
        descriptors,
        machine,
    } = &*ORIGINAL;
    let (mut bytes, before) = (bytes.clone(), open_descriptors());
    for (place, count, new) in changes.splices {
        let start = usize::from(place).min(bytes.len());
        bytes.splice(start..bytes.len().min(start + usize::from(count)), new);
    }
    if changes.keeps_frame && bytes.len() >= HEADER {
        let length = (bytes.len() - HEADER) as u32;
        bytes[12..16].copy_from_slice(&length.to_ne_bytes());
    }
    let pick = |index: &u8| descriptors[usize::from(*index) % descriptors.len()].as_fd();
    let passed: Vec<_> = changes.descriptors.iter().take(40).map(pick).collect();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut room = [MaybeUninit::uninit(); 256];
    let mut control = net::SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    net::sendmsg(
        &ours,
        &[IoSlice::new(&bytes)],
        &mut control,
        net::SendFlags::empty(),
    )
    .unwrap();
    drop(ours);

    match mover.recv(&theirs, &Options::new()) {
        Ok(tensors) => {
            let is_small = |it: &&Tensor| it.byte_len() <= 1 << 16;
            for tensor in tensors.iter().filter(is_small) {
                // Packed elements may lie where no move takes them.
                if let Err(error) = mover.to(tensor, Device::Cpu, &Options::new()) {
                    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
                }
            }
        }
        Err(error) => {
            use ErrorKind::*;
            let kinds = [
                Closed,
                Truncated,
                Disconnected,
                InvalidMessage,
                InvalidDevice,
            ];
            assert!(kinds.contains(&error.kind()), "{error}");
        }
    }
    drop(theirs);
    mover.synchronize().unwrap();
    assert_eq!(
        (open_descriptors(), machine.take_violations()),
        (before, vec![])
    );
});
