//! A GPU's module ID on its HGX baseboard, by which Fabric Manager identifies it.

use sim_nvml_r470::{exports, session::*};

const BASEBOARD_MODELS: [&str; 6] = ["v100", "a100-40gb", "a100-80gb", "h100", "h200", "b200"];

exports! {
    fn nvmlDeviceGetModuleId(call, device: Handle, module_id: Output<u32>) {
        let is_on_baseboard = BASEBOARD_MODELS.contains(&call.get_gpu(device)?.model().key);
        // Modules are numbered from 1. Other models return 0.
        module_id.set(if is_on_baseboard { device.gpu_index() as u32 + 1 } else { 0 })
    }
}
