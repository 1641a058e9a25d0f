//! The `cuda-sim` program, on a C program that knows nothing of it.

#![cfg(target_os = "linux")]

use std::process::Command;

use tempfile::TempDir;

/// The exit status of `cuda-sim` with these arguments, and what it wrote to standard error.
fn run(description: &str, arguments: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuda-sim"));
    let output = command
        .args(arguments)
        .env("CUDA_SIM", description)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&output.stderr).into_owned(),
    )
}

#[test]
fn a_violation_in_any_process_fails_the_run() {
    let folder = TempDir::new().unwrap();
    let user = folder.path().join("user");
    let user = user.to_str().unwrap();
    // It links against the library that the run provides, as it would against the toolkit's stub.
    let compile = r#"cc "$0" -o "$1" -L"${CUDA_SYS_LAZY_LIB%/*}" -lcuda -ldl"#;
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/toolchain_program/user.c"
    );
    let (status, errors) = run("", &["sh", "-c", compile, source, user]);
    assert_eq!(status, 0, "{errors}");

    for (task, expected) in [("", 0), ("fail", 7), ("abort", 134)] {
        assert_eq!(run("", &[user, task]), (expected, String::new()));
    }
    let faults = [
        ("race", "Race"),
        ("unmodelled", "NotModelled: cuGraphCreate"),
        ("fork", "CallAfterFork"),
        ("resolve", "UseAfterFree"),
    ];
    for (task, kind) in faults {
        let silenced = r#""$0" "$1" 2>/dev/null; true"#;
        let (status, errors) = run("delay=60s", &["sh", "-c", silenced, user, task]);
        assert!(
            status == 1 && errors.contains(kind),
            "{task}: {status}, {errors}"
        );
    }
    let (status, errors) = run("leaks=1", &[user]);
    assert!(status == 1 && errors.contains("simulator: 3"), "{errors}");
}

#[test]
fn a_run_that_tests_nothing_says_so() {
    let (status, errors) = run("", &["true", "--help"]);
    assert!(status == 0 && errors.contains("never called"), "{errors}");
    let (status, errors) = run("peer=perhaps", &["true"]);
    assert!(status == 125 && errors.contains("peer=perhaps"), "{errors}");
    let (status, errors) = run("", &["no-such-program"]);
    assert!(
        status == 125 && errors.contains("no-such-program"),
        "{errors}"
    );
}
