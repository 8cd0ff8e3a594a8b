//! Prints the devices and the CDI spec that the driver would produce on this machine.

use kerf_api::{
    GpuDevice,
    crd::Rules,
    resource_slice::{Features, build_device},
};
use serde_json::json;

use crate::{
    config::{DEFAULT_DRIVER_NAME, DiscoveryConfig},
    discovery::{Discovery, GpuIndexStore},
    prepare::build_sample_spec,
};

#[tokio::main(flavor = "current_thread")]
pub async fn run(discovery: &DiscoveryConfig) -> anyhow::Result<()> {
    let inventory = Discovery::new(discovery, GpuIndexStore::default())
        .discover_once()
        .await?;
    let whole = |(index, gpu): (&_, &_)| {
        build_device(
            *index,
            gpu,
            GpuDevice::Whole,
            &Rules::default(),
            Features::default(),
        )
    };
    let hook = std::env::current_exe()?.with_file_name(kerf_cdi_hook::PROGRAM_NAME);
    let report = json!({
        "devices": Vec::from_iter(inventory.gpus.iter().filter_map(whole)),
        "mig": Vec::from_iter(inventory.gpus.values().map(|gpu| &gpu.mig)),
        "withheld": Vec::from_iter(inventory.unavailable_gpus.values()),
        "spec": build_sample_spec(&DEFAULT_DRIVER_NAME.parse()?, &hook, &inventory)?,
    });
    println!("{report:#}");
    Ok(())
}
