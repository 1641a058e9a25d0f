// Refused with E0521.
use cuda_safe::*;

pub fn misuse(host: &PinnedBuffer<u8>) {
    let mut escaped = None;
    _ = host.with_slice(.., |slice| escaped = Some(slice));
    drop(escaped);
}

fn main() {}
