//! Closes the `NVIDIA_VISIBLE_DEVICES` bypass: NVIDIA's container runtime injects the GPUs that it
//! names, without a claim.

use kerf_planner::json_edit::{extend_array, list_containers, list_containers_mut};
use serde_json::{Value, json};

pub const VISIBLE_DEVICES_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// `void` disables the runtime. `none` injects the driver's files but no GPU.
pub const NO_GPU_VALUES: [&str; 2] = ["void", "none"];

fn find_variable(container: &Value) -> Option<&Value> {
    container["env"]
        .as_array()?
        .iter()
        .rfind(|variable| variable["name"] == VISIBLE_DEVICES_VARIABLE)
}

/// `override_unset` also covers containers whose image or `envFrom` might set the variable.
/// Returns warnings.
pub fn override_visible_devices(pod: &mut Value, override_unset: bool) -> Vec<String> {
    let mut warnings = Vec::new();
    for container in list_containers_mut(pod) {
        // A privileged container has every device anyway. For one with plugin resources, a device
        // plugin may set the variable.
        let has_plugin_resources =
            container["resources"]["limits"]
                .as_object()
                .is_some_and(|limits| {
                    limits.iter().any(|(name, amount)| {
                        (name.starts_with("nvidia.com/") || name.contains("gpu")) && amount != "0"
                    })
                });
        if container["securityContext"]["privileged"] == true
            || has_plugin_resources && find_variable(container).is_none()
        {
            continue;
        }
        match find_variable(container) {
            Some(variable)
                if NO_GPU_VALUES
                    .iter()
                    .any(|value| variable["value"] == *value) => {}
            Some(_) => {
                warnings.push(format!("container {}: {VISIBLE_DEVICES_VARIABLE} is now void; to get a particular GPU, claim it by its UUID or index", container["name"]));
                set_variable_to_void(container);
            }
            None if override_unset => extend_array(
                &mut container["env"],
                vec![json!({"name": VISIBLE_DEVICES_VARIABLE, "value": NO_GPU_VALUES[0]})],
            ),
            None => {}
        }
    }
    warnings
}

fn set_variable_to_void(container: &mut Value) {
    let variables = container["env"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|variable| variable["name"] == VISIBLE_DEVICES_VARIABLE);
    variables.for_each(|variable| {
        *variable = json!({"name": VISIBLE_DEVICES_VARIABLE, "value": NO_GPU_VALUES[0]})
    });
}

/// A pod's environment is immutable, so a reapplied manifest must get the same override as `old`.
pub fn reapply_visible_devices_override(pod: &mut Value, old: &Value) {
    for (container, old_container) in list_containers_mut(pod).zip(list_containers(old)) {
        if find_variable(old_container)
            .is_some_and(|variable| variable["value"] == NO_GPU_VALUES[0])
            && find_variable(container).is_some()
        {
            set_variable_to_void(container);
        }
    }
}
