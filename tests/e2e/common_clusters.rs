//! The scenarios that share a cluster. The last one of each list leaves its cluster unusable.

use kerf_tests::{scenarios, shared_cluster::run_scenarios};

use super::{
    allocation, checkpoints, controller, driver_layouts, lifecycle, local_cluster, publishing,
    shares, webhook,
};

#[test]
fn scenarios_on_one_gpu_pass() {
    let scenarios = scenarios![
        driver_layouts::pod_gets_device_nodes_that_exist_only_in_operator_container,
        local_cluster::exec_forwards_stdin_and_status_and_invalid_options_keep_cluster,
        publishing::driver_cannot_write_claims_or_slices_of_other_nodes,
        allocation::restricted_pod_can_use_gpu,
        allocation::prepare_rejects_placeholder_selected_by_unfiltered_class,
        shares::memory_limit_applies_to_every_process_of_a_claim,
        driver_layouts::driver_reports_each_missing_prerequisite,
        lifecycle::unprepare_succeeds_without_api_server_after_driver_restart,
    ];
    run_scenarios("--gpus t4:1", &scenarios);
}

#[test]
fn scenarios_on_two_gpus_pass() {
    let scenarios = scenarios![
        publishing::unchanged_slices_are_not_rewritten,
        allocation::limits_match_allocation_and_sum_per_gpu,
        checkpoints::reallocated_claim_gets_new_gpu,
        lifecycle::restarted_kubelet_registers_running_driver,
        publishing::deleted_or_edited_slice_is_restored,
        checkpoints::corrupt_and_missing_checkpoints_are_rebuilt,
        shares::corrupt_limiter_is_replaced_or_prepare_fails,
    ];
    run_scenarios("--gpus h100:2", &scenarios);
}

#[test]
fn scenarios_without_feature_gates_pass() {
    let scenarios = scenarios![
        checkpoints::prepare_rejects_gpu_in_use_and_names_its_claim,
        controller::allocation_of_unpublished_device_is_rejected_and_retried,
        controller::duplicate_allocation_is_rejected_and_retried,
        webhook::rewritten_manifests_can_be_reapplied,
        webhook::webhook_fails_closed_only_for_capacity_requests,
    ];
    run_scenarios("--gpus h100:1 --gates none", &scenarios);
}
