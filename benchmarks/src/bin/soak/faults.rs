//! The faults that the soak test injects.

use fastrand::Rng;
use kerf_benchmarks::shell::run_shell;
use kerf_tests::cluster::{PLUGIN_DIR, build_pid_query};

use crate::disks;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillDriver,
    KillController,
    KillKubelet,
    KillApiServer,
    FatalXid,
    GpuOutage,
    FullDisk,
    TruncatedCheckpoints,
    Upgrade,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::KillDriver,
        Self::KillController,
        Self::KillKubelet,
        Self::KillApiServer,
        Self::FatalXid,
        Self::GpuOutage,
        Self::FullDisk,
        Self::TruncatedCheckpoints,
        Self::Upgrade,
    ];

    pub fn inject(self, rng: &mut Rng) -> anyhow::Result<()> {
        let build_kill_script = |program| {
            format!(
                "until kill -KILL $({}); do sleep 0.1; done",
                build_pid_query(program)
            )
        };
        let gpu = rng.u8(..8);
        let mut choose_word = |words: &str| {
            rng.choice(Vec::from_iter(words.split(' ')))
                .unwrap_or_default()
                .to_owned()
        };
        let script = match self {
            Self::KillDriver => build_kill_script("driver"),
            Self::KillController => build_kill_script("controller"),
            Self::KillKubelet => "demo/lib/node restart kubelet".into(),
            Self::KillApiServer => "demo/lib/node restart kube-apiserver".into(),
            Self::FatalXid => format!(
                "gpu-sim fault {gpu} {}",
                choose_word("xid:119 xid:48 xid:95")
            ),
            Self::GpuOutage => {
                format!(
                    "gpu-sim fault {gpu} {}; sleep 3; gpu-sim fault {gpu} clear",
                    choose_word("lost hang drain unbind remap")
                )
            }
            Self::FullDisk => {
                format!(
                    "for _ in {{1..40}}; do cat /dev/zero >>{0}/filler || sleep 0.05; done; rm {0}/filler",
                    choose_word(&disks::list_directories())
                )
            }
            // The driver rereads the checkpoints only at startup.
            Self::TruncatedCheckpoints => {
                format!(
                    "truncate --no-create --size={} {PLUGIN_DIR}/claims/*.json; {}",
                    choose_word("0 90"),
                    build_kill_script("driver")
                )
            }
            Self::Upgrade => {
                let release = rng.u32(..);
                let values = format!(
                    "driver.podAnnotations.release=r{release},controller.podAnnotations.release=r{release}"
                );
                format!(
                    "helm upgrade kerf deploy/helm/kerf -n kerf-system --reuse-values --set {values}"
                )
            }
        };
        run_shell(&script).map(drop)
    }
}
