// Refused with E0502.
use cuda_safe::*;

pub fn misuse(mut stream: Stream, mut host: PinnedBuffer<u8>) {
    let slice = host.read().unwrap();
    _ = stream.capture(|stream| stream.fill(&mut host, 1));
    _ = slice.len();
}

fn main() {}
