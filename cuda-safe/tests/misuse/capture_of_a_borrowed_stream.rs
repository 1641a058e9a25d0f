// Refused with E0599.
use cuda_safe::*;

pub fn misuse(context: &Context) {
    _ = context.default_stream().capture(|_| Ok::<_, Error>(()));
}

fn main() {}
