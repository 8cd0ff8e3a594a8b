//! Reads and writes glibc's `/etc/ld.so.cache`.
//!
//! A file has a table in the legacy format, in the current one, or (before glibc 2.32) the first
//! followed by the second. Only the current format is written; glibc has read it since 2.2.

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    ffi::{CStr, OsStr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::ensure;

use crate::Root;

pub(crate) const PATH: &str = "/etc/ld.so.cache";

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
const ENTRY_COUNT_OFFSET: usize = 20;
const EXTENSION_POINTER_OFFSET: usize = 32;
const LITTLE_ENDIAN: u32 = 2;

const LEGACY_MAGIC: &[u8] = b"ld.so-1.7.0";
const LEGACY_HEADER_BYTES: usize = 16;
const LEGACY_ENTRY_BYTES: usize = 12;
const LEGACY_ENTRY_COUNT_OFFSET: usize = 12;

const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const SECTION_BYTES: usize = 16;
const HWCAPS_SECTION_TAG: u32 = 1;

/// Marks a 64-bit glibc library of this architecture.
const NATIVE_FLAGS: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else {
    0x0303
};
/// Entries can share a string, so a small file could otherwise expand without bound.
const MAX_STRING_BYTES: usize = 16 << 20;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Cache<'a> {
    /// In descending order of [`compare_names`], as the loader's binary search needs.
    entries: Vec<Entry<'a>>,
    /// The `glibc-hwcaps` subdirectories, which `Entry::hwcap` can index.
    hwcaps: Vec<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry<'a> {
    flags: u32,
    name: &'a [u8],
    path: &'a [u8],
    os_version: u32,
    hwcap: u64,
}

/// Returns the directories of the native libraries in the cache of `root`, without duplicates.
pub fn read_directories(root: &Root) -> anyhow::Result<Vec<PathBuf>> {
    let bytes = root.read_file(PATH)?.unwrap_or_default();
    let cache = Cache::parse(&bytes)?;
    let native_entries = cache
        .entries
        .iter()
        .filter(|entry| entry.flags == NATIVE_FLAGS);
    let mut directories = Vec::from_iter(
        native_entries.filter_map(|entry| Path::new(OsStr::from_bytes(entry.path)).parent()),
    );
    directories.sort_unstable();
    directories.dedup();
    Ok(directories.into_iter().map(PathBuf::from).collect())
}

impl<'a> Cache<'a> {
    /// Like the loader, this takes a file with a damaged header for empty, and skips damaged entries.
    pub fn parse(file: &'a [u8]) -> anyhow::Result<Self> {
        let Some(table) = Table::locate(file) else {
            return Ok(Self::default());
        };
        let mut strings = Strings {
            bytes: table.strings,
            scanned_bytes: 0,
        };
        let mut cache = Self::default();
        for record in table.records.chunks_exact(table.record_bytes) {
            let read_field = |index: usize| read_u32(record, 4 * index).unwrap_or_default();
            let name = strings.read_at(read_field(1))?;
            let path = strings.read_at(read_field(2))?;
            cache
                .entries
                .extend(name.zip(path).map(|(name, path)| Entry {
                    flags: read_field(0),
                    name,
                    path,
                    os_version: read_field(3),
                    hwcap: u64::from(read_field(5)) << 32 | u64::from(read_field(4)),
                }));
        }
        for offset in table.hwcaps.as_chunks().0 {
            cache.hwcaps.push(
                strings
                    .read_at(u32::from_le_bytes(*offset))?
                    .unwrap_or_default(),
            );
        }
        Ok(cache)
    }

    pub fn list_names(&self) -> impl Iterator<Item = &'a str> {
        self.entries
            .iter()
            .filter_map(|entry| str::from_utf8(entry.name).ok())
    }

    /// The path from which the loader would load `name`.
    pub fn find_path(&self, name: &str) -> Option<&'a Path> {
        let entry = self
            .entries
            .iter()
            .find(|entry| entry.flags == NATIVE_FLAGS && entry.name == name.as_bytes())?;
        Some(Path::new(OsStr::from_bytes(entry.path)))
    }

    /// Replaces the native entries with these names. The other entries keep their order.
    pub fn insert_all(&mut self, libraries: &'a BTreeMap<String, PathBuf>) {
        let mut additions = Vec::from_iter(libraries.iter().map(|(name, path)| Entry {
            flags: NATIVE_FLAGS,
            name: name.as_bytes(),
            path: path.as_os_str().as_bytes(),
            os_version: 0,
            hwcap: 0,
        }));
        additions.sort_by(|first, second| compare_names(second.name, first.name));
        let is_replaced = |entry: &Entry| {
            entry.flags == NATIVE_FLAGS
                && str::from_utf8(entry.name).is_ok_and(|name| libraries.contains_key(name))
        };
        self.entries.retain(|entry| !is_replaced(entry));

        let mut merged = Vec::with_capacity(self.entries.len() + additions.len());
        let mut remaining = &self.entries[..];
        for addition in additions {
            let index =
                remaining.partition_point(|entry| compare_names(entry.name, addition.name).is_gt());
            merged.extend(&remaining[..index]);
            merged.push(addition);
            remaining = &remaining[index..];
        }
        merged.extend(remaining);
        self.entries = merged;
    }

    pub fn encode(&self) -> Vec<u8> {
        let strings_offset = HEADER_BYTES + ENTRY_BYTES * self.entries.len();
        let mut strings = Vec::new();
        let mut append_string = |string: &[u8]| {
            let offset = strings_offset + strings.len();
            strings.extend(string);
            strings.push(0);
            offset as u32
        };
        let mut records = Vec::with_capacity(ENTRY_BYTES / 4 * self.entries.len());
        for entry in &self.entries {
            records.extend([
                entry.flags,
                append_string(entry.name),
                append_string(entry.path),
                entry.os_version,
            ]);
            records.extend([entry.hwcap as u32, (entry.hwcap >> 32) as u32]);
        }
        let hwcaps = Vec::from_iter(self.hwcaps.iter().map(|name| append_string(name)));
        strings.resize(strings.len().next_multiple_of(4), 0);

        let extension_offset = (strings_offset + strings.len()) as u32;
        let header = [
            self.entries.len() as u32,
            strings.len() as u32,
            LITTLE_ENDIAN,
            extension_offset,
            0,
            0,
            0,
        ];
        let hwcaps_offset = extension_offset + 8 + SECTION_BYTES as u32;
        let extension = [
            EXTENSION_MAGIC,
            1,
            HWCAPS_SECTION_TAG,
            0,
            hwcaps_offset,
            4 * hwcaps.len() as u32,
        ];
        let mut file = MAGIC.to_vec();
        file.extend(
            header
                .iter()
                .chain(&records)
                .flat_map(|word| word.to_le_bytes()),
        );
        file.extend(strings);
        file.extend(
            extension
                .iter()
                .chain(&hwcaps)
                .flat_map(|word| word.to_le_bytes()),
        );
        file
    }
}

/// The parts of a cache file, in either format.
struct Table<'a> {
    records: &'a [u8],
    record_bytes: usize,
    /// What the offsets of strings are relative to.
    strings: &'a [u8],
    /// The offsets of the subdirectories' names.
    hwcaps: &'a [u8],
}

impl<'a> Table<'a> {
    fn locate(file: &'a [u8]) -> Option<Self> {
        if !file.starts_with(LEGACY_MAGIC) {
            return Self::locate_current(file, 0);
        }
        let entry_count = read_u32(file, LEGACY_ENTRY_COUNT_OFFSET)? as usize;
        let end = LEGACY_HEADER_BYTES + LEGACY_ENTRY_BYTES * entry_count;
        let legacy = Self {
            records: file.get(LEGACY_HEADER_BYTES..end)?,
            record_bytes: LEGACY_ENTRY_BYTES,
            strings: file.get(end..)?,
            hwcaps: &[],
        };
        Self::locate_current(file, end.next_multiple_of(8)).or(Some(legacy))
    }

    fn locate_current(file: &'a [u8], offset: usize) -> Option<Self> {
        let table = file
            .get(offset..)
            .filter(|table| table.starts_with(MAGIC))?;
        let entry_count = read_u32(table, ENTRY_COUNT_OFFSET)? as usize;
        let extension_offset = read_u32(table, EXTENSION_POINTER_OFFSET)? as usize;
        Some(Self {
            records: table.get(HEADER_BYTES..HEADER_BYTES + ENTRY_BYTES * entry_count)?,
            record_bytes: ENTRY_BYTES,
            strings: table,
            hwcaps: find_hwcaps_section(file, extension_offset).unwrap_or_default(),
        })
    }
}

fn find_hwcaps_section(file: &[u8], extension_offset: usize) -> Option<&[u8]> {
    let extension = file
        .get(extension_offset..)?
        .strip_prefix(&EXTENSION_MAGIC.to_le_bytes())?;
    let section_count = read_u32(extension, 0)? as usize;
    let sections = extension[4..]
        .as_chunks::<SECTION_BYTES>()
        .0
        .get(..section_count)?;
    let section = sections
        .iter()
        .find(|section| read_u32(*section, 0) == Some(HWCAPS_SECTION_TAG))?;
    file.get(read_u32(section, 8)? as usize..)?
        .get(..read_u32(section, 12)? as usize)
}

struct Strings<'a> {
    bytes: &'a [u8],
    scanned_bytes: usize,
}

impl<'a> Strings<'a> {
    fn read_at(&mut self, offset: u32) -> anyhow::Result<Option<&'a [u8]>> {
        let tail = self.bytes.get(offset as usize..).unwrap_or_default();
        let string = CStr::from_bytes_until_nul(tail).ok().map(CStr::to_bytes);
        self.scanned_bytes += string.unwrap_or(tail).len();
        ensure!(
            self.scanned_bytes <= MAX_STRING_BYTES,
            "{PATH} has more than {MAX_STRING_BYTES} bytes of names"
        );
        Ok(string)
    }
}

fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The loader's order: runs of digits compare as numbers, and rank above any other character.
fn compare_names(first: &[u8], second: &[u8]) -> Ordering {
    let split_tokens = |name| {
        <[u8]>::chunk_by(name, |left, right| {
            left.is_ascii_digit() && right.is_ascii_digit()
        })
        .map(|token| {
            let push_digit = |number: u64, digit: &u8| {
                number
                    .saturating_mul(10)
                    .saturating_add((digit - b'0').into())
            };
            let is_number = token[0].is_ascii_digit();
            (
                is_number,
                if is_number {
                    token.iter().fold(0, push_digit)
                } else {
                    token[0].into()
                },
            )
        })
    };
    split_tokens(first).cmp(split_tokens(second))
}

#[cfg(test)]
#[path = "ld_cache_tests.rs"]
mod tests;
