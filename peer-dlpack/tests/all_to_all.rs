//! examples/all_to_all.rs, in four real processes: on each simulated link, or on the GPU.
#![cfg(target_os = "linux")]

#[path = "../examples/all_to_all.rs"]
#[expect(dead_code, reason = "the tests take the place of its `main`")]
mod example;

use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};

const ROUNDS: &str = "ALL_TO_ALL_ROUNDS";

fn is_on_gpu() -> bool {
    env::var_os("CUDA_TEST_GPU").is_some_and(|it| it == "1")
}

/// The calling test again, in another process.
fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command
}

/// In a process that `start` or rank 0 has started, runs that rank and exits.
fn be_a_rank() {
    if let Ok(rounds) = env::var(ROUNDS) {
        let outcome = example::ranks::run(rounds.parse().unwrap(), &mut this_test());
        let failure = outcome.inspect_err(|error| eprintln!("{error}")).is_err();
        std::process::exit(failure.into());
    }
}

fn start(machine: &str, rounds: usize) -> Child {
    let mut command = this_test();
    if !is_on_gpu() {
        let simulator = env::current_exe().unwrap().with_file_name("libcuda_sim.so");
        command.env("CUDA_SYS_LAZY_LIB", simulator);
        command.env("CUDA_SIM", format!("delay=0,{machine}"));
    }
    let command = command.env(ROUNDS, rounds.to_string());
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

#[test]
fn four_ranks_exchange_exact_data() {
    be_a_rank();
    let lying = [
        "peer=corrupt",
        "peer=drop",
        "peer=corrupt-one-way",
        "pool_peer=drop",
    ];
    let simulated = [&["devices=1", "peer=full", "peer=none"][..], &lying].concat();
    let (machines, rounds) = if is_on_gpu() {
        (vec![""], 10_000)
    } else {
        (simulated, 130)
    };
    for machine in machines {
        let Output {
            status,
            stdout,
            stderr,
        } = start(machine, rounds).wait_with_output().unwrap();
        let (stdout, stderr) = (
            String::from_utf8_lossy(&stdout),
            String::from_utf8_lossy(&stderr),
        );
        assert!(status.success() && stderr.is_empty(), "{machine}: {stderr}");
        assert!(
            stdout.contains(&format!("4 ranks passed {rounds} rounds")),
            "{stdout}"
        );
        println!("{}", stdout.lines().last().unwrap());
    }
}

/// The processes whose parent is `parent`, once each has registered the flags, which comes last.
fn ranks_of(parent: u32) -> Vec<Pid> {
    let is_rank = |pid: &i32| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("status").contains(&format!("PPid:\t{parent}\n"))
            && read("maps").contains("memfd:shared")
    };
    let names = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|it| it.file_name());
    let pids = names.filter_map(|it| it.to_str()?.parse().ok());
    pids.filter(is_rank).filter_map(Pid::from_raw).collect()
}

#[test]
fn the_others_stop_when_a_rank_is_killed() {
    be_a_rank();
    for kills_the_first in [false, true] {
        let (first, began) = (start("", 100_000_000), Instant::now());
        let others = loop {
            match ranks_of(first.id()) {
                others if others.len() == 3 => break others,
                _ => assert!(
                    began.elapsed() < Duration::from_secs(60),
                    "the ranks did not start"
                ),
            }
        };
        let victim = if kills_the_first {
            Pid::from_child(&first)
        } else {
            others[1]
        };
        kill_process(victim, Signal::KILL).unwrap();
        // Each rank holds the pipes, so this returns only once all have ended.
        let stderr = String::from_utf8(first.wait_with_output().unwrap().stderr).unwrap();
        assert_eq!(stderr.matches("another has died").count(), 3, "{stderr}");
    }
}
