//! Runs commands, and locates the binaries and tools that they need.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Kerf is built with the tests' profile, so `cargo test --release` tests release binaries.
const PROFILE: &str = if cfg!(debug_assertions) {
    "dev"
} else {
    "release"
};

/// Builds a command that runs `program` in the repository's root.
pub fn build_command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command
        .current_dir(get_repository_root())
        .env("KERF_PROFILE", PROFILE);
    // Cargo sets these variables for a test. A nested cargo that inherited them would rebuild everything.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_")
            || name.starts_with("CARGO_MANIFEST_")
            || name == "LD_LIBRARY_PATH"
        {
            command.env_remove(name);
        }
    }
    command
}

/// The directory of Kerf's binaries. The first access builds them.
pub static BINARY_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = r#"source demo/lib/common.sh; build_kerf; echo "$binaries""#;
    get_repository_root().join(run_command(build_command("bash").args(["-c", script])))
});

pub static LIMITER_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    BINARY_DIRECTORY
        .with_file_name("preload")
        .join(kerf_limiter_format::LIBRARY_FILE)
});

/// The directory of downloaded programs, NVIDIA's real driver files, and other C libraries.
pub static TOOLS_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    run_command(build_command(get_repository_root().join("demo/lib/tools")).arg("--for-tests"))
        .into()
});

/// Runs `command` with `stdin`. Returns the trimmed stdout, or on failure stdout, stderr and the exit status.
pub fn try_run_command(command: &mut Command, stdin: &str) -> Result<String, String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(stdin.as_bytes());
    let output = child.wait_with_output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(format!("{stdout}\n{stderr}\n{}", output.status))
    }
}

#[track_caller]
pub fn run_command(command: &mut Command) -> String {
    match try_run_command(command, "") {
        Ok(output) => output,
        Err(error) => panic!(
            "{:?} {:?} failed: {error}",
            command.get_program(),
            command.get_args()
        ),
    }
}
