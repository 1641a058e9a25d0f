//! Splitting a PyTorch copy, which may cast and broadcast, around one plain move.
//!
//! A GPU's side of that move is always dense and in the order of the other side. So it needs none of
//! our kernels, whose loading waits for the whole GPU.

use std::hint::black_box;

use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::host::Narrowing;
use crate::plan::Layout;
use crate::tensor::Tensor;

/// Where the dtype changes. Before the link, the destination's dtype crosses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cast {
    /// On the source's device.
    Before,
    /// In the host's threads, as they fill the ring.
    InRing,
    /// On the destination's device, or not at all.
    After,
}

/// What surrounds the move. Temporary tensors are laid out like the leading side: the destination
/// of a download, and otherwise the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steps {
    /// Where the dtype changes.
    pub cast: Cast,
    /// The source is first copied into a temporary tensor on its own device.
    pub packs: bool,
    /// The move ends in a temporary tensor, which is then copied into the destination.
    pub unpacks: bool,
    /// The cast is on another processor than PyTorch would use, and they give NaNs other bits.
    pub must_have_no_nan: bool,
}

impl Steps {
    /// For `dst.copy_(src, non_blocking)` between two devices.
    pub fn new(dst: &Tensor, src: &Tensor, non_blocking: bool) -> Self {
        let (cast, must_have_no_nan) = place_cast(dst, src, non_blocking);
        let is_download = dst.device() == Device::Cpu;
        let leader = if is_download { dst } else { src };
        let crosses = |side: &Tensor| {
            side.device() == Device::Cpu || is_packed_like(&side.layout, &leader.layout)
        };
        let differs = dst.dtype() != src.dtype();
        Self {
            cast,
            packs: cast == Cast::Before || !crosses(src),
            unpacks: differs && cast == Cast::After || !crosses(dst),
            must_have_no_nan,
        }
    }
}

/// On the side that leaves the narrower dtype for the link, if the result is then PyTorch's own.
/// Also whether that holds only without NaNs.
fn place_cast(dst: &Tensor, src: &Tensor, non_blocking: bool) -> (Cast, bool) {
    let (to, from) = (dst.dtype(), src.dtype());
    let (is_upload, narrows) = (src.device() == Device::Cpu, to.bits() < from.bits());
    let side = |is_before| if is_before { Cast::Before } else { Cast::After };
    if to == from || !is_upload && dst.device() != Device::Cpu {
        return (side(narrows), false);
    }
    if is_upload && src.layout.is_dense() && Narrowing::is_possible(to, from) {
        return (Cast::InRing, false);
    }
    // PyTorch casts on the GPU if the copy is non-blocking, and otherwise on the host.
    let stock = side(is_upload != non_blocking);
    if side(narrows) == stock || to.bits() == from.bits() {
        return (stock, false);
    }
    match Agreement::of(to, from) {
        Agreement::Always => (side(narrows), false),
        // On the host, rounding and searching would take longer than the wide upload.
        Agreement::ButForNan if !(is_upload && narrows) => (side(narrows), true),
        _ => (stock, false),
    }
}

/// Whether PyTorch's casts on a CPU and on a GPU give the same bits.
enum Agreement {
    Always,
    ButForNan,
    /// Such as a float that is out of an integer's range.
    No,
}

impl Agreement {
    fn of(to: DType, from: DType) -> Self {
        const FLOATS: [DType; 4] = [DType::F16, DType::BF16, f32::DTYPE, f64::DTYPE];
        const E4M3FN_AND_E5M2: [DType; 2] = [DType::new(10, 8, 1), DType::new(12, 8, 1)];
        let is_whole = |it: DType| {
            it == DType::BOOL || [i8::DTYPE.code(), u8::DTYPE.code()].contains(&it.code())
        };
        let is_float = |it| FLOATS.contains(&it);
        if is_whole(from) && (is_whole(to) || is_float(to)) || is_float(from) && to == DType::BOOL {
            return Self::Always;
        }
        // Some CPUs round float64 to 16 bits once, where a GPU goes through float32.
        let rounds_twice = from == f64::DTYPE && to.bits() == 16;
        match is_float(to) && (is_float(from) || E4M3FN_AND_E5M2.contains(&from)) {
            true if !(rounds_twice || flushes_denormals()) => Self::ButForNan,
            _ => Self::No,
        }
    }
}

/// Whether this thread is under `torch.set_flush_denormal`, which no GPU follows.
fn flushes_denormals() -> bool {
    f64::from(black_box(f32::from_bits(1))) == 0.0
}

/// Whether `layout` is dense, with the shape of `leader` and its axes in the same order.
pub(crate) fn is_packed_like(layout: &Layout, leader: &Layout) -> bool {
    let order = |layout: &Layout| {
        let mut axes: Vec<_> = (0..layout.shape().len()).collect();
        axes.retain(|&axis| layout.shape()[axis] > 1);
        axes.sort_by_key(|&axis| layout.strides()[axis]);
        axes
    };
    layout.shape() == leader.shape() && layout.is_dense() && order(layout) == order(leader)
}

#[cfg(test)]
mod tests {
    use super::Cast::*;
    use super::*;
    use crate::ffi::DLTensor;

    const UP: [Device; 2] = [Device::Cuda(0), Device::Cpu];
    const DOWN: [Device; 2] = [Device::Cpu, Device::Cuda(0)];
    const ACROSS: [Device; 2] = [Device::Cuda(1), Device::Cuda(0)];
    const ROWS: [i64; 2] = [6, 1];

    fn tensor(device: Device, dtype: DType, mut strides: [i64; 2]) -> Tensor {
        let mut shape = [4, 6];
        let described = DLTensor {
            data: std::ptr::without_provenance_mut(4096),
            device: device.to_dlpack(),
            ndim: 2,
            dtype: dtype.into(),
            shape: shape.as_mut_ptr(),
            strides: strides.as_mut_ptr(),
            byte_offset: 0,
        };
        // SAFETY: the elements are never touched.
        unsafe { Tensor::from_raw_parts(&described, 0, ()) }.unwrap()
    }

    #[test]
    fn the_narrower_dtype_crosses_where_the_result_is_pytorchs() {
        let (half, single, double) = (DType::F16, f32::DTYPE, f64::DTYPE);
        // The cast and the search for NaNs, of a blocking copy and of a non-blocking one.
        for ([to, from], old, new, expected) in [
            (UP, half, single, [(After, true), (After, false)]),
            (UP, u8::DTYPE, single, [(After, false); 2]),
            (UP, i64::DTYPE, i32::DTYPE, [(Before, false); 2]),
            (UP, double, single, [(InRing, false); 2]),
            (UP, double, half, [(Before, false), (After, false)]),
            (UP, half, DType::BF16, [(Before, false), (After, false)]),
            (UP, half, i64::DTYPE, [(Before, false), (After, false)]),
            (DOWN, single, half, [(Before, true), (Before, false)]),
            (DOWN, half, single, [(After, false), (After, true)]),
            (DOWN, single, i8::DTYPE, [(After, false), (Before, false)]),
            (ACROSS, single, i8::DTYPE, [(Before, false); 2]),
            (ACROSS, half, double, [(After, false); 2]),
        ] {
            let (dst, src) = (tensor(to, new, ROWS), tensor(from, old, ROWS));
            let steps = [false, true].map(|non_blocking| Steps::new(&dst, &src, non_blocking));
            assert_eq!(
                steps.map(|it| (it.cast, it.must_have_no_nan)),
                expected,
                "{dst:?} {src:?}"
            );
            assert!(
                steps
                    .iter()
                    .all(|it| (it.packs, it.unpacks) == (it.cast == Before, it.cast == After))
            );
        }
    }

    #[test]
    fn only_a_gpus_side_is_packed() {
        let (columns, gapped) = ([1, 4], [12, 2]);
        for ([to, from], dst, src, expected) in [
            (UP, columns, columns, (false, false)),
            (UP, ROWS, gapped, (false, false)),
            (UP, ROWS, columns, (false, true)),
            (UP, gapped, ROWS, (false, true)),
            (DOWN, gapped, ROWS, (false, false)),
            (DOWN, ROWS, gapped, (true, false)),
            (DOWN, columns, ROWS, (true, false)),
            (ACROSS, ROWS, gapped, (true, false)),
            (ACROSS, ROWS, columns, (false, true)),
        ] {
            let (dst, src) = (tensor(to, u8::DTYPE, dst), tensor(from, u8::DTYPE, src));
            let steps = Steps::new(&dst, &src, false);
            assert_eq!((steps.packs, steps.unpacks), expected, "{dst:?} {src:?}");
        }
    }
}
