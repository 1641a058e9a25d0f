//! Lists the driver's exports for the shared library, and builds the copy of it that the program carries.

use std::env;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cuda_sys_lazy::Function;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("no OUT_DIR")?);
    println!("cargo::rerun-if-changed=build.rs");
    fs::write(out.join("library_exports.rs"), library_exports())?;
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        // The library's threads would crash in code that `dlclose` had unmapped.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        if env::var_os("CARGO_FEATURE_CLI").is_some() {
            let library = build_library(&out)?;
            println!("cargo::rustc-env=CUDA_SIM_LIBRARY={}", library.display());
        }
    }
    Ok(())
}

/// Each export, the one whose body it runs, and the slot that tells that body what a null stream is.
fn library_exports() -> String {
    let row = |function: Function| {
        let name = function.name();
        match name.strip_suffix("_ptsz").or(name.strip_suffix("_ptds")) {
            Some(plain) => format!("{name} => {plain}, LIBRARY_PER_THREAD;\n"),
            None => format!("{name} => {name}, LIBRARY;\n"),
        }
    };
    format!(
        "library_exports! {{\n{}}}\n",
        Function::all().map(row).collect::<String>()
    )
}

/// `cargo install` keeps only programs, and stable Cargo cannot hand a library to one, so this runs Cargo again.
fn build_library(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src");
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let status = Command::new(env::var_os("CARGO").ok_or("no CARGO")?)
        .args([
            "rustc",
            "--locked",
            "--lib",
            "--crate-type=cdylib",
            "--target",
            &target,
        ])
        .args((profile == "release").then_some("--release"))
        .arg("--target-dir")
        .arg(out)
        // With the driver's name inside, the loader gives this library to everything that asks for the driver.
        .args(["--", "-Clink-arg=-Wl,-soname,libcuda.so.1"])
        // A folder shared with the outer build would wait for its lock for ever.
        .env("CARGO_BUILD_BUILD_DIR", out)
        // The inner build script must not come here again.
        .env_remove("CARGO_FEATURE_CLI")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("building the shared library failed ({status})").into());
    }
    Ok(out.join(target).join(profile).join("libcuda_sim.so"))
}
