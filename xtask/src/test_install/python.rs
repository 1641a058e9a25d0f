//! The Python package.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;

use super::{Site, expect_output};
use crate::conda;
use crate::python::{PACKAGE_DIR, Venv};

const OLDEST: &str = "3.10";
const MAX_WHEEL_BYTES: u64 = 3_000_000;

const MOVE_A_TENSOR: &str = "
import numpy as np, peer_dlpack
sent = np.arange(1 << 18).reshape(512, 512)[::2].T
moved = peer_dlpack.to(peer_dlpack.to(sent, 'cuda:0'), 'cuda:1')
assert np.array_equal(np.from_dlpack(peer_dlpack.to(moved, 'cpu')), sent)
print(peer_dlpack.route(0, 1).kind)
";

pub fn wheel(site: &Site) -> Result<()> {
    let venv = Venv::at(site.path("venv"))?;
    let wheel = distribution(site, &venv, &["build", "--quiet"], ".whl")?;
    let (name, bytes) = (xtask::file_name(&wheel), wheel.metadata()?.len());
    println!("{name}: {bytes} bytes");
    let tag = format!("-cp{}-abi3-manylinux", OLDEST.replace('.', ""));
    ensure!(name.contains(&tag), "{name} is not tagged {tag}");
    ensure!(bytes < MAX_WHEEL_BYTES, "{name} has {bytes} bytes");
    install_and_run(site, &venv, &wheel)?;

    let packages = [format!("python={OLDEST}"), "pip".to_owned()];
    let oldest = Venv::at(conda::environment("oldest-python", &packages)?)?;
    expect_output(
        site.command(oldest.program("python")).arg("--version"),
        OLDEST,
    )?;
    install_and_run(site, &oldest, &wheel)
}

pub fn sources(site: &Site) -> Result<()> {
    let venv = Venv::at(site.path("venv"))?;
    let url = format!("git+{}#subdirectory={PACKAGE_DIR}", site.url);
    install_and_run(site, &venv, url)?;
    install_and_run(
        site,
        &venv,
        distribution(site, &venv, &["sdist"], ".tar.gz")?,
    )
}

/// The file that `maturin` makes from the clone.
fn distribution(site: &Site, venv: &Venv, arguments: &[&str], suffix: &str) -> Result<PathBuf> {
    venv.install().arg("maturin").run()?;
    let folder = site.path("distributions");
    site.command(venv.program("maturin"))
        .current_dir(site.path("clone").join(PACKAGE_DIR))
        .args(arguments)
        .arg("--out")
        .arg(&folder)
        .run()?;
    xtask::find_file(&folder, &|name| name.ends_with(suffix))?
        .with_context(|| format!("maturin made no {suffix}"))
}

fn install_and_run(site: &Site, venv: &Venv, requirement: impl AsRef<OsStr>) -> Result<()> {
    venv.install().arg("numpy").run()?;
    site.host(venv.install())
        .args(["--force-reinstall", "--no-cache-dir"])
        .arg(requirement)
        .env("MATURIN_PEP517_ARGS", "--profile dev")
        .run()?;
    let mut python = site.command(venv.program("python"));
    expect_output(python.args(["-I", "-c", MOVE_A_TENSOR]), "staged")
}
