//! `peer_dlpack._native`: the extension module behind the Python package.

mod api;
mod args;
mod dlpack;
mod runtime;
mod torch;

use pyo3::prelude::*;

/// The GPUs or streams of a call: seldom more than two, and allocating would show in a small move.
type Few<T> = smallvec::SmallVec<[T; 2]>;

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        api::controls::{
            get_num_threads, is_available, pinned_bytes, pinned_limit, route, set_num_threads,
            set_pinned_limit, stats, synchronize, trim, warm_up,
        },
        api::memory::{empty, pin},
        api::moves::{copy_blocks, copyto, to, to_many, view},
        api::program::run_program,
        api::routes::{Route, Verdict, clear_verdicts, verdicts},
        api::share::{is_shared, recv, send, share},
        api::tensor::PyTensor,
        args::device::parse_device,
        torch::{
            TorchPrefetcher, torch_copy, torch_copy_kernel, torch_is_small_host_move, torch_move,
            torch_place_weights, torch_register_filter, torch_rerouted, torch_set_installed,
            torch_share_pool, torch_stays_pinned,
        },
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::runtime::logging::install(module.py())?;
        crate::runtime::interpreter::watch(module)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
