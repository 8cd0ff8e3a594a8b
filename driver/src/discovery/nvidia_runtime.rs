//! Detects an NVIDIA container runtime that injects GPUs without a claim.
//!
//! Containers with a claim are unaffected: their CDI spec sets `NVIDIA_VISIBLE_DEVICES=void`.

use crate::host_fs::HostFs;

const CONFIGS: [&str; 2] = [
    "/etc/nvidia-container-runtime/config.toml",
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml", // GPU Operator
];
const SETTING: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";

pub fn find_bypass_warning(host: &HostFs) -> Option<String> {
    let config = CONFIGS.into_iter().find(|path| {
        host.read(path)
            .is_ok_and(|text| accepts_unprivileged_variable(&text))
    })?;
    Some(format!(
        "the NVIDIA container runtime gives any pod that it runs the GPUs named in NVIDIA_VISIBLE_DEVICES, \
         without a claim; set {SETTING} = false in {config}"
    ))
}

fn accepts_unprivileged_variable(config: &str) -> bool {
    config
        .parse::<toml::Table>()
        .ok()
        .and_then(|table| table.get(SETTING)?.as_bool())
        .unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variable_is_accepted_unless_explicitly_disabled() {
        assert!(accepts_unprivileged_variable(&format!(
            "#{SETTING} = false\n[nvidia-container-cli]\n"
        )));
        assert!(!accepts_unprivileged_variable(&format!(
            "{SETTING} = false\n[nvidia-container-cli]\n"
        )));
    }
}
