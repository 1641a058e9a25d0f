// Refused with E0502.
use cuda_safe::*;

pub fn misuse(mut stream: Stream, mut buffer: DeviceBuffer<u8>) {
    _ = stream.capture(|_| stream.fill(&mut buffer, 1));
}

fn main() {}
