//! Uploads that round floats to half their width on the way.

use peer_dlpack::internal::{Cast, Steps, upload_narrowed};
use peer_dlpack::{DType, Device, Element, ErrorKind, Tensor};

use crate::common::*;

/// An odd number of elements, which circle the ring.
const LEN: usize = 3 * MIB / 2 + 5;

fn on_gpu<T: Element + Default>(world: &World, len: usize, dtype: DType) -> Tensor {
    let host = Tensor::from_vec(vec![T::default(); len]);
    let mut tensor = world.mover.to(&host, Device::Cuda(0), &blocking()).unwrap();
    tensor.set_dtype(dtype).unwrap();
    tensor
}

/// Every positive finite value of a 16-bit float with `fraction` bits, in the order of its bits.
fn values_of(fraction: u32) -> Vec<f64> {
    let (one, bias) = (1_u32 << fraction, (1 << (14 - fraction)) - 1);
    let value = |bits: u32| {
        let (exponent, digits) = ((bits / one) as i32, bits % one);
        let digits = if exponent == 0 { digits } else { digits + one };
        f64::from(digits) * 2_f64.powi(exponent.max(1) - bias - fraction as i32)
    };
    (0..0x8000 - one).map(value).collect()
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86-64 rounds to 16 bits")]
fn every_value_and_every_tie_rounds_to_nearest_even() {
    let world = World::new();
    for (dtype, fraction) in [(DType::F16, 10), (DType::BF16, 7)] {
        let values = values_of(fraction);
        let mut cases = vec![
            (f32::MAX, values.len() as u16),
            (f32::INFINITY, values.len() as u16),
        ];
        for (bits, pair) in (0_u16..).zip(values.windows(2)) {
            let tie = ((pair[0] + pair[1]) / 2.0) as f32;
            cases.extend([(pair[0] as f32, bits), (tie.next_down(), bits)]);
            cases.extend([(tie, bits + bits % 2), (tie.next_up(), bits + 1)]);
        }
        let signed = |&(value, bits): &(f32, u16)| [(value, bits), (-value, bits | 0x8000)];
        let (wide, expected): (Vec<_>, Vec<_>) =
            cases.iter().flat_map(signed).cycle().take(LEN).unzip();
        let (mut dst, src) = (on_gpu::<u16>(&world, LEN, dtype), Tensor::from_vec(wide));
        assert!(upload_narrowed(&world.mover, &mut dst, &src, &blocking()).unwrap());
        assert_same(&world.peek(&dst), bytemuck::cast_slice(&expected), dtype);
    }
}

#[test]
fn a_nan_is_reported_wherever_it_is() {
    let world = World::new().limited_to(TINY_LIMIT);
    let len = 5 * TINY_SLOT + 3;
    for place in [None, Some(0), Some(len / 2), Some(len - 1)] {
        let value = |index| {
            if Some(index) == place {
                f64::NAN
            } else {
                index as f64 / 3.0
            }
        };
        let doubles = Tensor::from_vec((0..len).map(value).collect());
        let singles = Tensor::from_vec((0..len).map(|it| value(it) as f32).collect());
        for (src, mut dst) in [
            (&doubles, on_gpu::<f32>(&world, len, f32::DTYPE)),
            (&singles, on_gpu::<u16>(&world, len, DType::F16)),
            (&singles, on_gpu::<u16>(&world, len, DType::BF16)),
        ] {
            if Steps::new(&dst, src, true).cast != Cast::InRing {
                assert_ne!(dst.dtype(), f32::DTYPE, "every CPU rounds to float32");
                continue;
            }
            let is_exact = upload_narrowed(&world.mover, &mut dst, src, &blocking()).unwrap();
            assert_eq!(is_exact, place.is_none());
            if is_exact && dst.dtype() == f32::DTYPE {
                assert_eq!(
                    world.mover.to_vec::<f32>(&dst).unwrap(),
                    singles.as_slice::<f32>().unwrap()
                );
            }
        }
    }
}

#[test]
fn a_denormal_that_a_thread_might_flush_is_reported() {
    let world = World::new();
    for (value, is_exact) in [
        (-0.0, true),
        (1.2e-38, true),
        (-1e-40, false),
        (5e-324, false),
    ] {
        let (mut dst, src) = (
            on_gpu::<f32>(&world, 1, f32::DTYPE),
            Tensor::from_vec(vec![value]),
        );
        assert_eq!(
            upload_narrowed(&world.mover, &mut dst, &src, &blocking()).unwrap(),
            is_exact
        );
    }
}

#[test]
fn a_source_that_has_been_pinned_meanwhile_is_rounded_too() {
    let world = World::new();
    let mut dst = on_gpu::<f32>(&world, 4, f32::DTYPE);
    let mut src = Tensor::from_vec(vec![1.5_f64; 4]);
    world.mover.pin(&mut src).unwrap();
    assert!(upload_narrowed(&world.mover, &mut dst, &src, &blocking()).unwrap());
    assert_same(&world.peek(&dst), bytemuck::cast_slice(&[1.5_f32; 4]), "");
}

#[test]
fn what_cannot_be_rounded_in_one_pass_is_refused() {
    let world = World::new();
    let mut gapped = Tensor::from_vec(vec![0_f64; 8]);
    gapped.set_layout(&[4], &[2], 0).unwrap();
    for src in [
        gapped,
        Tensor::from_vec(vec![0_f64; 5]),
        Tensor::from_vec(vec![0_i64; 4]),
    ] {
        let mut dst = on_gpu::<f32>(&world, 4, f32::DTYPE);
        let refused = upload_narrowed(&world.mover, &mut dst, &src, &blocking());
        assert_refused(refused, ErrorKind::InvalidArgument, &["cannot be narrowed"]);
    }
}
