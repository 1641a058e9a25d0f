// Refused with E0596.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mapping: &Mapping<u8>) {
    _ = stream.fill(&mut *mapping, 0);
}

fn main() {}
