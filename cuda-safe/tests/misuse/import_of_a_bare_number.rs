// Refused with E0277.
use cuda_safe::*;

pub fn misuse(context: &Context, descriptor: i32) {
    _ = context.import_physical(descriptor, 2 << 20);
}

fn main() {}
