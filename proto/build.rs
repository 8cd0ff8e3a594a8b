fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=kubelet");
    let services = protox::compile(
        [
            "dra.proto",
            "health_v1.proto",
            "health_v1alpha1.proto",
            "registration.proto",
            "runtime.proto",
        ],
        ["kubelet"],
    )?;
    Ok(tonic_prost_build::configure().compile_fds(services)?)
}
