//! Patches a version into an installed library, so that it can differ from the kernel module's.

const MARKER: &[u8] = b"gpu-sim version:";
const MAX_VERSION_LENGTH: usize = 24;
/// Follows the version of a forward compatibility library.
pub const COMPAT_SUFFIX: &str = " compat";

static PLACEHOLDER: [u8; MARKER.len() + MAX_VERSION_LENGTH] =
    *b"gpu-sim version:                        ";

/// A forward compatibility library also runs on an older kernel module, but never on a newer one.
pub(crate) fn is_compatible_with(module_version: &str) -> bool {
    let parse = |version: &str| {
        Vec::from_iter(
            version
                .split('.')
                .map(|component| component.parse::<u32>().ok()),
        )
    };
    let library_version = read_library_version();
    match library_version.strip_suffix(COMPAT_SUFFIX) {
        Some(compat_version) => parse(compat_version) >= parse(module_version),
        None => library_version == module_version,
    }
}

fn read_library_version() -> String {
    // The installer patches these bytes, so the compiler must not constant-fold them.
    String::from_utf8_lossy(&std::hint::black_box(&PLACEHOLDER)[MARKER.len()..])
        .trim_end()
        .into()
}

/// Writes `version` into `library`. Returns false if there is no placeholder, or `version` is too
/// long.
pub fn apply(library: &mut [u8], version: &str) -> bool {
    let placeholder_offset = library
        .windows(PLACEHOLDER.len())
        .position(|bytes| bytes == PLACEHOLDER)
        .filter(|_| version.len() <= MAX_VERSION_LENGTH);
    placeholder_offset
        .map(|offset| {
            library[offset + MARKER.len()..][..version.len()].copy_from_slice(version.as_bytes())
        })
        .is_some()
}
