//! `cargo xtask test-install`: the last commit, installed from outside the checkout as a user
//! would, then run on the simulator. It runs every check, then names those that failed.

mod python;
mod rust;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;
use xtask::process::{Run, cargo, command};

use crate::workspace;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Part {
    /// Each library as the only dependency of a new crate, by git
    Dependencies,
    /// `cargo package` for the libraries
    Packages,
    /// `cargo install --git` for the program, and for the simulator's
    Program,
    /// The oldest Rust, also for Windows and aarch64 (needs micromamba)
    OldestRust,
    /// The wheel, also on the oldest Python (needs micromamba)
    Wheel,
    /// `pip install` from git and from the source distribution
    PythonSources,
}

/// A folder outside the checkout, with a clone of it.
struct Site {
    folder: TempDir,
    url: String,
    revision: String,
    simulator: PathBuf,
}

pub fn run(parts: &[Part]) -> Result<()> {
    let site = Site::new()?;
    let failure = |part: &Part| {
        let outcome = match part {
            Part::Dependencies => rust::dependencies(&site),
            Part::Packages => rust::packages(&site),
            Part::Program => rust::program(&site),
            Part::OldestRust => rust::oldest(&site),
            Part::Wheel => python::wheel(&site),
            Part::PythonSources => python::sources(&site),
        };
        Some(format!("{part:?}: {:#}", outcome.err()?))
    };
    let failures: Vec<_> = parts.iter().filter_map(failure).collect();
    ensure!(
        failures.is_empty(),
        "test-install failed:\n  {}",
        failures.join("\n  ")
    );
    println!("{parts:?} passed at {}", site.revision);
    Ok(())
}

impl Site {
    fn new() -> Result<Self> {
        let revision = command("git").args(["rev-parse", "HEAD"]).read()?;
        let folder = TempDir::with_prefix("peer-dlpack-install-")?;
        let clone = folder.path().join("clone");
        command("git")
            .args(["-c", "advice.detachedHead=false", "clone", "--quiet", "."])
            .arg(&clone)
            .run()?;
        Ok(Self {
            url: format!("file://{}", clone.display()),
            revision: revision.trim().into(),
            simulator: workspace::simulator(&mut cargo("build"))?,
            folder,
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Makes `command` start here, share one build folder, and find only the simulator.
    fn host(&self, mut command: Command) -> Command {
        command
            .current_dir(self.folder.path())
            .env("CARGO_TARGET_DIR", self.path("target"))
            .env("CARGO_INCREMENTAL", "0")
            .env("CUDA_SYS_LAZY_LIB", &self.simulator)
            .env("CUDA_SIM", "devices=2,peer=none")
            .env_remove("PEER_DLPACK_ROUTE");
        command
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.host(command(program))
    }

    fn cargo(&self, arguments: &str) -> Command {
        self.host(cargo(arguments))
    }
}

/// Runs `command`, which must succeed and print `expected`.
fn expect_output(command: &mut Command, expected: &str) -> Result<()> {
    let output = command.read()?;
    ensure!(
        output.contains(expected),
        "expected {expected:?} in:\n{output}"
    );
    Ok(())
}
