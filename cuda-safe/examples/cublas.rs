//! cudarc's cuBLAS multiplies matrices that live in our buffers, with no copy.

use std::error::Error;
use std::sync::Arc;

use cuda_safe::{Cuda, CudarcStream, Readable, Writable};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;

const N: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let context = Cuda::new()?.device(0)?.primary_context()?;
    let shared = CudarcStream::new(&context, CudaContext::new(0)?.new_stream()?)?;
    let blas = CudaBlas::new(Arc::clone(shared.as_cudarc()))?;

    // Small whole numbers, so that the product is exact.
    let matrix = |period: usize| -> Vec<f32> { (0..N * N).map(|i| (i % period) as f32).collect() };
    let (host_a, host_b) = (matrix(7), matrix(5));
    let ours = context.create_stream()?;
    let (a, b) = (ours.alloc_copy(&host_a)?, ours.alloc_copy(&host_b)?);
    let mut c = ours.alloc::<f32>(N * N)?;
    ours.fill(&mut c, 1.0)?;

    let n = N as i32;
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: n,
        n,
        k: n,
        alpha: 1.0,
        lda: n,
        ldb: n,
        beta: 1.0,
        ldc: n,
    };
    // SAFETY: all three matrices are N by N.
    shared.lend_all((a.view(), b.view(), c.view_mut()), |(a, b, mut c)| unsafe {
        blas.gemm(config, &a, &b, &mut c)
    })??;
    // The buffers remember the product: these are freed after it, and the download waits for it.
    drop((a, b));
    let product = ours.to_vec(&c)?;

    for (index, &found) in product.iter().enumerate() {
        let (row, column) = (index % N, index / N);
        let sum: f32 = (0..N)
            .map(|k| host_a[k * N + row] * host_b[column * N + k])
            .sum();
        assert_eq!(found, sum + 1.0, "row {row}, column {column}");
    }
    println!("cuBLAS multiplied two {N} x {N} matrices in our buffers, exactly");
    Ok(())
}
