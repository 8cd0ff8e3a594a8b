//! NVIDIA's driver packages with the Vulkan, EGL and OpenCL loaders, up to library initialisation.

use std::{env::consts::ARCH, sync::LazyLock};

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::TOOLS_DIRECTORY,
    images::{build_pod_with_image, import_image},
    objects::{build_claim, build_gpu_request},
};
use serde_json::json;

#[test]
fn debian_driver_packages_are_discovered_and_initialised_by_every_loader() {
    LazyLock::force(&TOOLS_DIRECTORY);
    let cluster = Cluster::start("--gpus a30:1");
    let version = cluster.run_shell("tests/debian-driver install");
    // Later drivers have the first file, and some installers name libraries by path.
    cluster.run_shell(&format!(
        "touch /usr/lib/firmware/nvidia/{version}/ucodes_ga10x.bin /usr/lib/{ARCH}-linux-gnu/nvidia/current/nvoptix.bin
         echo /usr/lib/{ARCH}-linux-gnu/nvidia/current/libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd
         gpu-sim load {version}"
    ));
    // NVIDIA's NVML loads in the driver's image, and then finds no real kernel module.
    cluster.wait_for_event("nvmlInit failed: NVIDIA driver is not loaded");

    cluster.run_shell("tests/debian-driver simulate-nvml");
    cluster.wait_for_published_gpus(&[0]);
    import_image(&cluster, "debian");
    cluster.create_objects(&[
        build_claim("job", &[build_gpu_request()]),
        build_pod_with_image("job", "debian", &["job"]),
    ]);
    let mut own_icd = build_pod_with_image("own-icd", "debian", &["job"]);
    own_icd["spec"]["volumes"] = json!([{"name": "icd", "configMap": {"name": "icd"}}]);
    own_icd["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "icd", "mountPath": "/etc/OpenCL/vendors"}]);
    cluster.run_shell("kubectl create configmap icd --from-literal=own.icd=libown.so");
    cluster.create_objects(&[own_icd]);
    assert_eq!(
        cluster.wait_for_output("kubectl exec own-icd -- ls /etc/OpenCL/vendors", "icd"),
        "own.icd"
    );
    cluster.probe_pod("job");
    let run_in_pod =
        |script: &str| cluster.run_shell(&format!("kubectl exec job -- sh -c '{script}' 2>&1"));
    assert_contains(
        &run_in_pod("nvidia-smi --help"),
        "NVIDIA System Management Interface",
    );
    run_in_pod(&format!(
        "ls -L /lib/firmware/nvidia/{version}/gsp_tu10x.bin /lib/firmware/nvidia/{version}/ucodes_ga10x.bin \
         /usr/share/nvidia/nvoptix.bin /usr/lib/xorg/modules/drivers/nvidia_drv.so \
         /usr/lib/xorg/modules/extensions/libglxserver_nvidia.so /usr/local/nvidia/bin/nvidia-smi \
         /usr/lib64/libnvidia-vulkan-producer.so"
    ));
    assert_contains(
        &run_in_pod("cat /etc/nvidia/*.d/*"),
        "\"EGLVisibleDGPUDevices\", 0x1]",
    );

    let trace = run_in_pod("LD_DEBUG=libs loaders");
    let initialised = Vec::from_iter(trace.lines().filter(|line| line.contains("calling init: ")));
    for library in [
        "libGLX_nvidia.so.0",
        "libEGL_nvidia.so.0",
        "libnvidia-opencl.so.1",
    ] {
        assert!(
            initialised.iter().any(|line| line.ends_with(library)),
            "{library} is not in {initialised:#?}"
        );
    }
    run_in_pod(&format!(
        "loaders libcuda.so libnvidia-ptxjitcompiler.so.1 libnvidia-nvvm.so.4 libnvcuvid.so libnvidia-encode.so.1 \
         libnvidia-opticalflow.so libGLX_indirect.so.0 libnvidia-eglcore.so.{version} libnvidia-glvkspirv.so.{version} \
         /usr/lib/{ARCH}-linux-gnu/vdpau/libvdpau_nvidia.so.1 /usr/lib/{ARCH}-linux-gnu/gbm/nvidia-drm_gbm.so"
    ));
}
