//! cudarc's streams and memory with ours. cudarc opens the system's driver, hence the processes.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{mem, thread};

use cuda_safe::{CudarcStream, ErrorKind, Readable, StreamRef, Writable};
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};

use crate::common::child::in_own_process;
use crate::common::{Lab, MOMENT, Stall, counting, current_context, refused};

type Outcome = Result<(), Box<dyn Error>>;

fn with_both(test: impl FnOnce(&Lab, &Arc<CudaContext>) -> Outcome) {
    in_own_process(|| test(&Lab::real(), &CudaContext::new(0)?));
}

/// Makes a missing wait show as wrong bytes.
fn delay(stream: &StreamRef) -> cuda_safe::Result<()> {
    stream.host_function(|| thread::sleep(MOMENT))
}

#[test]
fn cudarc_uses_our_memory_on_any_of_its_streams() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let side = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let (mut src, mut dst) = (lab.stream.alloc::<u32>(64)?, lab.stream.alloc_zeroed(66)?);
        for (stream, value) in [(&shared, 1), (&side, 2)] {
            delay(&lab.stream)?;
            lab.stream.fill(&mut src, value)?;
            let (address, mut part) = (src.address(), dst.slice_mut(1..65)?);
            shared.lend(&src, |src| {
                assert_eq!(src.device_ptr(shared.as_cudarc()).0, address);
                shared.lend_mut(&mut part, |mut dst| {
                    delay(stream).unwrap();
                    stream.as_cudarc().memcpy_dtod(&src, &mut dst)
                })
            })???;
            lab.stream.fill(&mut src, 9)?;
            assert_eq!(
                lab.stream.to_vec(&dst)?,
                [&[0][..], &[value; 64], &[0]].concat()
            );
        }
        Ok(())
    });
}

#[test]
fn we_use_cudarcs_memory_on_any_of_our_streams() {
    with_both(|lab, theirs| {
        for stream in [theirs.default_stream(), theirs.new_stream()?] {
            let shared = CudarcStream::new(&lab.context, Arc::clone(&stream))?;
            let (ones, mut seen) = (
                stream.clone_htod(&counting(8))?,
                lab.stream.alloc::<u32>(8)?,
            );
            let mut slice = stream.alloc_zeros::<u32>(8)?;
            delay(&shared)?;
            stream.memcpy_dtod(&ones, &mut slice)?;
            shared.with_view_mut(slice.slice_mut(4..), |mut view| {
                delay(&lab.stream)?;
                lab.stream.fill(&mut view.slice_mut(2..)?, 0)
            })??;
            assert_eq!(stream.clone_dtoh(&slice)?, [0, 1, 2, 3, 4, 5, 0, 0]);
            shared.with_view(slice.as_view(), |view| {
                delay(&lab.stream)?;
                lab.stream.copy(&mut seen, &view)
            })??;
            stream.memset_zeros(&mut slice)?;
            drop(slice);
            assert_eq!(lab.stream.to_vec(&seen)?, [0, 1, 2, 3, 4, 5, 0, 0]);
        }
        Ok(())
    });
}

#[test]
fn cudarc_runs_on_our_stream() {
    with_both(|lab, theirs| {
        // SAFETY: the one slice is used only here, and goes before the stream.
        let shared = unsafe { CudarcStream::from_stream(lab.context.create_stream()?, theirs) }?;
        let mut slice = shared.as_cudarc().alloc_zeros::<u32>(4)?;
        shared.with_view_mut(slice.as_view_mut(), |mut view| shared.fill(&mut view, 3))??;
        assert_eq!(shared.as_cudarc().clone_dtoh(&slice)?, [3; 4]);
        Ok(())
    });
}

#[test]
fn a_loan_ends_despite_forget_and_panic() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let mut buffer = lab.stream.alloc_copy(&[1_u32; 4])?;
        let loan = AssertUnwindSafe(|| {
            shared.lend_mut(&mut buffer, |mut view| {
                delay(&shared).unwrap();
                shared.as_cudarc().memset_zeros(&mut view).unwrap();
                mem::forget(view.device_ptr_mut(shared.as_cudarc()));
                resume_unwind(Box::new(()))
            })
        });
        assert!(catch_unwind(loan).is_err());
        assert_eq!(lab.stream.to_vec(&buffer)?, [0; 4]);
        Ok(())
    });
}

#[test]
fn contexts_must_match_and_the_callers_is_restored() {
    with_both(|lab, theirs| {
        let (other, wrong) = (
            lab.context.device().create_context()?,
            ErrorKind::WrongDevice,
        );
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        refused(
            CudarcStream::new(&other, theirs.default_stream()),
            wrong,
            &["primary"],
        );
        refused(
            shared.lend(&other.alloc_unpooled::<u8>(1)?, |_| ()),
            wrong,
            &[],
        );
        let buffer = lab.stream.alloc_copy(&[5_u8])?;
        other.with_current(|| {
            assert_eq!(
                shared.lend(&buffer, |view| shared.as_cudarc().clone_dtoh(&view))??,
                [5]
            );
            drop(shared);
            assert_eq!(current_context(lab.cuda), other.as_raw());
            Ok(())
        })?
    });
}

#[test]
fn a_loan_outlasts_work_on_a_stream_that_is_gone() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.default_stream())?;
        let mut buffer = lab.stream.alloc_copy(&[1_u32; 4])?;
        let stall = shared.lend_mut(&mut buffer, |mut view| -> Result<_, Box<dyn Error>> {
            let temporary = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
            let stall = Stall::new(&temporary)?;
            temporary.as_cudarc().memset_zeros(&mut view)?;
            Ok(stall)
        })??;
        let opened = stall.open_soon();
        assert_eq!(lab.stream.to_vec(&buffer)?, [0; 4]);
        Ok(opened.join().unwrap()?)
    });
}

#[test]
fn a_loan_outlasts_each_of_two_readers() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let slow = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let (first, second) = (slow.as_cudarc(), shared.as_cudarc());
        let (mut early, mut late) = (first.alloc_zeros::<u32>(4)?, second.alloc_zeros::<u32>(4)?);
        let mut buffer = lab.stream.alloc_copy(&[1_u32; 4])?;
        let stall = Stall::new(&slow)?;
        shared.lend(&buffer, |view| {
            first.memcpy_dtod(&view, &mut early)?;
            second.memcpy_dtod(&view, &mut late)
        })??;
        lab.stream.fill(&mut buffer, 9)?;
        assert!(!lab.stream.synchronize_timeout(MOMENT)?);
        stall.open()?;
        assert_eq!(
            [first.clone_dtoh(&early)?, second.clone_dtoh(&late)?],
            [[1; 4]; 2]
        );
        Ok(())
    });
}

#[test]
fn several_buffers_are_lent_at_once() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let (mut src, mut dst) = (lab.stream.alloc::<u32>(4)?, lab.stream.alloc::<u32>(4)?);
        let mut bytes = lab.stream.alloc::<u8>(4)?;
        delay(&lab.stream)?;
        lab.stream.fill(&mut src, 7)?;
        lab.stream.fill(&mut bytes, 7)?;
        let views = (src.view(), dst.view_mut(), bytes.slice_mut(2..)?);
        shared.lend_all(views, |(src, mut dst, mut bytes)| {
            delay(&shared).unwrap();
            shared.as_cudarc().memcpy_dtod(&src, &mut dst)?;
            shared.as_cudarc().memset_zeros(&mut bytes)
        })??;
        lab.stream.fill(&mut src, 9)?;
        assert_eq!(lab.stream.to_vec(&dst)?, [7; 4]);
        assert_eq!(lab.stream.to_vec(&bytes)?, [7, 7, 0, 0]);
        Ok(())
    });
}

#[test]
fn the_per_thread_stream_is_shared_on_each_thread_apart() {
    with_both(|lab, theirs| {
        let per_thread = theirs.per_thread_stream();
        let shared = CudarcStream::new(&lab.context, Arc::clone(&per_thread))?;
        let mut data = lab.stream.alloc::<u32>(4)?;
        delay(&shared)?;
        shared.fill(&mut data, 1)?;
        let on_another_thread = || {
            for wrong in [shared.fill(&mut data, 2), shared.synchronize()] {
                refused(wrong, ErrorKind::InvalidArgument, &["another thread"]);
            }
            let own = CudarcStream::new(&lab.context, Arc::clone(&per_thread))?;
            own.lend_mut(&mut data.slice_mut(2..)?, |mut it| {
                per_thread.memset_zeros(&mut it)
            })
        };
        thread::scope(|scope| scope.spawn(on_another_thread).join().unwrap())??;
        assert_eq!(shared.to_vec(&data)?, [1, 1, 0, 0]);
        Ok(())
    });
}

#[test]
fn a_graph_takes_no_memory_that_is_only_lent() {
    with_both(|lab, theirs| {
        let shared = CudarcStream::new(&lab.context, theirs.new_stream()?)?;
        let mut slice = shared.as_cudarc().alloc_zeros::<u32>(4)?;
        let mut stream = lab.context.create_stream()?;
        let captured = shared.with_view_mut(slice.as_view_mut(), |mut view| {
            stream.capture(|stream| stream.fill(&mut view, 1))
        })?;
        refused(captured, ErrorKind::Capturing, &["lent"]);
        Ok(())
    });
}
