//! The accuracy of the compute limit, measured by simulated GPUs that do not enforce it.

use std::sync::{Mutex, PoisonError};

use kerf_tests::compute_limit::{
    Tenant, build_multi_tenant_cases, build_single_tenant_cases, build_tenant, measure_gpu_time,
};

#[track_caller]
fn assert_within_three_points(gpus: &[(&str, Vec<Tenant>)]) {
    static TEST_LOCK: Mutex<()> = Mutex::new(());
    let _guard = TEST_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let results = gpus.iter().zip(measure_gpu_time(gpus));
    let exceeds_tolerance = |tenants: &[Tenant], percentages: &[f64]| {
        tenants
            .iter()
            .zip(percentages)
            .any(|(tenant, percent)| (percent - tenant.cores as f64).abs() > 3.0)
    };
    let failures = results
        .filter(|((_, tenants), percentages)| exceeds_tolerance(tenants, percentages))
        .map(|result| format!("{result:?}\n"));
    assert_eq!(failures.collect::<String>(), "");
}

#[test]
fn limit_holds_for_a_single_tenant_at_every_kernel_duration() {
    assert_within_three_points(&build_single_tenant_cases());
}

#[test]
fn tenants_with_equal_kernel_durations_each_reach_their_limit() {
    assert_within_three_points(&build_multi_tenant_cases(0));
}

#[test]
fn tenants_with_different_kernel_durations_each_reach_their_limit() {
    assert_within_three_points(&build_multi_tenant_cases(1));
}

#[test]
fn limit_is_independent_of_gpu_model_launch_api_and_process_count() {
    let model_cases = ["t4", "a100-40gb", "h100", "rtx-pro"].map(|model| {
        (
            model,
            vec![build_tenant(30, "1ms"), build_tenant(70, "1ms")],
        )
    });
    let launch_apis = ["plain", "extended", "cooperative", "graph"];
    let launch_cases = launch_apis.map(|api| {
        (
            "h100",
            vec![build_tenant(25, &format!("1ms --launch {api}"))],
        )
    });
    let multi_process_tenant = Tenant {
        cores: 40,
        processes: launch_apis.map(|api| format!("--launch {api}")).into(),
    };
    let concurrency_cases = [
        ("h100", vec![multi_process_tenant, build_tenant(60, "5ms")]),
        ("h100", vec![build_tenant(10, "1ms"); 10]),
    ];
    let grid_cases = ["20us --change-every 30", "100us --change-every 8"]
        .map(|kernel| ("h100", vec![build_tenant(30, kernel)]));
    assert_within_three_points(
        &[
            &model_cases[..],
            &grid_cases,
            &launch_cases,
            &concurrency_cases,
        ]
        .concat(),
    );
}
