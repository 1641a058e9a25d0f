//! The simulator's own behaviour. Each detector has a faulty program that trips it and a twin that does not.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod controls;
mod flags;
mod graphs;
mod kernels;
mod lifetimes;
mod mappings;
mod misuse;
mod peers;
mod races;
mod scale;

use common::Gpu;
use cuda_sim::{Kind, Machine};

/// A machine that may leak, with device 0 current. Only needed work runs, unless `spec` sets `delay`.
fn start(spec: &str) -> (Machine, Gpu) {
    let machine = Machine::new(&format!("delay=60s,{spec}")).unwrap();
    machine.allow_leaks();
    let gpu = Gpu::start(machine.driver());
    (machine, gpu)
}

fn kinds(machine: &Machine) -> Vec<Kind> {
    let mut kinds: Vec<_> = machine
        .finish()
        .iter()
        .map(|violation| violation.kind)
        .collect();
    kinds.dedup();
    kinds
}

/// Runs `program` as faulty, which must show `kind` and nothing else, and as correct, which must show nothing.
#[track_caller]
fn twins_on(spec: &str, kind: Kind, program: impl Fn(&Machine, Gpu, bool)) {
    for (correct, expected) in [(false, vec![kind]), (true, vec![])] {
        let (machine, gpu) = start(spec);
        program(&machine, gpu, correct);
        assert_eq!(kinds(&machine), expected, "correct: {correct}");
    }
}

#[track_caller]
fn twins(kind: Kind, program: impl Fn(Gpu, bool)) {
    twins_on("", kind, |_, gpu, correct| program(gpu, correct));
}
