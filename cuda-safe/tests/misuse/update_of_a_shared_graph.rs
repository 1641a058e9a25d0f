// Refused with E0596.
use cuda_safe::*;

pub fn misuse(graph: &Graph, mut stream: Stream) {
    _ = graph.update(&mut stream, |_| Ok::<_, Error>(()));
}

fn main() {}
