// Refused with E0505.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mapping: Mapping<u8>) {
    let view = mapping.view();
    _ = mapping.unmap();
    _ = stream.to_vec(&view);
}

fn main() {}
