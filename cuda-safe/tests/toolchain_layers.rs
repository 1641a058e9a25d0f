//! The top-level modules of each library import each other in no circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code of a file or of a whole folder, without comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.split_inclusive('\n');
    lines
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// The names that follow `crate::`, alone or in braces.
fn names_used(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|rest| {
        let list = rest
            .strip_prefix('{')
            .and_then(|list| list.split(';').next());
        words(list.unwrap_or(rest)).take(if list.is_some() { usize::MAX } else { 1 })
    })
}

/// The modules that are in a circle, or that import one that is.
fn tangled(source: &Path) -> Vec<String> {
    let mut modules = BTreeMap::new();
    for entry in fs::read_dir(source).unwrap() {
        let path = entry.unwrap().path();
        modules.insert(
            path.file_stem().unwrap().to_str().unwrap().to_owned(),
            code(&path),
        );
    }
    let root = modules.remove("lib").unwrap();
    let mut homes: BTreeMap<&str, &str> = modules.keys().map(|name| (&**name, &**name)).collect();
    for export in root.split("pub use ").skip(1) {
        let mut names = words(export.split(';').next().unwrap());
        let module = names.next().unwrap();
        if modules.contains_key(module) {
            homes.extend(names.map(|name| (name, module)));
        }
    }
    let mut imports: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for (name, code) in &modules {
        let used = names_used(code).filter_map(|used| homes.get(used).copied());
        imports.insert(name, used.filter(|used| used != name).collect());
    }
    assert!(imports.values().any(|used| !used.is_empty()));
    while let Some((&lowest, _)) =
        (imports.iter()).find(|(_, used)| used.iter().all(|used| !imports.contains_key(used)))
    {
        imports.remove(lowest);
    }
    imports
        .iter()
        .map(|(name, used)| format!("{name} uses {used:?}"))
        .collect()
}

#[test]
fn modules_form_no_circle() {
    for source in ["src", "../cuda-sys-lazy/src", "../peer-dlpack/src"] {
        let tangled = tangled(Path::new(source));
        assert!(tangled.is_empty(), "{source}:\n{}", tangled.join("\n"));
    }
}

/// A generic bound reaches a sealed trait's items, so each must say that it is not for users.
#[test]
fn the_items_of_sealed_traits_are_hidden() {
    let (code, mut items) = (code(Path::new("src")), 0);
    for module in code.split("mod sealed {").skip(1) {
        let lines: Vec<_> = module
            .lines()
            .take_while(|line| *line != "}")
            .map(str::trim)
            .collect();
        for pair in lines.windows(2) {
            if words(pair[1]).any(|word| word == "fn" || word == "const") {
                assert_eq!(pair[0], "#[doc(hidden)]", "{}", pair[1]);
                items += 1;
            }
        }
    }
    assert!(items > 0);
}

#[test]
fn the_unchecked_copy_between_gpus_points_to_the_checked_one() {
    let source = fs::read_to_string("src/memory/copy.rs").unwrap();
    let doc = source.split("pub fn copy<").next().unwrap();
    assert!(doc.contains("`Mover`") && !doc.contains("any two GPUs"));
}

#[test]
fn only_the_one_wait_sleeps_or_spins() {
    let pauses = |source: &str| {
        let code = code(Path::new(source));
        let calls = [
            "sleep(",
            "yield_now(",
            "spin_loop(",
            "_timeout_while(",
            "wait_timeout(",
            "recv_timeout(",
        ];
        calls
            .map(|call| code.matches(call).count())
            .iter()
            .sum::<usize>()
    };
    assert_eq!(pauses("src"), pauses("src/wait.rs"));
    assert_eq!(
        pauses("../peer-dlpack/src") + pauses("../peer-dlpack/python/rust"),
        0
    );
}
