//! Another thread's calls, made at the worst moment from within a driver call.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use cuda_safe::sys::{CUpointer_attribute, CUresult};
use cuda_safe::{Cuda, Result};
use cuda_sim::Machine;
use cuda_sys_lazy::{Driver, Function};

type Around = Box<dyn FnOnce(&dyn Fn())>;

static SIMULATED: OnceLock<Driver> = OnceLock::new();

thread_local! {
    /// Runs in place of the next query of a pointer, and is given that query.
    static AROUND_QUERY: Cell<Option<Around>> = const { Cell::new(None) };
}

unsafe extern "system" fn query_pointer(
    count: u32,
    attributes: *mut CUpointer_attribute,
    outputs: *mut *mut c_void,
    address: u64,
) -> CUresult {
    let driver = SIMULATED.get().unwrap();
    // SAFETY: these are the caller's arguments.
    let query = || unsafe { driver.cuPointerGetAttributes(count, attributes, outputs, address) };
    match AROUND_QUERY.take() {
        Some(around) => around(&|| query().unwrap()),
        None => query().unwrap(),
    }
    CUresult::CUDA_SUCCESS
}

#[test]
fn a_registration_that_comes_and_goes_is_not_taken_for_another_librarys() -> Result<()> {
    let machine = Machine::new("").unwrap();
    let simulated = *SIMULATED.get_or_init(|| machine.driver());
    let resolve = move |name: &CStr| match name.to_str().unwrap() {
        "cuPointerGetAttributes" => query_pointer as *const c_void,
        name => (Function::from_name(name).and_then(|it| simulated.address(it))).unwrap_or(null()),
    };
    // SAFETY: each address is the simulator's, or has the same signature.
    let cuda = Cuda::with_driver(unsafe { Driver::from_resolver("racing", resolve) }.unwrap())?;
    let (bytes, context) = (vec![0_u8; 100], cuda.device(0)?.primary_context()?);
    let address = bytes.as_ptr().expose_provenance() as u64;
    // SAFETY: `bytes` outlives the last reclaim, and no work uses it.
    let register = move || unsafe { context.register_raw(address, 100, ()) };

    let other = register.clone();
    AROUND_QUERY.set(Some(Box::new(move |query| {
        let registration = other().unwrap();
        query();
        drop(registration);
        assert!(cuda.reclaim().unwrap());
    })));
    let registration = register()?;
    assert!(AROUND_QUERY.take().is_none());
    assert!(cuda.pointer_info(address)?.is_some(), "it is not pinned");
    drop(registration);
    assert!(cuda.reclaim()?);
    Ok(())
}
