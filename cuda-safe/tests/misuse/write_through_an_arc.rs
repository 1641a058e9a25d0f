// Refused with E0277.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mut shared: std::sync::Arc<DeviceBuffer<u8>>) {
    _ = stream.fill(&mut shared, 1_u8);
}

fn main() {}
