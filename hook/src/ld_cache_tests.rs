//! The caches here are written by this machine's ldconfig, in each of its formats.

use std::{env::consts::ARCH, fs, process::Command};

use kerf_fixtures::fuzz;

use super::*;

const NAMES: [&str; 6] = [
    "libcuda.so.1",
    "liba.so.2",
    "liba.so.10",
    "libcuda9.so.1",
    "libcuda-x.so.1",
    "libzz.so.1",
];

fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The cache has this machine's libraries, and `NAMES` in a directory with a `glibc-hwcaps` variant.
fn build_cache(format: &str) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let variant_directory = directory.path().join(format!("glibc-hwcaps/{ARCH}-test"));
    fs::create_dir_all(&variant_directory).unwrap();
    for name in NAMES {
        let flags = [
            "-shared",
            "-nostdlib",
            "-xc",
            "/dev/null",
            &format!("-Wl,-soname,{name}"),
            "-o",
        ];
        run_command(
            Command::new("cc")
                .args(flags)
                .arg(directory.path().join(name)),
        );
    }
    if format == "new" {
        fs::copy(
            directory.path().join("libzz.so.1"),
            variant_directory.join("libzz.so.1"),
        )
        .unwrap();
    }
    let path = directory.path().join("cache");
    let flags = ["-X", "-i", "-f", "/dev/null", "-c", format, "-C"];
    run_command(
        Command::new("/sbin/ldconfig")
            .args(flags)
            .arg(&path)
            .arg(directory.path()),
    );
    fs::read(path).unwrap()
}

fn print_entries(cache: &[u8]) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, cache).unwrap();
    let listing = run_command(
        Command::new("/sbin/ldconfig")
            .args(["-p", "-C"])
            .arg(file.path()),
    );
    listing
        .lines()
        .filter_map(|line| line.strip_prefix('\t'))
        .map(String::from)
        .collect()
}

fn build_driver_libraries() -> BTreeMap<String, PathBuf> {
    let names = [
        "libcuda.so.1",
        "libcuda.so",
        "liba.so.3",
        "libGLX_nvidia.so.0",
        "libzzz.so.580.1",
    ];
    names
        .map(|name| (name.into(), Path::new("/driver").join(name)))
        .into()
}

#[test]
fn ldconfig_lists_the_new_entries_and_all_others_unchanged() {
    let libraries = build_driver_libraries();
    for format in ["new", "compat", "old"] {
        let original = build_cache(format);
        let mut cache = Cache::parse(&original).unwrap();
        cache.insert_all(&libraries);
        let (added, kept): (Vec<_>, Vec<_>) = print_entries(&cache.encode())
            .into_iter()
            .partition(|line| line.contains("=> /driver/"));
        let mut expected = print_entries(&original);
        expected.retain(|line| !line.starts_with("libcuda.so"));
        assert_eq!(kept, expected, "{format}");
        assert_eq!(added.len(), libraries.len(), "{format}");
        assert_eq!(
            kept.iter().any(|line| line.contains("-test\"")),
            format == "new"
        );
    }
}

#[test]
fn names_are_ordered_as_ldconfig_orders_them() {
    let libraries = build_driver_libraries();
    let original = build_cache("new");
    let mut cache = Cache::parse(&original).unwrap();
    let is_sorted = |cache: &Cache| {
        cache
            .entries
            .is_sorted_by(|a, b| compare_names(a.name, b.name).is_ge())
    };
    assert!(cache.entries.len() > NAMES.len() && is_sorted(&cache));
    cache.insert_all(&libraries);
    assert!(is_sorted(&cache));
}

#[test]
fn a_library_of_another_architecture_keeps_its_entry() {
    let libraries = build_driver_libraries();
    let foreign = Entry {
        flags: 3,
        name: b"libcuda.so.1",
        path: b"/lib32/libcuda.so.1",
        os_version: 0,
        hwcap: 0,
    };
    let mut cache = Cache {
        entries: vec![foreign],
        hwcaps: Vec::new(),
    };
    cache.insert_all(&libraries);
    assert!(cache.entries.contains(&foreign));
}

#[test]
fn entries_that_share_one_long_string_are_refused() {
    let entry = Entry {
        flags: NATIVE_FLAGS,
        name: b"a",
        path: b"b",
        os_version: 0,
        hwcap: 0,
    };
    let mut file = Cache {
        entries: vec![entry; 1000],
        hwcaps: Vec::new(),
    }
    .encode();
    file.truncate(HEADER_BYTES + 1000 * ENTRY_BYTES);
    file.resize(1 << 20, b'x');
    file.push(0);
    assert!(
        Cache::parse(&file)
            .unwrap_err()
            .to_string()
            .contains("more than 16777216 bytes")
    );
}

#[test]
fn fuzzed_caches_keep_the_driver_and_round_trip() {
    let libraries = build_driver_libraries();
    let original = build_cache("new");
    let mut small_cache = Cache::parse(&original).unwrap();
    small_cache.entries.truncate(8);
    let current = small_cache.encode();
    let combined = [
        LEGACY_MAGIC,
        &[0, 2, 0, 0, 0],
        &[1; 2 * LEGACY_ENTRY_BYTES],
        &current,
    ]
    .concat();
    fuzz::cases(|random| {
        let sample = fuzz::pick(random, &[&current, &combined]);
        let file = fuzz::bytes(random, sample);
        let mut cache = Cache::parse(&file).unwrap();
        cache.insert_all(&libraries);
        let encoded = cache.encode();
        assert_eq!(Cache::parse(&encoded).unwrap(), cache);
        let is_native_cuda =
            |entry: &&Entry| entry.flags == NATIVE_FLAGS && entry.name == b"libcuda.so.1";
        let paths = Vec::from_iter(
            cache
                .entries
                .iter()
                .filter(is_native_cuda)
                .map(|entry| entry.path),
        );
        assert_eq!(paths, [b"/driver/libcuda.so.1"]);
    });
}
