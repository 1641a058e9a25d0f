//! Pinning host memory where it lies.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;

use cuda_safe::sys::CUresult;
use cuda_safe::{Cuda, ErrorKind, MemoryKind, Registration, Result};

use crate::common::{Lab, PATIENCE, Stall, counting, refused};

fn is_pinned(lab: &Lab, address: u64) -> bool {
    let info = lab.cuda.pointer_info(address).unwrap();
    info.is_some_and(|it| it.kind == MemoryKind::Pinned)
}

fn register(lab: &Lab, bytes: &Arc<[u8]>, start: usize, len: usize) -> Result<Registration> {
    let address = bytes[start..start + len].as_ptr().expose_provenance() as u64;
    // SAFETY: the clone keeps the memory, and no work uses it.
    unsafe { lab.context.register_raw(address, len, Arc::clone(bytes)) }
}

#[test]
fn a_vector_or_huge_pages_outlive_a_stalled_copy() -> Result<()> {
    const LEN: usize = 5 << 20;
    for is_vector in [true, false] {
        let (lab, mut elements) = (Lab::new(), counting(LEN));
        let mut device = lab.stream.alloc_zeroed::<u32>(LEN)?;
        let mut source = match is_vector {
            true => lab.context.register(&mut elements)?,
            false => lab.context.alloc_pinned(LEN)?,
        };
        if !is_vector {
            assert!(source.read()?.iter().all(|&it| it == 0));
            source.write()?.copy_from_slice(&elements);
        }
        let (address, stall) = (source.address(), Stall::new(&lab.stream)?);
        lab.stream.copy(&mut device, &source)?;
        drop(source);
        assert!(is_pinned(&lab, address));
        stall.open()?;
        assert!(lab.stream.to_vec(&device)? == counting(LEN));
        lab.cuda.reclaim()?;
        assert!(!is_pinned(&lab, address));
    }
    Ok(())
}

#[test]
fn an_empty_vector_needs_no_driver() -> Result<()> {
    let lab = Lab::simulated("");
    assert!(
        lab.context
            .register(&mut Vec::<u64>::new())?
            .read()?
            .is_empty()
    );
    assert_eq!(lab.count("HostRegister"), 0);
    Ok(())
}

#[test]
fn the_owner_lives_until_the_last_overlapping_registration_goes() -> Result<()> {
    let (lab, bytes) = (Lab::new(), Arc::<[u8]>::from(vec![0; 10_000]));
    let (first, second) = (
        register(&lab, &bytes, 0, 6000)?,
        register(&lab, &bytes, 5000, 5000)?,
    );
    let start = bytes.as_ptr().addr() as u64;
    drop(first);
    lab.cuda.reclaim()?;
    assert!(is_pinned(&lab, start + 5000) && is_pinned(&lab, start + 9999));
    drop(second);
    lab.cuda.reclaim()?;
    assert!(!is_pinned(&lab, start + 5000) && Arc::strong_count(&bytes) == 1);
    Ok(())
}

#[test]
fn owners_that_reclaim_are_not_dropped_within_each_other() -> Result<()> {
    const OWNERS: usize = 20;
    thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });
    struct Reclaiming(Cuda, Sender<usize>);
    impl Drop for Reclaiming {
        fn drop(&mut self) {
            let depth = DEPTH.replace(DEPTH.get() + 1);
            self.0.reclaim().unwrap();
            DEPTH.set(depth);
            self.1.send(depth).unwrap();
        }
    }

    let (lab, (sender, depths)) = (Lab::new(), mpsc::channel());
    for _ in 0..OWNERS {
        let bytes = vec![0_u8; 100];
        let address = bytes.as_ptr().expose_provenance() as u64;
        let owner = (bytes, Reclaiming(lab.cuda, sender.clone()));
        // SAFETY: the owner keeps the memory, and no work uses it.
        drop(unsafe { lab.context.register_raw(address, 100, owner) }?);
    }
    lab.cuda.reclaim()?;
    for _ in 0..OWNERS {
        assert_eq!(depths.recv_timeout(PATIENCE), Ok(0));
    }
    Ok(())
}

#[test]
fn threads_register_overlapping_ranges() -> Result<()> {
    let (lab, bytes) = (Lab::new(), Arc::<[u8]>::from(vec![0; 10_000]));
    let churn = |thread: usize| {
        for round in 0..50 {
            let start = (thread * 977 + round * 1531) % 7000;
            let _held = register(&lab, &bytes, start, 3000).unwrap();
            for offset in [start, start + 1500, start + 2999] {
                assert!(is_pinned(&lab, bytes[offset..].as_ptr().addr() as u64));
            }
        }
    };
    thread::scope(|scope| (0..3).for_each(|it| _ = scope.spawn(move || churn(it))));
    lab.cuda.reclaim()?;
    assert_eq!(Arc::strong_count(&bytes), 1);
    Ok(())
}

#[test]
fn a_refusal_leaves_the_vector_and_names_the_remedy() -> Result<()> {
    let (lab, mut elements) = (Lab::simulated(""), counting(100));
    (lab.machine()).fail_always("cuMemHostRegister_v2", CUresult::CUDA_ERROR_NOT_SUPPORTED);
    let words = ["cuMemHostRegister", "copy it to pinned memory"];
    refused(
        lab.context.register(&mut elements),
        ErrorKind::Unsupported,
        &words,
    );
    assert_eq!(elements, counting(100));
    assert!(is_pinned(
        &lab,
        lab.context.alloc_pinned::<u8>(16 << 20)?.address()
    ));
    Ok(())
}

#[test]
fn device_memory_and_wrapping_ranges_are_refused() -> Result<()> {
    let lab = Lab::new();
    let device = lab.context.alloc_unpooled::<u8>(64)?;
    for (address, words) in [
        (device.address(), "only host memory"),
        (u64::MAX, "overflow"),
    ] {
        // SAFETY: neither is registered.
        let result = unsafe { lab.context.register_raw(address, 64, ()) };
        refused(result, ErrorKind::InvalidArgument, &[words]);
    }
    Ok(())
}
