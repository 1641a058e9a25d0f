// Refused with E0502.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mut cache: GrowableBuffer<u8>) {
    let view = cache.view();
    _ = cache.truncate(0);
    _ = stream.to_vec(&view);
}

fn main() {}
