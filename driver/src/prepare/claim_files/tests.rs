//! Applies the generated specs with the CDI project's own library.

use container_device_interface::{cache::new_cache, spec_dirs::with_spec_dirs};
use kerf_api::GpuIndex;
use oci_spec::runtime::Spec;
use tempfile::TempDir;

use super::*;
use crate::{
    checkpoint::Access,
    fixtures::{build_checkpoint, build_inventory, build_share},
    host_fs::HostFs,
    prepare::{
        container_device::resolve_devices, driver_edits::build_hook_config,
        installed_binary::InstalledBinary, limiter::Library,
    },
};

struct Container {
    oci: Spec,
    _files: TempDir,
}

impl Container {
    /// Builds a container that uses the listed GPU indices of each claim.
    fn from_claims(claims: &[(&ClaimCheckpoint, &[u32])]) -> Self {
        let files = tempfile::tempdir().unwrap();
        let driver = "gpu.kerf.dev".parse().unwrap();
        let specs = files.path().join("cdi");
        // Like a shared library, this test is a position-independent ELF file.
        let source = std::env::current_exe().unwrap();
        let copy = files.path().join("libkerf.so");
        let limiter = Limiter {
            host: HostFs::new(files.path()),
            library: Library::Kerf(InstalledBinary::new(source, copy)),
        };
        let claim_files =
            ClaimFiles::open(&driver, limiter, Path::new("/hook"), &specs, files.path()).unwrap();
        let inventory = build_inventory();
        let mut ids = Vec::new();
        for (checkpoint, gpus) in claims {
            claim_files
                .write(
                    checkpoint,
                    &resolve_devices(checkpoint, &inventory).unwrap(),
                    &inventory,
                )
                .unwrap();
            ids.extend(gpus.iter().map(|gpu| {
                cdi::format_device_id(&driver, &checkpoint.claim.uid, &GpuIndex(*gpu).to_string())
            }));
        }
        let cache = new_cache(vec![with_spec_dirs(&[specs.to_str().unwrap()])]);
        let mut cache = cache.lock().unwrap();
        cache.refresh().unwrap();
        let mut oci = Spec::default();
        oci.process_mut()
            .as_mut()
            .unwrap()
            .set_env(Some(vec!["NVIDIA_VISIBLE_DEVICES=all".into()]));
        cache.inject_devices(Some(&mut oci), ids).unwrap();
        Self { oci, _files: files }
    }

    fn list_variables(&self, prefix: &str) -> Vec<&str> {
        let env = self.oci.process().as_ref().unwrap().env().iter().flatten();
        env.filter_map(|variable| variable.strip_prefix(prefix))
            .collect()
    }

    fn list_device_nodes(&self) -> Vec<String> {
        let devices = self
            .oci
            .linux()
            .as_ref()
            .unwrap()
            .devices()
            .iter()
            .flatten();
        devices
            .map(|node| {
                format!(
                    "{} {}:{}",
                    node.path().display(),
                    node.major(),
                    node.minor()
                )
            })
            .collect()
    }

    fn find_mount_source(&self, path: &str) -> Option<&Path> {
        let mount = self
            .oci
            .mounts()
            .iter()
            .flatten()
            .find(|mount| mount.destination() == Path::new(path))?;
        assert!(
            mount
                .options()
                .iter()
                .flatten()
                .any(|option| option == "ro"),
            "{path} is writable"
        );
        mount.source().as_deref()
    }

    fn get_hook(&self) -> &oci_spec::runtime::Hook {
        &self
            .oci
            .hooks()
            .as_ref()
            .unwrap()
            .create_container()
            .as_ref()
            .unwrap()[0]
    }

    fn get_hook_config(&self) -> kerf_cdi_hook::Config {
        serde_json::from_str(&self.get_hook().args().as_ref().unwrap()[1]).unwrap()
    }

    fn read_limits(&self, claim: &str) -> Option<String> {
        self.find_mount_source(&format!("/usr/lib/kerf/claims/{claim}/limits"))
            .map(|file| fs_err::read_to_string(file).unwrap())
    }
}

#[test]
fn a_container_gets_its_gpu_the_driver_and_no_other_gpu() {
    let container = Container::from_claims(&[(
        &build_checkpoint("a", [(1, Access::Exclusive), (2, Access::Exclusive)]),
        &[1],
    )]);
    assert_eq!(
        container.list_device_nodes(),
        ["/dev/nvidiactl 195:255", "/dev/nvidia6 195:6"]
    );
    assert_eq!(
        container.list_variables("NVIDIA_VISIBLE_DEVICES=").last(),
        Some(&"void")
    );
    for (path, source) in [
        ("/usr/lib64/libcuda.so.1", "/driver/libcuda.so.1"),
        ("/usr/lib64/libcuda.so", "/driver/libcuda.so.1"),
        ("/usr/bin/nvidia-smi", "/driver/nvidia-smi"),
        ("/lib/firmware/nvidia/1/gsp.bin", "/driver/nvidia/1/gsp.bin"),
    ] {
        assert_eq!(container.find_mount_source(path), Some(Path::new(source)));
    }
}

#[test]
fn the_hook_gets_its_own_environment_and_hides_gpus_unless_the_claim_is_for_admin_access() {
    for (access, expected) in [(Access::Exclusive, true), (Access::Admin, false)] {
        let container = Container::from_claims(&[(&build_checkpoint("a", [(1, access)]), &[1])]);
        assert_eq!(container.get_hook().env(), &Some(vec!["LANG=C".into()]));
        assert_eq!(container.get_hook_config().hides_other_gpus, expected);
    }
}

#[test]
fn forward_compatibility_is_off_for_consumer_gpus() {
    let checkpoint = build_checkpoint("a", [(0, Access::Exclusive)]);
    for (brand, expected) in [
        ("Nvidia", true),
        ("Tesla", true),
        ("GeForceRTX", false),
        ("Titan", false),
    ] {
        let mut inventory = build_inventory();
        inventory.gpus.get_mut(&GpuIndex(0)).unwrap().brand = brand.into();
        let config = build_hook_config(
            &checkpoint,
            &resolve_devices(&checkpoint, &inventory).unwrap(),
            &inventory,
            None,
        );
        assert_eq!(config.supports_forward_compatibility, expected, "{brand}");
    }
}

#[test]
fn the_device_cgroup_can_be_rebuilt_from_the_oci_spec_alone() {
    let container =
        Container::from_claims(&[(&build_checkpoint("a", [(1, Access::Exclusive)]), &[1])]);
    let rules = container
        .oci
        .linux()
        .as_ref()
        .unwrap()
        .resources()
        .as_ref()
        .unwrap()
        .devices()
        .iter()
        .flatten();
    let allowed: Vec<_> = rules
        .filter(|rule| rule.allow())
        .map(|rule| (rule.major(), rule.minor()))
        .collect();
    assert_eq!(allowed, [(Some(195), Some(255)), (Some(195), Some(6))]);
}

#[test]
fn whole_gpu_has_no_limit_for_any_access_kind() {
    for access in [
        Access::Exclusive,
        Access::Admin,
        build_share(24 << 10, 0),
        build_share(24 << 10, 100),
    ] {
        let container = Container::from_claims(&[(&build_checkpoint("a", [(0, access)]), &[0])]);
        assert_eq!(
            (
                container.list_variables("CUDA_DEVICE_"),
                container.read_limits("a")
            ),
            (vec![], None),
            "{access:?}"
        );
        assert_eq!(container.find_mount_source("/etc/ld.so.preload"), None);
    }
}

#[test]
fn admin_access_tolerates_a_missing_gpu() {
    let container = Container::from_claims(&[(
        &build_checkpoint("a", [(0, Access::Admin), (5, Access::Admin)]),
        &[0, 5],
    )]);
    assert_eq!(
        (
            container.list_device_nodes().len(),
            container.list_variables("KERF_MISSING_GPU=")
        ),
        (2, vec!["gpu-5"])
    );
}

#[test]
fn a_share_gets_the_limiter_preloaded() {
    let container =
        Container::from_claims(&[(&build_checkpoint("a", [(0, build_share(1, 0))]), &[0])]);
    let list =
        fs_err::read_to_string(container.find_mount_source("/etc/ld.so.preload").unwrap()).unwrap();
    assert!(
        container
            .find_mount_source(list.trim_end())
            .unwrap()
            .is_file()
    );
    assert_eq!(
        container.get_hook_config().limiter,
        Some(list.trim_end().into())
    );
}

#[test]
fn limits_are_numbered_in_pci_order() {
    let container = Container::from_claims(&[(
        &build_checkpoint(
            "a",
            [(0, build_share(3000, 30)), (1, build_share(24 << 10, 5))],
        ),
        &[1, 0],
    )]);
    assert_eq!(
        container.list_variables("CUDA_DEVICE_MEMORY_LIMIT_"),
        ["0=24576m", "1=3000m"]
    );
    assert_eq!(
        container.list_variables("CUDA_DEVICE_SM_LIMIT_"),
        ["0=5", "1=30"]
    );
}

#[test]
fn shares_of_one_gpu_add_up() {
    for (second_cores, sum) in [(20, "cores=50"), (0, "cores=0")] {
        let container = Container::from_claims(&[(
            &build_checkpoint(
                "a",
                [(0, build_share(1, 30)), (0, build_share(2, second_cores))],
            ),
            &[0],
        )]);
        assert_eq!(
            container.read_limits("a").unwrap(),
            format!("GPU-0 memory={} {sum}\n", 3 << 20)
        );
    }
}

#[test]
fn a_container_that_takes_one_request_gets_that_requests_limit() {
    let mut claim = build_checkpoint(
        "a",
        [(0, build_share(1000, 10)), (1, build_share(2000, 20))],
    );
    claim.devices[0].request = "other".into();
    assert_eq!(
        Container::from_claims(&[(&claim, &[0])]).list_variables("CUDA_DEVICE_MEMORY_LIMIT"),
        ["_1=1000m", "=1000m"]
    );
}

#[test]
fn several_claims_in_one_container_each_keep_their_limits() {
    let container = Container::from_claims(&[
        (&build_checkpoint("a", [(0, build_share(1, 10))]), &[0]),
        (&build_checkpoint("b", [(1, build_share(2, 20))]), &[1]),
    ]);
    assert_eq!(
        container.read_limits("a").unwrap(),
        "GPU-0 memory=1048576 cores=10\n"
    );
    assert_eq!(
        container.read_limits("b").unwrap(),
        "GPU-1 memory=2097152 cores=20\n"
    );
}
