//! Puts the simulator in the driver's place, and collects the violations of every process that loads it.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

const LIBRARY: &[u8] = include_bytes!(env!("CUDA_SIM_LIBRARY"));
const MOST_REPEATED: usize = 10;

/// Returns the exit status.
pub fn run(command: &[OsString]) -> Result<u8, Box<dyn Error>> {
    let (program, arguments) = command.split_first().ok_or("no program")?;
    // A program may take a failed `cuInit` for a machine with no GPU, and pass.
    let description = env::var_os("CUDA_SIM").unwrap_or_default();
    cuda_sim::Machine::new(&description.to_string_lossy())
        .map_err(|it| format!("CUDA_SIM: {it}"))?;

    let folder = TempDir::with_prefix("cuda-sim-")?;
    let (library, log) = (
        folder.path().join("libcuda.so.1"),
        folder.path().join("log"),
    );
    fs::write(&library, LIBRARY)?;
    std::os::unix::fs::symlink(&library, folder.path().join("libcuda.so"))?;
    let mut search_path = folder.path().as_os_str().to_owned();
    // An empty entry would stand for the working directory.
    if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty()) {
        search_path.extend([":".into(), rest]);
    }
    let status = Command::new(program)
        .args(arguments)
        .env("LD_LIBRARY_PATH", search_path)
        .env(cuda_sys_lazy::LIBRARY_VARIABLE, &library)
        .env("CUDA_SIM_LOG", &log)
        .status()
        .map_err(|error| format!("cannot run {}: {error}", program.display()))?;

    let violations = summarize(&log)?;
    Ok(match status.code() {
        Some(0) => (violations > 0).into(),
        Some(code) => code as u8,
        None => 128 + status.signal().unwrap_or(0) as u8,
    })
}

/// Counts the violations, and repeats the first few: the program may have hidden its standard error.
fn summarize(log: &Path) -> Result<usize, Box<dyn Error>> {
    let file = match File::open(log) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            eprintln!("warning: the program never called the simulated driver");
            return Ok(0);
        }
        file => file?,
    };
    let mut lines = BufReader::new(file).split(b'\n');
    let first: Vec<_> = lines
        .by_ref()
        .take(MOST_REPEATED)
        .collect::<Result<_, _>>()?;
    let count = first.len() + lines.count();
    if count > 0 {
        eprintln!("error: violations found by the simulator: {count}");
    }
    for line in first {
        eprintln!("  {}", String::from_utf8_lossy(&line));
    }
    Ok(count)
}
