//! The MIG capabilities in `/proc/driver`, as `nv-caps.c` of NVIDIA's kernel module presents them.

use std::{collections::BTreeMap, fmt::Write, io, path::Path};

use crate::{Condition, Machine, get_state_directory, mig::get_capability_minor};

const CONFIG_MINOR: u32 = 1;
const MONITOR_MINOR: u32 = 2;
const OWNER_READABLE: u32 = 0o400;
const WORLD_READABLE: u32 = 0o444;
/// The module's table of minors has a fixed size, whatever the machine has.
const GPU_COUNT: u32 = 32;
const GPU_INSTANCE_COUNT: u32 = 15;
const COMPUTE_INSTANCE_COUNT: u32 = 8;

/// The text of `nvidia-caps/mig-minors`.
pub fn format_minors() -> String {
    let mut text = format!("config {CONFIG_MINOR}\nmonitor {MONITOR_MINOR}\n");
    for gpu_minor in 0..GPU_COUNT {
        for instance_id in 0..GPU_INSTANCE_COUNT {
            let path = format!("gpu{gpu_minor}/gi{instance_id}");
            let minor = get_capability_minor(gpu_minor, instance_id);
            let _ = writeln!(text, "{path}/access {minor}");
            for compute_id in 0..COMPUTE_INSTANCE_COUNT {
                let _ = writeln!(
                    text,
                    "{path}/ci{compute_id}/access {}",
                    minor + 1 + compute_id
                );
            }
        }
    }
    text
}

/// Makes `nvidia/capabilities` match `machine`: an instance has its files for as long as it exists.
pub(crate) fn synchronize_files(machine: &Machine) -> io::Result<()> {
    let mut root = Directory::default();
    let path = get_state_directory().join("kernel/proc/driver/nvidia/capabilities");
    if machine.module.is_none() {
        return if path.exists() {
            fs_err::remove_dir_all(path)
        } else {
            Ok(())
        };
    }
    let global = root.add_directory("mig".into());
    global.add_capability("config", CONFIG_MINOR, OWNER_READABLE);
    global.add_capability("monitor", MONITOR_MINOR, WORLD_READABLE);
    for gpu in machine
        .gpus
        .iter()
        .filter(|gpu| gpu.condition != Condition::Unbound)
    {
        let instances = root
            .add_directory(format!("gpu{}", gpu.minor))
            .add_directory("mig".into());
        for instance in &gpu.instances {
            let minor = get_capability_minor(gpu.minor, instance.id());
            let gpu_instance = instances.add_directory(format!("gi{}", instance.id()));
            gpu_instance.add_capability("access", minor, WORLD_READABLE);
            if instance.uuid.is_some() {
                gpu_instance.add_directory("ci0".into()).add_capability(
                    "access",
                    minor + 1,
                    WORLD_READABLE,
                );
            }
        }
    }
    root.write_tree(&path)
}

#[derive(Default)]
struct Directory {
    directories: BTreeMap<String, Directory>,
    files: BTreeMap<&'static str, String>,
}

impl Directory {
    fn add_directory(&mut self, name: String) -> &mut Self {
        self.directories.entry(name).or_default()
    }

    fn add_capability(&mut self, name: &'static str, minor: u32, mode: u32) {
        self.files.insert(
            name,
            format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"),
        );
    }

    /// A file's path determines its text, so a file that exists is left alone.
    fn write_tree(&self, path: &Path) -> io::Result<()> {
        fs_err::create_dir_all(path)?;
        for entry in fs_err::read_dir(path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir()
                && !self
                    .directories
                    .contains_key(&*entry.file_name().to_string_lossy())
            {
                fs_err::remove_dir_all(entry.path())?;
            }
        }
        for (name, text) in self
            .files
            .iter()
            .filter(|(name, _)| !path.join(name).exists())
        {
            // The process that changes the machine can be killed at any point.
            let temporary_path = get_state_directory().join("capability.tmp");
            fs_err::write(&temporary_path, text)?;
            fs_err::rename(temporary_path, path.join(name))?;
        }
        self.directories
            .iter()
            .try_for_each(|(name, child)| child.write_tree(&path.join(name)))
    }
}
