//! Fault injection.

use anyhow::{Context, bail};
use gpu_sim::{Condition, ErrorState, Fabric, Gpu, Xid, shared_state::SharedGpuState};

use crate::kernel;

const KINDS: &str = "xid:N, sxid:N, action:N, ecc, remap, remap-failed, lost, drain, unbind, inforom, hang, \
                     fabric:not-started, fabric:in-progress, fabric:failed, clear";
const XID_FALLEN_OFF_BUS: u32 = 79;
const ACTION_RESET: u32 = 1;
const ACTION_REBOOT: u32 = 2;
const ACTION_SYSTEM_REBOOT: u32 = 7;

#[derive(clap::Args)]
#[group(skip)]
pub struct Fault {
    #[arg(help = KINDS)]
    kind: String,
    /// The PID in the Xid's log message.
    #[arg(long)]
    pid: Option<u32>,
    /// The first memory slice of the GPU instance in which the Xid occurs.
    #[arg(long)]
    slot: Option<u32>,
}

impl Fault {
    pub fn inject(&self, gpu: &mut Gpu, index: usize) -> anyhow::Result<()> {
        let (kind, argument) = self.kind.split_once(':').unwrap_or((&self.kind, ""));
        let parse_number = || {
            argument
                .parse::<u32>()
                .with_context(|| format!("{kind} needs a number, as in {kind}:1"))
        };
        match kind {
            "xid" => self.raise_xid(gpu, index, parse_number()?)?,
            "sxid" => kernel::append_kernel_log(&format!(
                "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): {:05}, Fatal, Link {index:02} simulated",
                parse_number()?
            ))?,
            "action" if matches!(parse_number()?, ACTION_REBOOT | ACTION_SYSTEM_REBOOT) => {
                gpu.node_recovery_action = parse_number()?
            }
            "action" => gpu.damage.recovery_action = parse_number()?,
            "ecc" => gpu.damage.uncorrectable_errors += 1,
            "remap" => gpu.damage.is_remap_pending = true,
            "remap-failed" => gpu.damage.has_remap_failed = true,
            "lost" => {
                gpu.condition = Condition::Lost;
                self.raise_xid(gpu, index, XID_FALLEN_OFF_BUS)?;
            }
            "drain" => gpu.condition = Condition::Drained,
            "unbind" => gpu.condition = Condition::Unbound,
            "inforom" => gpu.condition = Condition::CorruptInforom,
            "hang" => gpu.condition = Condition::Hung,
            "fabric" => {
                gpu.fabric = Some(match argument {
                    "not-started" => Fabric::NotStarted,
                    "in-progress" => Fabric::InProgress,
                    "failed" => Fabric::Failed,
                    _ => bail!("unknown fabric state {argument:?}; choose from {KINDS}"),
                });
            }
            "clear" => {
                gpu.condition = Condition::Healthy;
                gpu.damage = ErrorState::default();
                gpu.node_recovery_action = 0;
                gpu.fabric = gpu.fabric.and(Some(Fabric::Registered));
            }
            _ => bail!("unknown fault {kind:?}; choose from {KINDS}"),
        }
        Ok(())
    }

    fn raise_xid(&self, gpu: &mut Gpu, index: usize, number: u32) -> anyhow::Result<()> {
        let find = |slot| {
            gpu.instances
                .iter()
                .find(|instance| instance.start == slot)
                .with_context(|| format!("no GPU instance starts at memory slice {slot}"))
        };
        let instance = self
            .slot
            .map(find)
            .transpose()?
            .map(|instance| instance.id());
        gpu.xids.push(Xid { number, instance });
        gpu.damage.awaits_reset |= matches!(number, 48 | 95 | 119 | 120);
        if matches!(number, 62 | XID_FALLEN_OFF_BUS | 95) {
            gpu.damage.recovery_action = gpu.damage.recovery_action.max(ACTION_RESET);
        }
        // Losing a GPU with a CUDA context fails its UVM channels, so the module requests a node
        // reboot.
        if number == XID_FALLEN_OFF_BUS && has_cuda_context(gpu, index) {
            gpu.node_recovery_action = gpu.node_recovery_action.max(ACTION_REBOOT);
        }
        let instance_label = instance.map_or_default(|id| format!(" GPU-I:{id:02}"));
        let pid = self.pid.map_or("'<unknown>'".into(), |pid| pid.to_string());
        Ok(kernel::append_kernel_log(&format!(
            "NVRM: Xid (PCI:0000:{:02x}:00{instance_label}): {number}, pid={pid}, simulated",
            gpu.bus
        ))?)
    }
}

fn has_cuda_context(gpu: &Gpu, index: usize) -> bool {
    let mut state_indices = gpu
        .instances
        .iter()
        .map(|instance| instance.get_state_index(index))
        .chain([index]);
    state_indices.any(|state_index| {
        SharedGpuState::open(&gpu_sim::get_state_directory(), state_index)
            .is_ok_and(|shared_state| !shared_state.list_processes().is_empty())
    })
}
