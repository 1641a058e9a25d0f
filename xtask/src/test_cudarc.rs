//! `cargo xtask test-cudarc`: the driver tests of the published cudarc, on the simulator.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xtask::process::{Run, cargo, command};

use crate::{gen_kernels, workspace};

/// The lists below are this version's.
const VERSION: &str = "0.19.10";
const FEATURES: &str = "std,driver,nvrtc,dynamic-loading,cuda-13000";

const TIMES_WORK: &str = "it times work";
const NEEDS_KERNEL: &str = "it needs a kernel's effect";
const ATTACHES: &str = "it attaches managed memory to a stream";

const EXCLUDED: [(&str, &str); 10] = [
    (
        "test_default_pinned_host_reads_are_faster_than_write_combined",
        TIMES_WORK,
    ),
    ("test_pinned_copy_is_faster", TIMES_WORK),
    ("test_multi_stream_concurrent_reads", TIMES_WORK),
    ("test_par_launch", TIMES_WORK),
    ("test_device_side_assert", NEEDS_KERNEL),
    ("test_large_launches", NEEDS_KERNEL),
    ("test_launch_with_mut_and_ref_cudarc", NEEDS_KERNEL),
    ("test_launch_with_views", NEEDS_KERNEL),
    ("test_unified_memory_single_stream", ATTACHES),
    (
        "test_unified_slice_views_respect_stream_attachment",
        ATTACHES,
    ),
];

/// Tests that pass but misuse the driver, with the kinds of violation that they must show.
const MISUSING: [(&str, &[&str]); 3] = [
    // It queries a captured event on purpose.
    (
        "test_event_try_is_complete_preserves_capture_error",
        &["Capture"],
    ),
    // A slice is freed while a context that has ended is current.
    ("re_associate_context_for_memory_op", &["StaleHandle"]),
    // The same, and a copy does not wait for its destination's allocation.
    ("peer_transfer_contexts", &["Race", "StaleHandle"]),
];

pub fn run() -> Result<()> {
    let runner = executable(
        "build --package cuda-sim --features cli --bin cuda-sim",
        &[],
    )?;
    let (manifest, folder) = (
        workspace::dependency("cudarc", VERSION)?,
        xtask::cache_dir().join("cudarc"),
    );
    let tests = executable(
        &format!("test --no-run --locked --lib --no-default-features --features {FEATURES}"),
        &[("--manifest-path", &manifest), ("--target-dir", &folder)],
    )?;
    let nvrtc = gen_kernels::nvrtc_folder()?;
    let list = command(&tests).args(["--list", "driver::"]).read()?;
    let (mut passed, mut excluded, mut failed) = (0, 0, Vec::new());
    for test in list.lines().filter_map(|line| line.strip_suffix(": test")) {
        if let Some(reason) = lookup(&EXCLUDED, test) {
            println!("{test} ... excluded: {reason}");
            excluded += 1;
            continue;
        }
        // A process each, which the tests that cudarc ignores need, as they do the two GPUs.
        let output = command(&runner)
            .arg(&tests)
            .args(["--exact", test, "--include-ignored"])
            .env("CUDA_SIM", "kernels=skip")
            .env("LD_LIBRARY_PATH", &nvrtc)
            .output()?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let violations = stderr
            .lines()
            .filter_map(|line| line.strip_prefix("cuda-sim: "));
        let kinds: BTreeSet<_> = violations.filter_map(|it| it.split(':').next()).collect();
        let expected = lookup(&MISUSING, test).unwrap_or_default();
        let is_as_expected =
            kinds.iter().eq(expected) && output.status.success() == expected.is_empty();
        if is_as_expected && stdout.contains("test result: ok. 1 passed") {
            match expected {
                [] => println!("{test} ... ok"),
                kinds => println!(
                    "{test} ... ok, with its known violations: {}",
                    kinds.join(", ")
                ),
            }
            passed += 1;
        } else {
            println!("{test} ... FAILED (expected violations: {expected:?})\n{stdout}{stderr}");
            failed.push(test);
        }
    }
    println!(
        "cudarc {VERSION}: {passed} passed, {} failed, {excluded} excluded",
        failed.len()
    );
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    ensure!(
        excluded == EXCLUDED.len(),
        "an excluded test does not exist"
    );
    Ok(())
}

fn lookup<T: Copy>(list: &[(&str, T)], test: &str) -> Option<T> {
    let name = test.rsplit("::").next()?;
    list.iter().find(|it| it.0 == name).map(|it| it.1)
}

/// The one program that Cargo builds with `arguments` and the options of `paths`.
fn executable(arguments: &str, paths: &[(&str, &Path)]) -> Result<PathBuf> {
    let mut build = cargo(arguments);
    for (option, path) in paths {
        build.arg(option).arg(path);
    }
    let artifacts = workspace::artifacts(&mut build)?;
    (artifacts.into_iter().find_map(|it| it.executable)).context("Cargo built no program")
}
