// Refused with E0382.
use cuda_safe::*;

pub fn misuse(stream: &Stream, mut view: ViewMut<'_, u8>) {
    let halves = view.into_split_at(1);
    _ = stream.fill(&mut view, 1);
    drop(halves);
}

fn main() {}
