//! The kernels that every machine has, the shared library's included.

use super::{Launch, pack};

/// The name of a PTX entry, the size of each parameter, and its twin.
type Builtin = (&'static str, &'static [usize], fn(&mut Launch<'_>));

pub(super) const KERNELS: &[Builtin] = &[
    ("add_u32", &[8, 4, 4], add_u32),
    ("copy_strided", &[pack::STRIDED_BYTES], pack::copy_strided),
    ("copy_tiled", &[pack::STRIDED_BYTES], pack::copy_tiled),
    ("copy_wide", &[pack::WIDE_BYTES], pack::copy_wide),
    ("copy_blocks", &[pack::BLOCKS_BYTES], pack::copy_blocks),
    ("copy_list", &[pack::LIST_BYTES], pack::copy_list),
];

/// `add_u32(unsigned *data, unsigned count, unsigned amount)`, one element per thread.
fn add_u32(launch: &mut Launch<'_>) {
    let (data, count, amount) = (launch.u64(0), launch.u32(1), launch.u32(2));
    for index in 0..launch.threads().min(count.into()) {
        let mut word = [0; 4];
        launch.read(data + 4 * index, &mut word);
        launch.write(
            data + 4 * index,
            &u32::from_le_bytes(word).wrapping_add(amount).to_le_bytes(),
        );
    }
}
