//! The simulated files of /proc and /sys, which the node bind-mounts over the real ones.

use std::{
    io::{self, Write},
    path::Path,
};

use gpu_sim::{Condition, Gpu, MAJOR, Machine, Module};

/// Writes only what differs, so that a reader never sees a GPU disappear briefly.
pub fn write_kernel_files(machine: &Machine) -> io::Result<()> {
    let root = gpu_sim::get_state_directory().join("kernel");
    for directory in [
        "proc/driver",
        "sys/module",
        "sys/devices",
        "sys/bus/pci/devices",
    ] {
        fs_err::create_dir_all(root.join(directory))?;
    }
    for gpu in &machine.gpus {
        write_pci_device(&root.join("sys"), gpu)?;
    }
    let sys = root.join("sys/module/nvidia");
    let proc = root.join("proc/driver/nvidia");
    let Some(module) = &machine.module else {
        return remove_directory(&sys)
            .and(remove_directory(&proc))
            .and(write_proc_devices(&root, None));
    };
    let is_reloaded =
        fs_err::read_to_string(root.join("loads")).ok() != Some(machine.loads.to_string());
    if is_reloaded && sys.exists() {
        // The old file is kept, so that the new one gets another inode number, as it does in sysfs.
        fs_err::rename(
            sys.join("version"),
            root.join(format!("version-before-load-{}", machine.loads)),
        )?;
    }
    write_proc_devices(&root, Some(module))?;
    for gpu in &machine.gpus {
        let directory = proc.join("gpus").join(gpu.address());
        if gpu.condition == Condition::Unbound {
            remove_directory(&directory)?;
        } else {
            let name = gpu.model().name;
            let Gpu { uuid, minor, .. } = gpu;
            let address = gpu.address();
            let text = format!(
                "Model: \t\t {name}\nGPU UUID: \t {uuid}\nBus Location: \t {address}\nDevice Minor: \t {minor}\n"
            );
            write_if_changed(&directory.join("information"), &text)?;
        }
    }
    let version = &module.version;
    let arch = std::env::consts::ARCH;
    write_if_changed(
        &proc.join("version"),
        &format!("NVRM version: NVIDIA UNIX {arch} Kernel Module  {version}  (simulated)\n"),
    )?;
    write_if_changed(
        &proc.join("params"),
        "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n",
    )?;
    write_if_changed(
        &root.join("proc/driver/nvidia-caps/mig-minors"),
        &gpu_sim::capabilities::format_minors(),
    )?;
    write_if_changed(&sys.join("version"), &format!("{version}\n"))?;
    write_if_changed(&root.join("loads"), &machine.loads.to_string())
}

/// Adds a record to the node's /dev/kmsg.
pub fn append_kernel_log(message: &str) -> io::Result<()> {
    let path = gpu_sim::get_state_directory().join("kernel/kmsg");
    let mut file = fs_err::File::options()
        .append(true)
        .create(true)
        .open(&path)?;
    let sequence = fs_err::read_to_string(path)?.lines().count();
    file.write_all(format!("4,{sequence},0,-;{message}\n").as_bytes())
}

/// Two GPUs share each root complex, each behind a bridge.
fn write_pci_device(sys: &Path, gpu: &Gpu) -> io::Result<()> {
    let root_bus = gpu.bus & !7;
    let path = format!(
        "devices/pci0000:{root_bus:02x}/0000:{root_bus:02x}:{:02x}.0/{}",
        gpu.bus & 7,
        gpu.address()
    );
    let attributes = [
        ("vendor", "0x10de".into()),
        ("device", format!("{:#06x}", gpu.model().pci_device)),
        ("class", "0x030200".into()),
        ("numa_node", gpu.numa_node.to_string()),
    ];
    for (name, value) in attributes {
        write_if_changed(&sys.join(&path).join(name), &format!("{value}\n"))?;
    }
    let driver = (gpu.condition != Condition::Unbound)
        .then_some("../../../../bus/pci/drivers/nvidia".into());
    update_symlink(&sys.join(&path).join("driver"), driver)?;
    update_symlink(
        &sys.join("bus/pci/devices").join(gpu.address()),
        Some(format!("../../../{path}")),
    )
}

fn update_symlink(path: &Path, target: Option<String>) -> io::Result<()> {
    match (target, path.is_symlink()) {
        (Some(target), false) => fs_err::os::unix::fs::symlink(target, path),
        (None, true) => fs_err::remove_file(path),
        _ => Ok(()),
    }
}

/// Writes in place, because a rename would not affect the bind mount.
fn write_proc_devices(root: &Path, module: Option<&Module>) -> io::Result<()> {
    let mut lines = vec!["Character devices:".into(), "  1 mem".into()];
    if let Some(module) = module {
        lines.extend(["nvidia", "nvidiactl"].map(|name| format!("{MAJOR} {name}")));
        lines.push(format!("{} nvidia-caps", module.get_capabilities_major()));
        lines.extend(module.uvm_major.map(|major| format!("{major} nvidia-uvm")));
    }
    let text = format!("{}\n\nBlock devices:\n259 blkext\n", lines.join("\n"));
    let mut file = fs_err::File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(root.join("proc/devices"))?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}

fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs_err::read_to_string(path).is_ok_and(|current_text| current_text == text) {
        return Ok(());
    }
    path.parent().map(fs_err::create_dir_all).transpose()?;
    fs_err::write(path.with_extension("tmp"), text)?;
    fs_err::rename(path.with_extension("tmp"), path)
}

fn remove_directory(directory: &Path) -> io::Result<()> {
    if directory.exists() {
        fs_err::remove_dir_all(directory)
    } else {
        Ok(())
    }
}
