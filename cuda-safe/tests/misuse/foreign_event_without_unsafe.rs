// Refused with E0133.
use cuda_safe::*;

pub fn misuse(context: &Context) {
    let _: Event = Event::from_raw(context, std::ptr::null_mut());
}

fn main() {}
