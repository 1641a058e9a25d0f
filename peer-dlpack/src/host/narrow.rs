//! Rounding floats to half their width while they are copied into staging memory.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::copy::copy_run;
use crate::dtype::{DType, Element};
use crate::plan::{Segment, Stores};
use crate::tensor::Tensor;

/// Narrow bytes that are rounded at a time. They stay in the first-level cache until stored.
const BLOCK: usize = 8192;

/// Fills a block from twice as many bytes, to nearest even, and says whether one was ambiguous.
type Round = unsafe fn(&mut [u8], &[u8]) -> bool;

/// The rounding of one dense tensor. A value is ambiguous if another processor or thread could round
/// it to other bits: a NaN, or a float32 denormal, which a thread may be set to flush to zero.
pub(crate) struct Narrowing {
    round: Round,
    /// The address of the wide tensor.
    start: u64,
    is_ambiguous: AtomicBool,
}

impl Narrowing {
    /// None unless this CPU can round `src` to `dtype` as fast as it copies.
    pub(crate) fn new(dtype: DType, src: &Tensor) -> Option<Self> {
        Some(Self {
            round: rounding(dtype, src.dtype())?,
            start: src.address(),
            is_ambiguous: AtomicBool::new(false),
        })
    }

    pub(crate) fn is_possible(to: DType, from: DType) -> bool {
        rounding(to, from).is_some()
    }

    /// Ask once the job is finished.
    pub(crate) fn is_ambiguous(&self) -> bool {
        self.is_ambiguous.load(Relaxed)
    }

    /// # Safety
    ///
    /// As for [`copy`](super::copy::copy), for a flat segment of whole narrow elements, whose source
    /// addresses count narrow bytes from the start of the wide tensor.
    pub(super) unsafe fn copy(&self, segment: &Segment<'_>, stores: Stores) {
        let (mut block, end) = ([0; BLOCK], segment.positions.end);
        for position in segment.positions.clone().step_by(BLOCK) {
            let (dst, src) = segment.addresses(position);
            let narrow = &mut block[..BLOCK.min(end - position)];
            let wide = ptr::with_exposed_provenance((src + (src - self.start)) as usize);
            // SAFETY: the caller's promise, and `rounding` has checked the CPU.
            unsafe {
                let wide = std::slice::from_raw_parts(wide, 2 * narrow.len());
                if (self.round)(narrow, wide) {
                    self.is_ambiguous.store(true, Relaxed);
                }
                let dst = ptr::with_exposed_provenance_mut(dst as usize);
                copy_run(dst, narrow.as_ptr(), narrow.len(), stores);
            }
        }
    }
}

fn rounding(to: DType, from: DType) -> Option<Round> {
    if (from, to) == (f64::DTYPE, f32::DTYPE) {
        return Some(to_f32);
    }
    #[cfg(target_arch = "x86_64")]
    if from == f32::DTYPE && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        return match to {
            DType::F16 => Some(x86::to_f16),
            DType::BF16 => Some(x86::to_bf16),
            _ => None,
        };
    }
    None
}

/// Fills each `N` bytes of `narrow` from `W` bytes of `wide`. `round` also reports ambiguity.
#[inline(always)]
fn round_each<const N: usize, const W: usize>(
    narrow: &mut [u8],
    wide: &[u8],
    round: impl Fn([u8; W]) -> ([u8; N], bool),
) -> bool {
    let mut is_any_ambiguous = false;
    for (narrow, wide) in narrow.as_chunks_mut().0.iter_mut().zip(wide.as_chunks().0) {
        let is_ambiguous;
        (*narrow, is_ambiguous) = round(*wide);
        is_any_ambiguous |= is_ambiguous;
    }
    is_any_ambiguous
}

fn to_f32(narrow: &mut [u8], wide: &[u8]) -> bool {
    round_each(narrow, wide, |bytes| {
        let value = f64::from_ne_bytes(bytes) as f32;
        // By its bits, as a comparison of floats may flush too.
        let magnitude = u64::from_ne_bytes(bytes) & u64::MAX >> 1;
        let is_tiny = (1..f64::from(f32::MIN_POSITIVE).to_bits()).contains(&magnitude);
        (value.to_ne_bytes(), value.is_nan() | is_tiny)
    })
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m256, _CMP_UNORD_Q, _MM_FROUND_TO_NEAREST_INT, _mm256_cmp_ps, _mm256_cvtps_ph,
        _mm256_movemask_ps,
    };

    use bytemuck::cast;

    use super::round_each;

    #[target_feature(enable = "avx2")]
    pub(super) fn to_bf16(narrow: &mut [u8], wide: &[u8]) -> bool {
        round_each(narrow, wide, |bytes| {
            let bits = u32::from_ne_bytes(bytes);
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            (
                (rounded as u16).to_ne_bytes(),
                f32::from_bits(bits).is_nan(),
            )
        })
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn to_f16(narrow: &mut [u8], wide: &[u8]) -> bool {
        let round_eight = |bytes: [u8; 32]| -> ([u8; 16], bool) {
            let values: __m256 = cast(bytes);
            let nans = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
            (
                cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)),
                nans != 0,
            )
        };
        let (narrow, narrow_rest) = narrow.split_at_mut(narrow.len() / 16 * 16);
        let (wide, wide_rest) = wide.split_at(2 * narrow.len());
        let mut padded = [0; 32];
        padded[..wide_rest.len()].copy_from_slice(wide_rest);
        let (rest, has_nan) = round_eight(padded);
        narrow_rest.copy_from_slice(&rest[..narrow_rest.len()]);
        has_nan | round_each(narrow, wide, round_eight)
    }
}
