//! Lists every GPU with its health and allocated capacity.

use anstyle::AnsiColor;
use anyhow::bail;
use kerf_api::{
    Bytes, GpuIndex, GpuUuid, Percent,
    health::{Health, HealthState, RepairStep},
};
use kerf_planner::{
    allocator::GpuState, cache::GpuAmount, display::SerializedName, nodes::NodeInfo,
};
use serde::Serialize;
use serde_json::json;

use crate::{
    arguments::ListArgs,
    client::{ClusterClient, find_driver_name, warn_of_missing_drivers},
    output::{self, Format, UNKNOWN, colorize, format_optional, render_bar, sanitize},
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    node: String,
    gpu: String,
    uuid: Option<GpuUuid>,
    model: Option<String>,
    mode: Option<&'static str>,
    health: HealthState,
    /// Why the GPU is unhealthy, or why its reconfiguration failed.
    note: String,
    repair: Option<RepairStep>,
    memory_bytes: Option<Amount>,
    cores: Option<Amount>,
    /// For each memory slice: a letter for its partition, `.` if it is free, or `x` if it is out of
    /// service.
    slots: Option<String>,
    partitions: Vec<String>,
    claims: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
struct Amount {
    allocated: u64,
    capacity: u64,
}

pub async fn run(
    cluster: &ClusterClient,
    nodes: &[String],
    list_args: &ListArgs,
    format: Option<Format>,
) -> anyhow::Result<()> {
    output::print_or_watch(list_args.watch, format, async || {
        let cache = cluster
            .load_inventory(list_args.selector.as_deref().unwrap_or_default())
            .await?;
        let node_infos =
            NodeInfo::list_from_cache(&cache, &find_driver_name(cache.classes.values())?);
        let nodes = Vec::from_iter(nodes.iter().map(|name| name.trim_start_matches("node/")));
        if let Some(name) = nodes
            .iter()
            .find(|name| !cache.gpu_nodes.contains_key(**name))
        {
            bail!("Kerf knows no GPUs on a node {name:?}");
        }
        let selected_nodes = node_infos
            .iter()
            .filter(|node_info| nodes.is_empty() || nodes.contains(&&**node_info.name()));
        if let Ok(drivers) = cluster.list_driver_pods().await {
            warn_of_missing_drivers(
                &drivers,
                selected_nodes.clone().map(|node_info| &**node_info.name()),
                "what is shown of them may be out of date",
            );
        }
        let gpus = selected_nodes.flat_map(|node_info| {
            node_info
                .gpu_node
                .status
                .iter()
                .flat_map(|status| &status.health)
                .map(move |gpu| (node_info, gpu))
        });
        let rows = Vec::from_iter(
            gpus.map(|(node_info, (index, health))| build_row(node_info, *index, health)),
        );
        output::render(format, &json!({"items": rows}), |is_wide| {
            let headers = [
                "NODE", "GPU", "MODEL", "MODE", "HEALTH", "MEMORY", "CORES", "MIG", "UUID",
                "CLAIMS", "NOTE",
            ];
            let empty_message = if list_args.selector.is_some() {
                "No node with GPUs has those labels."
            } else {
                "No GPUs found. `kubectl kerf doctor` may say why."
            };
            output::render_table(
                headers,
                rows.iter().map(format_cells).collect(),
                if is_wide { 11 } else { 8 },
                !list_args.no_headers,
                empty_message,
            )
        })
    })
    .await
}

fn build_row(node_info: &NodeInfo, index: GpuIndex, health: &Health) -> Row {
    let repair = node_info
        .gpu_node
        .spec
        .get_repair_spec(index, health)
        .repair
        .filter(|repair| repair.step != RepairStep::Returned);
    let reconfiguration_error = node_info
        .gpu_node
        .status
        .as_ref()
        .and_then(|status| status.gpus.get(&index)?.reconfiguration_error.clone());
    let mut claims = Vec::from_iter(
        node_info
            .list_claimed_devices(index)
            .map(|claimed| claimed.claim.name.to_string()),
    );
    claims.sort();
    claims.dedup();
    let row = Row {
        node: node_info.name().to_string(),
        gpu: index.to_string(),
        uuid: health.uuid.clone(),
        model: health.model.clone(),
        health: health.state,
        repair: repair.as_ref().map(|repair| repair.step),
        note: repair
            .map(|repair| repair.message)
            .or(reconfiguration_error)
            .unwrap_or_else(|| health.describe_state()),
        claims,
        ..Row::default()
    };
    let Some(mut gpu_state) = node_info.get_gpu_state(index).cloned() else {
        return row;
    };
    // Includes the allocations of stranded claims.
    gpu_state.allocations = node_info
        .list_claimed_devices(index)
        .map(|claimed| gpu_state.build_allocation(&claimed.device))
        .collect();
    let GpuAmount {
        memory: Bytes(memory),
        cores: Percent(cores),
    } = gpu_state.sum_allocated();
    let (slots, partitions) = build_mig_layout(&gpu_state)
        .map(|layout| (layout.slots, layout.profiles))
        .unzip();
    Row {
        mode: Some(match () {
            () if gpu_state.rules.excluded == Some(true) => "Excluded",
            () if gpu_state.gpu.is_in_mig_mode() => "MIG",
            () => "Compute",
        }),
        memory_bytes: Some(Amount {
            allocated: memory,
            capacity: gpu_state.rules.get_shareable_memory(&gpu_state.gpu).0,
        }),
        cores: Some(Amount {
            allocated: cores,
            capacity: gpu_state.rules.get_shareable_cores().0,
        }),
        slots,
        partitions: partitions.unwrap_or_default(),
        ..row
    }
}

struct MigLayout {
    /// One character for each memory slice.
    slots: String,
    /// The profile name for each letter in `slots`, starting with `a`.
    profiles: Vec<String>,
}

fn build_mig_layout(gpu_state: &GpuState) -> Option<MigLayout> {
    let mig = gpu_state.gpu.mig.as_ref().filter(|mig| mig.enabled)?;
    let mut placements = Vec::from_iter(
        gpu_state
            .allocations
            .iter()
            .filter_map(|used| used.gpu_device.placement()),
    );
    placements.sort_by_key(|placement| placement.start);
    let faulty = mig.get_combined_slice_mask(
        gpu_state
            .health
            .list_faults_to_repair()
            .filter_map(|fault| fault.partition),
    );
    let get_symbol = |slot| {
        let letter = placements.iter().zip('a'..).find(|(placement, _)| {
            mig.get_slice_mask(**placement)
                .iter_bits()
                .any(|bit| bit == slot)
        });
        letter.map_or(
            if faulty.iter_bits().any(|bit| bit == slot) {
                'x'
            } else {
                '.'
            },
            |(_, letter)| letter,
        )
    };
    let slots = (0..mig
        .get_combined_slice_mask(mig.list_placements())
        .count_memory_slices())
        .map(get_symbol)
        .collect();
    Some(MigLayout {
        slots,
        profiles: placements
            .iter()
            .filter_map(|placement| Some(mig.find_profile(*placement)?.name.clone()))
            .collect(),
    })
}

fn colorize_state(state: HealthState, text: String) -> String {
    match state {
        HealthState::Healthy => colorize(AnsiColor::Green, text),
        HealthState::Quarantined | HealthState::Retired => colorize(AnsiColor::Red, text),
        _ => colorize(AnsiColor::Yellow, text),
    }
}

fn format_cells(row: &Row) -> [String; 11] {
    let gibibytes = |bytes| format!("{:.1}", bytes as f64 / f64::from(1 << 30));
    let step = row
        .repair
        .filter(|step| ![RepairStep::Quarantined, RepairStep::Retired].contains(step));
    let format_text = |text: String| {
        if text.is_empty() {
            UNKNOWN.into()
        } else {
            sanitize(&text)
        }
    };
    [
        row.node.clone(),
        row.gpu.clone(),
        format_optional(
            row.model
                .as_ref()
                .map(|model| sanitize(model.trim_start_matches("NVIDIA "))),
        ),
        format_optional(row.mode),
        colorize_state(
            row.health,
            step.map_or(SerializedName(row.health).to_string(), |step| {
                SerializedName(step).to_string()
            }),
        ),
        format_optional(row.memory_bytes.map(
            |Amount {
                 allocated,
                 capacity,
             }| {
                format!(
                    "{} {}/{}Gi",
                    render_bar(allocated, capacity),
                    gibibytes(allocated),
                    gibibytes(capacity)
                )
            },
        )),
        format_optional(row.cores.map(
            |Amount {
                 allocated,
                 capacity,
             }| { format!("{} {allocated}%", render_bar(allocated, capacity)) },
        )),
        format_optional(
            row.slots.as_ref().map(|slots| {
                sanitize(format!("[{slots}] {}", row.partitions.join(" ")).trim_end())
            }),
        ),
        format_optional(row.uuid.as_ref()),
        format_text(row.claims.join(",")),
        format_text(row.note.clone()),
    ]
}
