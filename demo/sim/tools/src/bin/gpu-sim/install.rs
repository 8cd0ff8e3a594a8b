//! Installs the simulated user-space driver in the layouts of the common installers.

use std::{
    env::{consts::ARCH, current_exe},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use gpu_sim::{CONTROL_MINOR, MAJOR, Machine, version_patch};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Layout {
    /// GPU Operator's driver container, which has the only device nodes.
    Operator,
    /// Packages on the host, before any device nodes have been created.
    Host,
    Gke,
    Talos,
}

struct Directories {
    libraries: PathBuf,
    programs: PathBuf,
    firmware: PathBuf,
    nodes: Option<PathBuf>,
}

const PROGRAMS: [&str; 2] = ["nvidia-smi", "nvidia-modprobe"];

impl Layout {
    fn get_directories(self, root: &Path) -> Directories {
        let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
        let (base, libraries, programs, firmware, nodes) = match self {
            Self::Operator => (
                "run/nvidia/driver",
                &*multiarch,
                "usr/bin",
                "lib/firmware",
                Some("run/nvidia/driver/dev"),
            ),
            Self::Host => ("", &*multiarch, "usr/bin", "usr/lib/firmware", None),
            Self::Gke => (
                "home/kubernetes/bin/nvidia",
                "lib64",
                "bin",
                "firmware",
                Some("dev"),
            ),
            Self::Talos => (
                "usr",
                "local/glibc/usr/lib",
                "local/bin",
                "lib/firmware",
                Some("dev"),
            ),
        };
        let base = root.join(base);
        Directories {
            libraries: base.join(libraries),
            programs: base.join(programs),
            firmware: base.join(firmware).join("nvidia"),
            nodes: nodes.map(|nodes| root.join(nodes)),
        }
    }

    pub fn install(self, root: &Path, machine: &Machine) -> anyhow::Result<()> {
        let module = machine
            .module
            .as_ref()
            .context("load the kernel module first")?;
        let version = &module.version;
        let build_directory = current_exe()?.with_file_name("");
        self.uninstall(root)?;
        let Directories {
            libraries,
            programs,
            firmware,
            nodes,
        } = self.get_directories(root);
        for directory in [&libraries, &programs, &firmware.join(version)] {
            fs_err::create_dir_all(directory)?;
        }
        fs_err::write(
            firmware.join(version).join("gsp_ga10x.bin"),
            "simulated firmware\n",
        )?;
        for program in PROGRAMS {
            fs_err::copy(build_directory.join(program), programs.join(program))?;
        }
        if let Some(directory) = nodes.filter(|_| !machine.unguarded) {
            create_device_nodes(&directory, machine)?;
        }
        let nvml = if module.branch() < 510 {
            "libsim_nvml_r470.so"
        } else {
            "libsim_nvml.so"
        };
        for (source, stem) in [("libsim_cuda.so", "libcuda.so"), (nvml, "libnvidia-ml.so")] {
            let mut library = fs_err::read(build_directory.join(source))?;
            ensure!(
                version_patch::apply(&mut library, version),
                "cannot patch version {version} into {source}"
            );
            let temporary_path = libraries.join("library.tmp");
            let name = format!("{stem}.{version}");
            fs_err::write(&temporary_path, library)?;
            fs_err::rename(temporary_path, libraries.join(&name))?;
            fs_err::os::unix::fs::symlink(name, libraries.join(format!("{stem}.1")))?;
        }
        Ok(())
    }

    pub fn uninstall(self, root: &Path) -> anyhow::Result<()> {
        let Directories {
            libraries,
            programs,
            firmware,
            nodes,
        } = self.get_directories(root);
        remove_files_by_prefix(&libraries, &["libnvidia-ml.so", "libcuda.so"])?;
        remove_files_by_prefix(&programs, &PROGRAMS)?;
        nodes
            .map(|nodes| remove_files_by_prefix(&nodes, &["nvidia"]))
            .transpose()?;
        if firmware.exists() {
            fs_err::remove_dir_all(firmware)?;
        }
        Ok(())
    }
}

fn create_device_nodes(directory: &Path, machine: &Machine) -> anyhow::Result<()> {
    let mut nodes = vec![("nvidiactl".into(), MAJOR, CONTROL_MINOR)];
    nodes.extend(
        machine
            .gpus
            .iter()
            .map(|gpu| (format!("nvidia{}", gpu.minor), MAJOR, gpu.minor)),
    );
    if let Some(major) = machine.module.as_ref().and_then(|module| module.uvm_major) {
        nodes.extend([
            ("nvidia-uvm".into(), major, 0),
            ("nvidia-uvm-tools".into(), major, 1),
        ]);
    }
    fs_err::create_dir_all(directory)?;
    for (name, major, minor) in nodes {
        let path = directory.join(name);
        mknodat(
            CWD,
            &path,
            FileType::CharacterDevice,
            Mode::empty(),
            makedev(major, minor),
        )?;
        fs_err::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    }
    Ok(())
}

fn remove_files_by_prefix(directory: &Path, prefixes: &[&str]) -> anyhow::Result<()> {
    for entry in fs_err::read_dir(directory).into_iter().flatten() {
        let entry = entry?;
        let is_match = prefixes
            .iter()
            .any(|prefix| entry.file_name().to_string_lossy().starts_with(prefix));
        if is_match && !entry.file_type()?.is_dir() {
            fs_err::remove_file(entry.path())?;
        }
    }
    Ok(())
}
