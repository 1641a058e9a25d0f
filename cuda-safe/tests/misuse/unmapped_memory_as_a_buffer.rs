// Refused with E0277.
use cuda_safe::*;

pub fn misuse(stream: &Stream, memory: &PhysicalMemory, addresses: &Reservation) {
    _ = stream.to_vec::<u8>(memory);
    _ = stream.to_vec::<u8>(addresses);
}

fn main() {}
