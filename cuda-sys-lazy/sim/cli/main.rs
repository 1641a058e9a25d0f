//! The `cuda-sim` program, which runs another on the simulator.

#[cfg(target_os = "linux")]
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// As `env` and `timeout` have it.
const CANNOT_RUN: u8 = 125;

/// Runs a program on a simulated CUDA driver, and fails if it or a child process commits a violation.
///
/// The CUDA_SIM variable describes the machine, as in CUDA_SIM=devices=4,kernels=skip. The exit status is the
/// program's if that failed, else 1 after a violation; 125 means that the program could not be run.
#[derive(Parser)]
#[command(name = "cuda-sim", version)]
struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let Arguments { command } = Arguments::parse();
    #[cfg(target_os = "linux")]
    let outcome = run::run(&command);
    #[cfg(not(target_os = "linux"))]
    let outcome: Result<u8, _> = Err(format!("{command:?} can be run only on Linux"));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        CANNOT_RUN
    }))
}
