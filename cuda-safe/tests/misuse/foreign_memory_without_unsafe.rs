// Refused with E0133.
use cuda_safe::*;

pub fn misuse(stream: &Stream) {
    _ = DeviceBuffer::<u8>::from_raw_parts(stream, 8, 1, ());
}

fn main() {}
