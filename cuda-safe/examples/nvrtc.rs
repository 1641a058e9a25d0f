//! cudarc's NVRTC compiles CUDA C at run time, and we load and launch the PTX. It needs libnvrtc.

use std::error::Error;

use cuda_safe::{Cuda, LaunchShape};
use cudarc::nvrtc::compile_ptx;

const SOURCE: &str = r#"
extern "C" __global__ void add_u32(unsigned *data, unsigned count, unsigned amount) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) data[index] += amount;
}
"#;
const COUNT: u32 = 1000;
const AMOUNT: u32 = 5;
const THREADS: u32 = 256;

fn main() -> Result<(), Box<dyn Error>> {
    // Compiling makes no driver call, so cudarc needs no context.
    let ptx = compile_ptx(SOURCE)?.to_src();

    let context = Cuda::new()?.device(0)?.primary_context()?;
    let add = context.load_ptx(&ptx)?.kernel("add_u32")?;
    let stream = context.create_stream()?;
    let mut data = stream.alloc_copy(&Vec::from_iter(0..COUNT))?;
    let work = stream.work().arg_mut(&mut data).value(COUNT).value(AMOUNT);
    // SAFETY: these are the kernel's parameters, and it stays within the count.
    unsafe { work.launch(&add, LaunchShape::linear(COUNT.div_ceil(THREADS), THREADS)) }?;

    assert_eq!(
        stream.to_vec(&data)?,
        Vec::from_iter(AMOUNT..COUNT + AMOUNT)
    );
    println!("A kernel from NVRTC added {AMOUNT} to {COUNT} numbers, exactly");
    Ok(())
}
