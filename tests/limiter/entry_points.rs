//! Checks the hooks against NVIDIA's headers.

use std::{collections::BTreeSet, fs};

use kerf_tests::command::{
    LIMITER_PATH, TOOLS_DIRECTORY, build_command, get_repository_root, run_command,
};

/// A function whose name contains one of these may allocate memory or launch work.
const KEYWORDS: &[&str] = &[
    "Alloc",
    "Attach",
    "Create",
    "Instantiate",
    "Launch",
    "Load",
    "Upload",
    "Map",
    "Import",
    "Open",
    "Register",
    "Reserve",
    "Restore",
    "Retain",
    "Prefetch",
    "Memcpy",
    "Cpy",
    "Memset",
    "Decompress",
    "SetLimit",
    "Bind",
    "AddNode",
    "KernelNode",
    "Clone",
    "Connect",
    "Resize",
    "Grow",
    "Submit",
    "Dispatch",
];

pub fn list_exports() -> BTreeSet<String> {
    run_command(
        build_command("nm")
            .args(["-D", "--defined-only", "-j"])
            .arg(&*LIMITER_PATH),
    )
    .lines()
    .map(Into::into)
    .collect()
}

fn read_headers(names: &str) -> String {
    let script =
        format!("cd $0/python/lib/python3*/site-packages/nvidia/cu13/include && cat {names}");
    run_command(
        build_command("bash")
            .args(["-c", &script])
            .arg(&*TOOLS_DIRECTORY),
    )
}

fn split_identifiers(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

fn get_base_name(name: &str) -> &str {
    name.split('_').next().unwrap()
}

/// Returns the declared functions, and the versions and stream variants that macros rename them to.
fn list_entry_points() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for line in read_headers("cuda{,GL,EGL,VDPAU}.h").lines() {
        match Vec::from_iter(split_identifiers(line))[..] {
            ["CUresult", "CUDAAPI", name, ..]
            | [_, "CUresult", "CUDAAPI", name, ..]
            | ["define", _, name] => names.insert(name.into()),
            ["define", _, "__CUDA_API_PTSZ", name] => names.insert(format!("{name}_ptsz")),
            ["define", _, "__CUDA_API_PTDS", name] => names.insert(format!("{name}_ptds")),
            _ => false,
        };
    }
    names.retain(|name: &String| name.starts_with("cu"));
    // This is an inline function in the header, and not an exported symbol.
    names.remove("cuGetProcAddress_v2_ptsz");
    assert!(
        names.len() > 600,
        "only {} entry points were found",
        names.len()
    );
    names
}

/// Each paragraph of the file is a reason, followed by base names, which may end in `*`.
fn read_exempt_patterns() -> Vec<String> {
    let list = fs::read_to_string(get_repository_root().join("limiter/unhooked.txt")).unwrap();
    assert!(
        list.split("\n\n")
            .all(|paragraph| paragraph.starts_with("# ")),
        "a paragraph has no reason"
    );
    list.lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .map(Into::into)
        .collect()
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    pattern
        .strip_suffix('*')
        .map_or(get_base_name(name) == pattern, |prefix| {
            name.starts_with(prefix)
        })
}

#[test]
fn every_allocating_or_launching_function_is_hooked_or_exempt() {
    let hooked = list_exports();
    let exempt_patterns = read_exempt_patterns();
    let entry_points = list_entry_points();
    let needs_hook = |name: &&String| {
        hooked
            .iter()
            .any(|hook| get_base_name(hook) == get_base_name(name))
            || KEYWORDS.iter().any(|word| name.contains(word))
                && !exempt_patterns
                    .iter()
                    .any(|pattern| matches_pattern(pattern, name))
    };
    assert_eq!(
        Vec::from_iter(entry_points.difference(&hooked).filter(needs_hook)),
        [""; 0]
    );
    let is_unused = |pattern: &&String| {
        !entry_points
            .difference(&hooked)
            .any(|name| matches_pattern(pattern, name))
    };
    assert_eq!(
        Vec::from_iter(exempt_patterns.iter().filter(is_unused)),
        [""; 0],
        "these patterns match no unhooked function"
    );
}

#[test]
fn every_hook_matches_its_typedef_in_version_and_argument_count() {
    let typedefs = read_headers("cuda{,GL,VDPAU}Typedefs.h");
    let source =
        run_command(build_command("sh").args(["-c", "cat limiter/src/*.rs limiter/src/*/*.rs"]));
    for name in list_exports().iter().filter(|name| name.starts_with("cu")) {
        let (_, declaration) = source.split_once(&format!(" {name} @ ")).unwrap();
        let since_version = split_identifiers(declaration).next().unwrap();
        let suffix = if name.ends_with("_ptsz") { "_ptsz" } else { "" };
        let typedef = format!("*PFN_{}_v{since_version}{suffix})(", get_base_name(name));
        let (_, parameters) = typedefs
            .split_once(&typedef)
            .unwrap_or_else(|| panic!("{name} has no {typedef}"));
        let count =
            |list: &str, separator| list.split_once(')').unwrap().0.matches(separator).count();
        assert_eq!(
            count(declaration, ':'),
            count(parameters, ',') + 1,
            "{name}"
        );
    }
}
