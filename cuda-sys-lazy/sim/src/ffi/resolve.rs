//! `cuGetProcAddress`: from a function's plain name and a version to an export.

use std::ffi::c_void;

use cuda_sys_lazy::Function;

use super::exports::{EXPORTS, LIBRARY_EXPORTS};
use super::{In, Out, dispatch, slots};
use crate::spec::Spec;
use crate::status::*;

const PER_THREAD_DEFAULT_STREAM: u64 = 2;
const SYMBOL_NOT_FOUND: u32 = 1;
const VERSION_NOT_SUFFICIENT: u32 = 2;
/// Where the records of the bindings start.
const OLDEST_RECORDED: i32 = 12000;
/// When the first `_v2` exports came.
const FIRST_V2: i32 = 3020;

/// The first version that has an export, as far as is known. Modelled ones are dated more exactly than the rest.
pub(super) fn since(function: Function) -> i32 {
    let name = function.name();
    let plain = name.split_once("_pt").map_or(name, |it| it.0);
    let recorded = Some(function.since().code() as i32).filter(|it| *it > OLDEST_RECORDED);
    let modelled = EXPORTS.iter().find(|it| it.0 == plain).map(|it| it.1);
    let earliest = if plain.contains("_v") { FIRST_V2 } else { 0 };
    modelled.or(recorded).unwrap_or(0).max(earliest)
}

/// The newest form of `name` that `version` has, or why there is none.
fn choose(spec: &Spec, name: &str, version: i32, flags: u64) -> Result<Function, u32> {
    let forms =
        ["_v4", "_v3", "_v2", ""].map(|suffix| Function::from_name(&format!("{name}{suffix}")));
    let mut forms = forms
        .into_iter()
        .flatten()
        .filter(|it| !spec.lacks(it.name(), since(*it)))
        .peekable();
    forms
        .peek()
        .filter(|_| !name.contains('_'))
        .ok_or(SYMBOL_NOT_FOUND)?;
    let form = forms
        .find(|it| since(*it) <= version)
        .ok_or(VERSION_NOT_SUFFICIENT)?;
    let mut twins = ["_ptsz", "_ptds"]
        .into_iter()
        .filter(|_| flags == PER_THREAD_DEFAULT_STREAM);
    Ok(twins
        .find_map(|suffix| Function::from_name(&format!("{form}{suffix}")))
        .unwrap_or(form))
}

/// Finding nothing is a success with a null pointer.
pub(super) fn proc_address(
    (spec, slot): (&Spec, usize),
    name: In<u8>,
    out: Out<*const c_void>,
    version: i32,
    flags: u64,
    result: Out<u32>,
) -> Outcome {
    check_argument(flags <= PER_THREAD_DEFAULT_STREAM, "unknown flags")?;
    out.set(std::ptr::null())?;
    require(version <= spec.version, INVALID_VALUE)?;
    let chosen = choose(spec, &name.text()?, version, flags);
    result.set_if_wanted(chosen.err().unwrap_or(0));
    match chosen {
        Ok(function) if slot == dispatch::LIBRARY => out.set(LIBRARY_EXPORTS[function as usize].0),
        Ok(function) => out.set(slots::address(slot, function.name())),
        Err(_) => Ok(()),
    }
}
