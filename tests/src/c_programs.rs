//! Builds the programs in tests/c, for checks that depend on how a program is linked.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{
    command::{build_command, run_command},
    container::{Claim, Container, Host},
};

/// A directory with stub CUDA and NVML libraries, whose functions return immediately.
pub struct StubDriver(TempDir);

impl StubDriver {
    pub fn new(flags: &str) -> Self {
        let driver = Self(tempfile::tempdir().unwrap());
        let shared_flags = "-shared -fPIC -Wl,-soname,libcuda.so.1,-Bsymbolic-functions";
        let library = driver.compile(
            "driver.c",
            "libcuda.so.1",
            &format!("{shared_flags} {flags}"),
        );
        symlink(library, driver.0.path().join("libnvidia-ml.so.1")).unwrap();
        driver
    }

    /// Compiles `source` from tests/c to `output`. Pass `-l:libcuda.so.1` in `flags` to link to the stub.
    pub fn compile(&self, source: &str, output: &str, flags: &str) -> PathBuf {
        let output = self.0.path().join(output);
        let mut compiler = build_command("cc");
        compiler
            .args([
                "-O2",
                "-Wall",
                "-Werror",
                "-D_GNU_SOURCE",
                &format!("tests/c/{source}"),
                "-o",
            ])
            .arg(&output);
        run_command(
            compiler
                .arg("-L")
                .arg(self.0.path())
                .args(flags.split_whitespace()),
        );
        output
    }

    pub fn directory(&self) -> &Path {
        self.0.path()
    }

    pub fn create_share_container(&self, memory_mib: u64, cores: u64) -> Container<'_> {
        Container::new(
            self,
            &[&Claim::from_limits(&[(
                "GPU-01010101-0101-0101-0101-010101010101".into(),
                memory_mib,
                cores,
            )])],
        )
    }
}

impl Host for StubDriver {
    fn build_command(&self, program: &Path) -> Command {
        let mut command = build_command(program);
        command.env("LD_LIBRARY_PATH", self.0.path());
        command
    }
}
