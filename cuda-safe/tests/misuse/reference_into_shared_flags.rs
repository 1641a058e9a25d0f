// Refused with E0308.
use cuda_safe::*;

pub fn misuse(flags: &FlagArray<u32>) -> &[u32] {
    flags
}

fn main() {}
