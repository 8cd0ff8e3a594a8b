//! Typical workload images, built by `tests/import-image`.

use std::{fs, sync::LazyLock};

use gpu_sim::version_patch;
use kerf_fixtures::elf::build_compat_note;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    command::{BINARY_DIRECTORY, TOOLS_DIRECTORY, build_command, run_command},
    objects,
};

/// The version of the forward compatibility library in the image `debian`. It supports branches 535 and 570.
pub const COMPAT_VERSION: &str = "570.124.06";

pub fn import_image(cluster: &Cluster, kind: &str) {
    LazyLock::force(&TOOLS_DIRECTORY);
    let directory = tempfile::tempdir().unwrap();
    let library_path = directory
        .path()
        .join(format!("libcuda.so.{COMPAT_VERSION}"));
    let mut library = fs::read(BINARY_DIRECTORY.join("libsim_cuda.so")).unwrap();
    assert!(version_patch::apply(
        &mut library,
        &format!("{COMPAT_VERSION}{}", version_patch::COMPAT_SUFFIX)
    ));
    fs::write(&library_path, library).unwrap();
    fs::write(
        directory.path().join("note"),
        build_compat_note(&[535, 570]),
    )
    .unwrap();
    let section = ".note.cuda.fwd_compatibility";
    let mut objcopy = build_command("objcopy");
    objcopy.current_dir(&directory).arg(&library_path);
    run_command(objcopy.arg(format!("--add-section={section}=note")));
    run_command(
        build_command("objcopy")
            .arg(&library_path)
            .arg(format!("--set-section-alignment={section}=4")),
    );
    cluster.run_shell(&format!(
        "tests/import-image {kind} {}",
        library_path.display()
    ));
}

/// Like [`objects::build_pod`], with the image of this kind.
pub fn build_pod_with_image(name: &str, kind: &str, claims: &[&str]) -> Value {
    let mut pod = objects::build_pod(name, claims);
    pod["spec"]["containers"][0]["image"] = format!("kerf.local/{kind}:dev").into();
    pod
}
