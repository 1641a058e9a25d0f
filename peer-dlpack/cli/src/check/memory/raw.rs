//! Driver calls for memory that cuda-safe lacks, and why a kind of memory may not be had.

use std::fmt;

use anyhow::Result;
use cuda_safe::Context;
use cuda_sys_lazy::Driver;
use cuda_sys_lazy::sys::CUresult;

/// Why a side could not be made on a machine that may well be sound.
#[derive(Debug)]
pub enum Lack {
    Room(String),
    Support(String),
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Room(cause) | Self::Support(cause)) = self;
        f.write_str(cause)
    }
}

impl std::error::Error for Lack {}

/// Makes a driver call with `context` current.
pub fn call(
    context: &Context,
    call: impl FnOnce(Driver) -> Result<(), cuda_sys_lazy::Error>,
) -> Result<()> {
    let device = context.device();
    let Err(error) = context.with_current(|| call(device.cuda().driver()))? else {
        return Ok(());
    };
    let cause = |remedy| format!("{device}: {error}; {remedy}");
    Err(match error.status() {
        Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => Lack::Room(cause("free some memory")).into(),
        None | Some(CUresult::CUDA_ERROR_NOT_SUPPORTED | CUresult::CUDA_ERROR_NOT_PERMITTED) => {
            Lack::Support(cause("use another kind of memory here")).into()
        }
        Some(_) => anyhow::anyhow!(cause("look for NVRM or Xid lines in the kernel log")),
    })
}
