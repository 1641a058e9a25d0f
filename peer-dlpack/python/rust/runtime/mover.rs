//! The process's one mover.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_safe::{Context, Cuda};
use peer_dlpack::{Mover, RouteChoice};
use pyo3::prelude::*;

use crate::runtime::error::OrRaise;
use crate::runtime::interpreter::released;

pub fn get() -> PyResult<&'static Mover> {
    static MOVER: OnceLock<Mover> = OnceLock::new();
    if let Some(mover) = MOVER.get() {
        return Ok(mover);
    }
    // Each call reads the environment's route itself.
    let mover = Mover::builder()
        .route(RouteChoice::Auto)
        .build()
        .or_raise()?;
    Ok(MOVER.get_or_init(|| mover))
}

static CUDA: OnceLock<Cuda> = OnceLock::new();

/// The driver. Starting it takes long, so the first call lets go of the GIL.
pub fn cuda(py: Python<'_>) -> PyResult<Cuda> {
    let cuda = match CUDA.get() {
        Some(cuda) => *cuda,
        None => {
            let mover = get()?;
            released(py, |_| mover.cuda().map(|cuda| *CUDA.get_or_init(|| cuda)))?
        }
    };
    cuda.ensure_usable().or_raise()?;
    Ok(cuda)
}

/// The driver, if [`cuda`] has ever succeeded.
pub fn started() -> Option<Cuda> {
    CUDA.get().copied()
}

/// The GPU's primary context. Opening it takes long, so the first call lets go of the GIL.
pub fn context(py: Python<'_>, gpu: usize) -> PyResult<&'static Context> {
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let (mover, bit) = (get()?, if gpu < 64 { 1 << gpu } else { 0 });
    let context = if OPENED.load(Relaxed) & bit == 0 {
        cuda(py)?;
        let context = released(py, |_| mover.context(gpu))?;
        OPENED.fetch_or(bit, Relaxed);
        context
    } else {
        mover.context(gpu).or_raise()?
    };
    context.device().cuda().ensure_usable().or_raise()?;
    Ok(context)
}
