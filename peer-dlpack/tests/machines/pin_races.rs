//! Another thread's pins, made at the worst moment: while a call asks what lies at an address.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::{Mutex, mpsc};

use cuda_sim::Machine;
use cuda_sys_lazy::{Driver, Function};
use peer_dlpack::cuda_safe::internal::lock;
use peer_dlpack::cuda_safe::sys::{CUpointer_attribute, CUresult};
use peer_dlpack::cuda_safe::{Context, Cuda, Registration};
use peer_dlpack::{Device, Mover, Tensor};

use crate::common::*;

const LEN: usize = 4096;

type Race = Box<dyn FnOnce(&dyn Fn())>;

static SIMULATED: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// Runs in place of the next query of this address, and is given that query.
    static RACE: Cell<Option<(u64, Race)>> = const { Cell::new(None) };
}

unsafe extern "system" fn query_pointer(
    count: u32,
    attributes: *mut CUpointer_attribute,
    outputs: *mut *mut c_void,
    address: u64,
) -> CUresult {
    let driver = lock(&SIMULATED).unwrap();
    // SAFETY: these are the caller's arguments.
    let query = || unsafe { driver.cuPointerGetAttributes(count, attributes, outputs, address) };
    match RACE.take() {
        Some((raced, race)) if raced == address => race(&|| query().unwrap()),
        other => {
            RACE.set(other);
            query().unwrap();
        }
    }
    CUresult::CUDA_SUCCESS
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

    fn at_next_query(&self, race: impl FnOnce(Self, &dyn Fn()) + 'static) {
        let pinner = self.clone();
        RACE.set(Some((self.1, Box::new(|query| race(pinner, query)))));
    }
}

/// Runs `test` with a host tensor and a GPU tensor. It must leave the GPU's bytes in both.
fn racing(test: impl FnOnce(&Machine, &Mover, &Pinner, (&mut Tensor, &Tensor))) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, machine) = (lock(&ONE_AT_A_TIME), Machine::new("").unwrap());
    let simulated = *lock(&SIMULATED).insert(machine.driver());
    let resolve = move |name: &CStr| match name.to_str().unwrap() {
        "cuPointerGetAttributes" => query_pointer as *const c_void,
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
    assert!(RACE.take().is_none(), "nothing asked for the address");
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
        pinner.at_next_query(|pinner, query| {
            query();
            pinner.pin(LEN / 2);
        });
        mover.copy(host, on_gpu, &blocking()).unwrap();
        assert_eq!(machine.take_violations().len(), 1, "the refusal");
    });
}
