// Refused with E0596.
use cuda_safe::*;

pub fn misuse(stream: &Stream) {
    _ = stream.capture(|stream| stream.synchronize());
}

fn main() {}
