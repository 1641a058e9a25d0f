//! Another thread's pins, made at the worst moment: at one of a move's driver calls.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::{Mutex, mpsc};

use cuda_sim::Machine;
use cuda_sys_lazy::{Driver, Error, Function};
use peer_dlpack::cuda_safe::internal::lock;
use peer_dlpack::cuda_safe::sys::{CUpointer_attribute, CUresult, CUstream};
use peer_dlpack::cuda_safe::{Context, Cuda, Registration};
use peer_dlpack::{Device, Mover, Tensor};

use crate::common::*;

const LEN: usize = 4096;

type Race = Box<dyn FnOnce(&dyn Fn())>;

static SIMULATED: Mutex<Option<Driver>> = Mutex::new(None);

#[derive(PartialEq)]
enum Call {
    Query(u64),
    Copy,
    Wait,
}

thread_local! {
    /// Runs in place of the next such call, and is given that call.
    static RACE: Cell<Option<(Call, Race)>> = const { Cell::new(None) };
}

fn race_at(call: Call, make: impl Fn(Driver) -> Result<(), Error>) -> CUresult {
    let (driver, status) = (lock(&SIMULATED).unwrap(), Cell::new(CUresult::CUDA_SUCCESS));
    let make = || make(driver).unwrap_or_else(|error| status.set(error.status().unwrap()));
    match RACE.take() {
        Some((raced, race)) if raced == call => race(&make),
        other => {
            RACE.set(other);
            make();
        }
    }
    status.get()
}

unsafe extern "system" fn query_pointer(
    count: u32,
    attributes: *mut CUpointer_attribute,
    outputs: *mut *mut c_void,
    address: u64,
) -> CUresult {
    // SAFETY: these are the caller's arguments.
    race_at(Call::Query(address), |driver| unsafe {
        driver.cuPointerGetAttributes(count, attributes, outputs, address)
    })
}

unsafe extern "system" fn copy(dst: u64, src: u64, len: usize, stream: CUstream) -> CUresult {
    // SAFETY: these are the caller's arguments.
    race_at(Call::Copy, |driver| unsafe {
        driver.cuMemcpyAsync(dst, src, len, stream)
    })
}

unsafe extern "system" fn wait(stream: CUstream) -> CUresult {
    // SAFETY: this is the caller's argument.
    race_at(Call::Wait, |driver| unsafe {
        driver.cuStreamSynchronize(stream)
    })
}

/// Pins part of the memory of a host tensor.
#[derive(Clone)]
struct Pinner(Context, u64);

impl Pinner {
    fn pin(&self, len: usize) -> Registration {
        // SAFETY: `racing` keeps the tensor until its last reclaim, and moves hold what they use.
        unsafe { self.0.register_raw(self.1, len, ()) }.unwrap()
    }

    fn reclaim(&self) {
        assert!(self.0.device().cuda().reclaim().unwrap());
    }

    fn is_pinned(&self) -> bool {
        let cuda = self.0.device().cuda();
        cuda.pointer_info(self.1).unwrap().is_some()
    }

    fn at_next(&self, call: Call, race: impl FnOnce(Self, &dyn Fn()) + 'static) {
        let pinner = self.clone();
        RACE.set(Some((call, Box::new(|make| race(pinner, make)))));
    }

    fn at_next_query(&self, race: impl FnOnce(Self, &dyn Fn()) + 'static) {
        self.at_next(Call::Query(self.1), race);
    }
}

/// Runs `test` with a host tensor and a GPU tensor. It must leave the GPU's bytes in both.
fn racing(test: impl FnOnce(&Machine, &Mover, &Pinner, (&mut Tensor, &Tensor))) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, machine) = (lock(&ONE_AT_A_TIME), Machine::new("").unwrap());
    let simulated = *lock(&SIMULATED).insert(machine.driver());
    let resolve = move |name: &CStr| match name.to_str().unwrap() {
        "cuPointerGetAttributes" => query_pointer as *const c_void,
        "cuMemcpyAsync" => copy as *const c_void,
        "cuStreamSynchronize" => wait as *const c_void,
        name => (Function::from_name(name).and_then(|it| simulated.address(it))).unwrap_or(null()),
    };
    // SAFETY: each address is the simulator's, or has the same signature.
    let driver = unsafe { Driver::from_resolver("racing", resolve) }.unwrap();
    let builder = Mover::builder().cuda(Cuda::with_driver(driver).unwrap());
    let (mover, source) = (builder.build().unwrap(), Tensor::from_vec(pattern(LEN, 1)));
    let on_gpu = mover.to(&source, Device::Cuda(0), &blocking()).unwrap();
    let mut host = Tensor::from_vec(pattern(LEN, 2));
    let pinner = Pinner(mover.context(0).unwrap().clone(), host.address());

    test(&machine, &mover, &pinner, (&mut host, &on_gpu));
    assert!(RACE.take().is_none(), "the call was never made");
    host.wait().unwrap();
    assert_same(host.as_slice().unwrap(), &pattern(LEN, 1), "the download");
    pinner.reclaim();
    assert!(!pinner.is_pinned());
}

fn pin_for_the_query_alone(pinner: Pinner, query: &dyn Fn()) {
    let pin = pinner.pin(LEN);
    query();
    drop(pin);
    pinner.reclaim();
}

#[test]
fn a_pin_that_comes_and_goes_is_not_taken_for_another_librarys() {
    racing(|_, mover, pinner, (host, on_gpu)| {
        pinner.at_next_query(pin_for_the_query_alone);
        let _pin = pinner.pin(LEN);
        assert!(pinner.is_pinned());
        mover.copy(host, on_gpu, &blocking()).unwrap();
    });
}

#[test]
fn a_pin_around_another_librarys_accepts_a_pin_that_comes_meanwhile() {
    racing(|_, mover, pinner, (host, on_gpu)| {
        let (driver, last) = (pinner.0.device().cuda().driver(), pinner.1 + LEN as u64 - 1);
        // SAFETY: the tensor holds that byte until it is unregistered below.
        let register = || unsafe { driver.cuMemHostRegister_v2(last as *mut _, 1, 0) };
        pinner.0.with_current(register).unwrap().unwrap();
        // The second query follows the driver's refusal to pin the whole.
        pinner.at_next_query(|pinner, query| {
            query();
            pinner.at_next_query(|pinner, query| {
                let _pin = pinner.pin(LEN / 2);
                query();
            });
        });
        let _pin = pinner.pin(LEN);
        mover.copy(host, on_gpu, &blocking()).unwrap();
        // SAFETY: it was registered above, and the move has ended.
        let unregister = || unsafe { driver.cuMemHostUnregister(last as *mut _) };
        pinner.0.with_current(unregister).unwrap().unwrap();
    });
}

#[test]
fn a_streams_download_holds_a_dropped_pin_of_its_slice() {
    racing(|_, mover, pinner, (host, on_gpu)| {
        let stream = pinner.0.create_stream().unwrap();
        let view = mover.view::<u8>(on_gpu).unwrap();
        drop(pinner.pin(LEN));
        pinner.at_next(Call::Wait, |pinner, wait| {
            pinner.reclaim();
            wait();
        });
        (stream.download(host.as_mut_slice().unwrap(), &view)).unwrap();
        assert!(pinner.is_pinned(), "it was unpinned under the copy");
    });
}

#[test]
fn a_move_holds_a_pin_that_comes_and_goes() {
    racing(|_, mover, pinner, (host, on_gpu)| {
        pinner.at_next_query(pin_for_the_query_alone);
        mover.copy(host, on_gpu, &blocking()).unwrap();
        assert!(pinner.is_pinned(), "it was unpinned under the move");
    });
}

#[test]
fn a_pin_that_came_during_the_call_waits_for_the_queued_move() {
    racing(|_, mover, pinner, (host, on_gpu)| {
        let (stream, (sender, pins)) = (pinner.0.create_stream().unwrap(), mpsc::channel());
        pinner.at_next_query(move |pinner, query| {
            sender.send(pinner.pin(LEN)).unwrap();
            query();
        });
        mover.copy(host, on_gpu, &blocking().on(&stream)).unwrap();
        drop(pins.recv().unwrap());
        pinner.reclaim();
    });
}

#[test]
fn a_move_that_the_driver_refuses_for_a_new_pin_of_a_part_takes_the_ring() {
    racing(|machine, mover, pinner, (host, on_gpu)| {
        pinner.at_next(Call::Copy, |pinner, copy| {
            pinner.pin(LEN / 2);
            copy();
        });
        mover.copy(host, on_gpu, &blocking()).unwrap();
        assert_eq!(machine.take_violations().len(), 1, "the refusal");
    });
}
