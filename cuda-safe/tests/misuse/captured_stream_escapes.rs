// Refused with E0521.
use cuda_safe::*;

pub fn misuse(mut stream: Stream) {
    let mut escaped = None;
    _ = stream.capture(|stream| {
        escaped = Some(stream);
        Ok::<_, Error>(())
    });
    drop(escaped);
}

fn main() {}
