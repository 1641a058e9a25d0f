// Refused with E0382.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mapping: Mapping<u8>) {
    _ = mapping.unmap();
    _ = stream.to_vec(&mapping);
}

fn main() {}
