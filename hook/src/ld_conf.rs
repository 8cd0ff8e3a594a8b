//! Reads `/etc/ld.so.conf`, the list of directories that ldconfig searches.

use std::path::{Path, PathBuf};

use anyhow::ensure;

use crate::Root;

const PATH: &str = "/etc/ld.so.conf";
/// Of directories, include patterns and included files together.
const MAX_PATHS: usize = 1024;

/// Returns the directories in ldconfig's order, without duplicates.
pub fn read_directories(root: &Root) -> anyhow::Result<Vec<PathBuf>> {
    let mut reader = Reader {
        root,
        files: Vec::new(),
        directories: Vec::new(),
        path_count: 0,
    };
    reader.read_file(Path::new(PATH))?;
    Ok(reader.directories)
}

struct Reader<'a> {
    root: &'a Root,
    files: Vec<PathBuf>,
    directories: Vec<PathBuf>,
    path_count: usize,
}

impl Reader<'_> {
    fn read_file(&mut self, path: &Path) -> anyhow::Result<()> {
        if self.files.iter().any(|file| file == path) {
            return Ok(());
        }
        self.count_path()?;
        self.files.push(path.into());
        let bytes = self.root.read_file(path)?.unwrap_or_default();
        for line in String::from_utf8_lossy(&bytes).lines() {
            let line = line.split(['#', '\0']).next().unwrap_or_default().trim();
            if let Some(("include", patterns)) = line.split_once([' ', '\t']) {
                for pattern in patterns.split_whitespace() {
                    self.include_files(&path.with_file_name(pattern))?;
                }
            } else if line.starts_with('/') {
                self.count_path()?;
                // An obsolete library type may follow.
                let directory =
                    PathBuf::from(line.split('=').next().unwrap_or_default().trim_end());
                if !self.directories.contains(&directory) {
                    self.directories.push(directory);
                }
            }
        }
        Ok(())
    }

    /// Supports one `*` in the file name, which is all that distributions use.
    fn include_files(&mut self, pattern: &Path) -> anyhow::Result<()> {
        self.count_path()?;
        let wildcard = pattern
            .file_name()
            .and_then(|name| name.to_str()?.split_once('*'));
        let Some((directory, (prefix, suffix))) = pattern.parent().zip(wildcard) else {
            return self.read_file(pattern);
        };
        for name in self.root.list_directory(directory)? {
            if name.strip_circumfix(prefix, suffix).is_some() && !name.starts_with('.') {
                self.read_file(&directory.join(name))?;
            }
        }
        Ok(())
    }

    fn count_path(&mut self) -> anyhow::Result<()> {
        self.path_count += 1;
        ensure!(
            self.path_count <= MAX_PATHS,
            "{PATH} and its includes name more than {MAX_PATHS} paths"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use kerf_fixtures::fuzz;

    use super::*;

    const MAIN_FILE: &str = "# comment\n/first # comment\ninclude\tld.so.conf.d/*.conf /etc/ld.so.conf\nhwcap 1 x\n /last/=libc6\n";

    fn read_with_main_file(tree: &Path, contents: &[u8]) -> anyhow::Result<Vec<PathBuf>> {
        fs::create_dir_all(tree.join("etc/ld.so.conf.d")).unwrap();
        for (name, text) in [
            ("b.conf", "/b\n/first\n"),
            ("a.conf", "/a"),
            ("c.conf.bak", "/ignored\n"),
        ] {
            fs::write(tree.join("etc/ld.so.conf.d").join(name), text).unwrap();
        }
        fs::write(tree.join("etc/ld.so.conf"), contents).unwrap();
        read_directories(&Root::open(tree).unwrap())
    }

    #[test]
    fn includes_are_read_in_order_and_once() {
        let tree = tempfile::tempdir().unwrap();
        let directories = read_with_main_file(tree.path(), MAIN_FILE.as_bytes()).unwrap();
        assert_eq!(
            directories,
            ["/first", "/a", "/b", "/last"].map(PathBuf::from)
        );
    }

    #[test]
    fn an_include_cycle_with_ever_longer_paths_ends() {
        let tree = tempfile::tempdir().unwrap();
        let result = read_with_main_file(
            tree.path(),
            b"include ../etc/ld.so.conf ../etc/../etc/ld.so.conf",
        );
        assert!(
            result
                .unwrap_err()
                .to_string()
                .contains("more than 1024 paths")
        );
    }

    #[test]
    fn fuzzed_files_give_absolute_directories_or_a_limit_error() {
        let tree = tempfile::tempdir_in("/dev/shm").unwrap();
        fuzz::cases(|random| {
            match read_with_main_file(tree.path(), &fuzz::bytes(random, MAIN_FILE.as_bytes())) {
                Ok(directories) => {
                    assert!(directories.iter().all(|directory| directory.is_absolute()))
                }
                Err(error) => assert!(error.to_string().contains("more than"), "{error:#}"),
            }
        });
    }
}
