//! Checks invariants across the hardware, the CDI specs, the checkpoints and the ResourceClaims. It shares no
//! code with the driver.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use gpu_sim::{Gpu, Machine, mig::get_capability_minor};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kerf_api::parse_quantity;
use kerf_benchmarks::shell::run_shell;
use kerf_tests::cluster::PLUGIN_DIR;
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::Value;

/// Allocation results by claim UID, including those of deleted claims.
type Allocations = HashMap<String, Vec<DeviceRequestAllocationResult>>;

pub struct Checker {
    allocations: Arc<Mutex<Allocations>>,
    comparison_count: Cell<usize>,
}

/// The part of one GPU that a CDI spec gives a container.
#[derive(Debug)]
enum Usage {
    Whole,
    Share { bytes: u64, cores: u64 },
    Partition { start: u32, slots: u32 },
}

struct GpuUsage {
    gpu_index: usize,
    usage: Usage,
}

impl Checker {
    pub fn start(client: &Client) -> Self {
        let allocations = Arc::new(Mutex::new(Allocations::new()));
        let claims = watcher(
            Api::<ResourceClaim>::all(client.clone()),
            Default::default(),
        );
        let shared_allocations = allocations.clone();
        tokio::spawn(
            claims
                .default_backoff()
                .touched_objects()
                .for_each(move |claim| {
                    let allocation = claim.ok().and_then(|claim| {
                        Some((claim.uid()?, claim.status?.allocation?.devices?.results?))
                    });
                    shared_allocations.lock().unwrap().extend(allocation);
                    async {}
                }),
        );
        Self {
            allocations,
            comparison_count: Cell::new(0),
        }
    }

    /// The number of comparisons of a CDI spec with its claim.
    pub fn comparison_count(&self) -> usize {
        self.comparison_count.get()
    }

    pub async fn check_continuously(&self) -> anyhow::Result<()> {
        loop {
            let allocations = self.allocations.clone();
            let compared_count =
                tokio::task::spawn_blocking(move || check_invariants(&allocations)).await??;
            self.comparison_count.update(|count| count + compared_count);
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}

/// Reads the files in `directory`, keyed by name. Skips a file that is deleted concurrently.
fn read_files(directory: &str) -> anyhow::Result<BTreeMap<String, String>> {
    let entries = fs::read_dir(directory)?
        .flatten()
        .filter(|entry| entry.file_name() != "filler");
    Ok(entries
        .filter_map(|entry| {
            Some((
                entry.file_name().into_string().ok()?,
                fs::read_to_string(entry.path()).ok()?,
            ))
        })
        .collect())
}

fn check_invariants(allocations: &Mutex<Allocations>) -> anyhow::Result<usize> {
    // While this lock is held, no driver writes a checkpoint or a CDI spec.
    let lock = fs::File::open(format!("{PLUGIN_DIR}/claims.lock"))?;
    lock.lock()?;
    let gpus = Machine::read()?.gpus;
    let checkpoints = read_files(&format!("{PLUGIN_DIR}/claims"))?;
    let mut usages = BTreeMap::<usize, Vec<_>>::new();
    let mut compared_count = 0;
    for (name, spec) in read_files("/run/cdi")? {
        let Some(uid) = name.strip_circumfix("gpu.kerf.dev-claim_", ".json") else {
            continue;
        };
        ensure!(
            checkpoints.keys().any(|name| name.starts_with(uid)),
            "claim {uid} has a CDI spec but no checkpoint"
        );
        let Some(results) = allocations.lock().unwrap().get(uid).cloned() else {
            continue;
        };
        let spec = serde_json::from_str(&spec)?;
        for result in results
            .iter()
            .filter(|result| result.admin_access != Some(true))
        {
            let GpuUsage { gpu_index, usage } = check_device(result, &spec, &gpus)
                .with_context(|| format!("{} of claim {uid}: {spec}", result.device))?;
            usages
                .entry(gpu_index)
                .or_default()
                .push((usage, uid.to_owned()));
        }
        compared_count += 1;
    }
    for (index, gpu) in gpus.iter().enumerate() {
        let usages = usages.remove(&index).unwrap_or_default();
        ensure!(
            fits_on_gpu(gpu, usages.iter().map(|(usage, _)| usage)),
            "gpu-{index} is overcommitted: {usages:?}"
        );
        ensure!(
            gpu.resets_under_processes == 0,
            "gpu-{index} was reset under a process"
        );
        for instance in &gpu.instances {
            let marker = format!(
                ".gpu-{index}-mig-{}-{}.made",
                instance.profile, instance.start
            );
            ensure!(
                checkpoints.keys().any(|name| name.ends_with(&marker)),
                "a GPU instance lacks its marker {marker}: {checkpoints:#?}"
            );
        }
    }
    Ok(compared_count)
}

fn check_device(
    result: &DeviceRequestAllocationResult,
    spec: &Value,
    gpus: &[Gpu],
) -> anyhow::Result<GpuUsage> {
    let name_fields = Vec::from_iter(result.device.split('-'));
    let index = name_fields[1].parse::<usize>()?;
    let get_consumed_capacity =
        |name| parse_quantity(result.consumed_capacity.as_ref()?.get(name)?);
    let gpu = &gpus[index];
    let cdi_device_name = if name_fields.get(2) == Some(&"mig") {
        result.device.clone()
    } else {
        format!("gpu-{index}")
    };
    let device = spec["devices"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|device| {
            device["name"]
                .as_str()
                .is_some_and(|name| name.ends_with(&cdi_device_name))
        });
    let nodes = device
        .and_then(|device| device["containerEdits"]["deviceNodes"].as_array())
        .context("the CDI spec lacks the device")?;
    let minors = Vec::from_iter(
        nodes
            .iter()
            .filter_map(|node| node["minor"].as_u64())
            .map(|minor| minor as u32),
    );
    ensure!(
        minors[0] == gpu.minor,
        "the CDI spec has the device node of another GPU"
    );
    let usage = match (
        &name_fields[2..],
        get_consumed_capacity("memory").map(|bytes| bytes as u64),
    ) {
        (["mig", .., profile, start], _) => {
            let start = start.parse()?;
            let profile = gpu.profile(profile.parse()?).context("no such profile")?;
            let instance = gpu
                .instances
                .iter()
                .find(|instance| instance.start == start && instance.profile == profile.id);
            // A reload of the kernel module destroys instances before the driver can detect it.
            ensure!(
                instance.is_none_or(
                    |instance| minors[1] == get_capability_minor(gpu.minor, instance.id())
                ),
                "the CDI spec has the capability of another GPU instance"
            );
            Usage::Partition {
                start,
                slots: profile.slots,
            }
        }
        (["share", mib, cores, _], _) => Usage::Share {
            bytes: mib.parse::<u64>()? << 20,
            cores: cores.parse()?,
        },
        ([], Some(bytes)) if bytes < gpu.model().usable_bytes() => Usage::Share {
            bytes,
            cores: get_consumed_capacity("cores").unwrap_or_default() as u64,
        },
        ([], _) => Usage::Whole,
        _ => bail!("unknown device name format"),
    };
    if let Usage::Share { bytes, cores } = usage {
        check_limit(spec, &format!("{} memory={bytes} cores={cores}", gpu.uuid))?;
    }
    ensure!(
        gpu.mig_enabled == matches!(usage, Usage::Partition { .. }),
        "the GPU's MIG mode does not match the device"
    );
    Ok(GpuUsage {
        gpu_index: index,
        usage,
    })
}

fn check_limit(spec: &Value, expected_line: &str) -> anyhow::Result<()> {
    let read_mounted_file = |path_suffix: &str| {
        let mut mounts = spec["containerEdits"]["mounts"]
            .as_array()
            .into_iter()
            .flatten();
        let mount = mounts.find(|mount| {
            mount["containerPath"]
                .as_str()
                .is_some_and(|path| path.ends_with(path_suffix))
        });
        let path = mount
            .and_then(|mount| mount["hostPath"].as_str())
            .with_context(|| format!("{path_suffix} is not mounted"))?;
        fs::read(path).with_context(|| format!("cannot read {path}"))
    };
    ensure!(
        read_mounted_file("/libkerf.so")?.starts_with(b"\x7fELF")
            && !read_mounted_file("/ledger")?.is_empty(),
        "libkerf.so or the usage file is corrupt"
    );
    ensure!(
        read_mounted_file("/etc/ld.so.preload")?.ends_with(b"/libkerf.so\n"),
        "/etc/ld.so.preload omits libkerf.so"
    );
    ensure!(
        String::from_utf8(read_mounted_file("/limits")?)?
            .lines()
            .any(|line| line == expected_line),
        "the limits file lacks {expected_line:?}"
    );
    Ok(())
}

fn fits_on_gpu<'a>(gpu: &Gpu, usages: impl ExactSizeIterator<Item = &'a Usage>) -> bool {
    let count = usages.len();
    let mut used_bytes = 0;
    let mut used_cores = 0;
    let mut used_slices = BTreeSet::new();
    usages.into_iter().all(|usage| match *usage {
        Usage::Whole => count == 1,
        Usage::Partition { start, slots } => {
            (start..start + slots).all(|slice| used_slices.insert(slice))
        }
        Usage::Share { bytes, cores } => {
            used_bytes += bytes;
            used_cores += cores;
            used_bytes <= gpu.model().usable_bytes() && used_cores <= 100
        }
    })
}

/// Fails if any claim's files, objects or GPU instances remain, or if a GPU is not published whole.
pub fn check_no_leaks() -> anyhow::Result<()> {
    let files = run_shell(&format!(
        "find {PLUGIN_DIR}/claims /run/cdi /run/kerf/gpu.kerf.dev/claims -mindepth 1"
    ))?;
    ensure!(files.is_empty(), "files are left: {files}");
    ensure!(
        Machine::read()?
            .gpus
            .iter()
            .all(|gpu| gpu.instances.is_empty() && gpu.is_persistent),
        "a GPU has MIG instances, or persistence mode is off"
    );
    let objects = run_shell("kubectl get pods,resourceclaims -o name")?;
    ensure!(objects.is_empty(), "objects are left: {objects}");
    let published = run_shell(
        "kubectl get resourceslices -o json | jq -r '.items[].spec.devices[]? | select(.taints | not).name'",
    )?;
    ensure!(
        published
            .lines()
            .eq((0..8).map(|index| format!("gpu-{index}"))),
        "expected gpu-0 to gpu-7, but the published devices are {published}"
    );
    let sockets = run_shell(
        "find /var/lib/kubelet/plugins /var/lib/kubelet/plugins_registry -name '*.sock'",
    )?;
    ensure!(
        sockets.lines().count() == 3,
        "there are more than two sockets and a link: {sockets}"
    );
    Ok(())
}
