use kerf_api::{Bytes, GpuDevice, GpuIndex, crd::Rules, resource_slice};
use kerf_fixtures::gpus::build_h100;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::claims::ClaimBuilder;
use crate::{
    allocator::list_expressions,
    clock::SystemClock,
    keys::TRANSLATED_KEY,
    nodes::MemorySizeCount,
    selector::Selector,
    translate::{reapply_translation, translate_pod},
    translation_annotation::{DeviceKind, ShareMemory, TranslationAnnotation},
};

fn build_container(name: &str, limits: Value) -> Value {
    json!({"name": name, "resources": {"limits": limits, "requests": limits}})
}

fn build_pod(limits: Value, annotations: Value) -> Value {
    json!({"metadata": {"name": "p", "annotations": annotations}, "spec": {"containers": [build_container("main", limits)]}})
}

fn build_translated_pod(mut pod: Value) -> anyhow::Result<Value> {
    translate_pod(&mut pod, "salt").map(|_| pod)
}

fn list_claims(pod: &Value) -> Vec<(DeviceKind, usize)> {
    TranslationAnnotation::from_pod(pod)
        .unwrap()
        .claims
        .into_iter()
        .map(|claim| (claim.kind, claim.count))
        .collect()
}

fn build_share(mib: u32, cores: u8) -> DeviceKind {
    DeviceKind::Share {
        memory: ShareMemory::Mib(mib),
        cores,
    }
}

#[test]
fn each_resource_translates_to_its_device_kind() {
    for (limits, kind, count) in [
        (json!({"nvidia.com/gpu": "2"}), DeviceKind::Whole, 2),
        (
            json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": "30"}),
            build_share(3000, 30),
            1,
        ),
        (
            json!({"nvidia.com/gpumem": "16k"}),
            build_share(16_000, 0),
            1,
        ),
        (
            json!({"nvidia.com/gpumem": "16G"}),
            build_share(15_259, 0),
            1,
        ),
        (
            json!({"nvidia.com/gpumem-percentage": "100"}),
            DeviceKind::Whole,
            1,
        ),
        (
            json!({"nvidia.com/gpucores": "30"}),
            DeviceKind::Share {
                memory: ShareMemory::Percent(100),
                cores: 30,
            },
            1,
        ),
        (
            json!({"nvidia.com/mig-1g.10gb.me": "1", "nvidia.com/gpu": "0"}),
            DeviceKind::Profile("1g.10gb+me".into()),
            1,
        ),
        (json!({"volcano.sh/gpu-number": "1"}), DeviceKind::Whole, 1),
        (
            json!({"volcano.sh/gpu-memory": "1024"}),
            build_share(1024, 0),
            1,
        ),
        (
            json!({"volcano.sh/gpu-memory": "1Gi"}),
            build_share(1024, 0),
            1,
        ),
        (
            json!({"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "3k", "volcano.sh/vgpu-cores": "50"}),
            build_share(3000, 50),
            2,
        ),
    ] {
        assert_eq!(
            list_claims(&build_translated_pod(build_pod(limits, json!({}))).unwrap()),
            [(kind, count)]
        );
    }
}

#[test]
fn unsupported_request_is_rejected_by_name() {
    let one = json!({"nvidia.com/gpu": "1"});
    let none = json!({});
    for (limits, annotations, expected_message) in [
        (
            &json!({"nvidia.com/gpumem": "16"}),
            &none,
            "nvidia.com/gpumem counts MiB",
        ),
        (
            &json!({"nvidia.com/gpumem": "500m"}),
            &none,
            "a whole number of MiB",
        ),
        (
            &one,
            &json!({"nvidia.com/use-gpuuuid": "GPU-0", "volcano.sh/vgpu-use-gpuuuid": "GPU-1"}),
            "allow no GPU",
        ),
        (
            &json!({"nvidia.com/gpucores": "150"}),
            &none,
            "from 0 to 100",
        ),
        (&json!({"nvidia.com/gpu": "500m"}), &none, "counts devices"),
        (
            &json!({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "1k"}),
            &none,
            "nvidia.com/gpu is 0",
        ),
        (
            &json!({"nvidia.com/gpu": "1", "volcano.sh/gpu-number": "1"}),
            &none,
            "both ask for GPUs",
        ),
        (
            &json!({"nvidia.com/gpu": "1", "nvidia.com/gpumemory": "1k"}),
            &none,
            "choose from nvidia.com/gpu, nvidia.com/gpumem",
        ),
        (
            &json!({"nvidia.com/mig-1g.10gb": "1", "nvidia.com/gpumem": "1k"}),
            &none,
            "does not apply to a MIG partition",
        ),
        (
            &json!({"nvidia.com/gpu.shared": "1"}),
            &none,
            "gpu.shared is not supported",
        ),
        (
            &json!({"nvidia.com/mig-1c.3g.20gb": "1"}),
            &none,
            "compute instances",
        ),
        (&one, &json!({"nvidia.com/vgpu-mode": "mps"}), "is mps"),
        (
            &one,
            &json!({"nvidia.com/use-gputype": "A100", "nvidia.com/nouse-gputype": "a100"}),
            "rules out",
        ),
    ] {
        let error_message = format!(
            "{:#}",
            build_translated_pod(build_pod(limits.clone(), annotations.clone())).unwrap_err()
        );
        assert!(error_message.contains(expected_message), "{error_message}");
    }
}

#[test]
fn zero_memory_is_unset_and_an_amount_overrides_a_percentage() {
    let half = DeviceKind::Share {
        memory: ShareMemory::Percent(50),
        cores: 0,
    };
    for (amount, percentage, kind, warning) in [
        ("0", "0", DeviceKind::Whole, "nvidia.com/gpumem is 0"),
        ("0", "50", half, "nvidia.com/gpumem is 0"),
        ("3k", "0", build_share(3000, 0), "gpumem-percentage is 0"),
        (
            "3k",
            "50",
            build_share(3000, 0),
            "gpumem-percentage has no effect",
        ),
    ] {
        let limits = json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": amount, "nvidia.com/gpumem-percentage": percentage});
        let mut pod = build_pod(limits, json!({}));
        let warnings = translate_pod(&mut pod, "salt").unwrap();
        assert_eq!(list_claims(&pod), [(kind, 1)]);
        assert!(
            warnings.iter().any(|text| text.contains(warning)),
            "{warnings:?}"
        );
    }
}

#[test]
fn volcano_and_hami_uuid_annotations_build_equal_selectors() {
    let build_selectors = |annotations| {
        let pod = build_translated_pod(build_pod(
            json!({"volcano.sh/vgpu-memory": "3k"}),
            annotations,
        ))
        .unwrap();
        TranslationAnnotation::from_pod(&pod)
            .unwrap()
            .filter
            .build_selectors(&"d".parse().unwrap())
    };
    let expected = build_selectors(
        json!({"nvidia.com/use-gpuuuid": "GPU-0", "nvidia.com/nouse-gpuuuid": "GPU-1"}),
    );
    assert_eq!(expected.len(), 2);
    for annotations in [
        json!({"volcano.sh/vgpu-use-gpuuuid": "GPU-0", "volcano.sh/vgpu-nouse-gpuuuid": "GPU-1"}),
        json!({"nvidia.com/use-gpuuuid": "GPU-0,GPU-2", "volcano.sh/vgpu-use-gpuuuid": "GPU-0", "volcano.sh/vgpu-nouse-gpuuuid": "GPU-1"}),
    ] {
        assert_eq!(build_selectors(annotations), expected);
    }
}

#[test]
fn unsupported_placement_annotations_warn() {
    for key in [
        "volcano.sh/vgpu-podgroup-policy",
        "hami.io/numa-alignment",
        "nvidia.com/mig-profile-preference",
    ] {
        let warnings = translate_pod(
            &mut build_pod(json!({"nvidia.com/gpu": "1"}), json!({key: "x"})),
            "salt",
        )
        .unwrap();
        assert!(
            warnings.iter().any(|text| text.starts_with(key)),
            "{warnings:?}"
        );
    }
}

#[test]
fn numa_bind_matches_an_attribute_that_every_device_has() {
    let pod = build_translated_pod(build_pod(
        json!({"nvidia.com/gpu": "2"}),
        json!({"nvidia.com/numa-bind": "true"}),
    ))
    .unwrap();
    let annotation = TranslationAnnotation::from_pod(&pod).unwrap();
    let claim_builder = ClaimBuilder {
        driver: &"d".parse().unwrap(),
        has_consumable_capacity: true,
        memory_sizes: &[],
    };
    let claim = json!(
        claim_builder
            .build_claim(&annotation, &annotation.claims[0], &Default::default())
            .unwrap()
    );
    assert_eq!(
        claim["spec"]["devices"]["constraints"],
        json!([{"matchAttribute": "d/numaNode"}])
    );
}

#[test]
fn init_container_reuses_only_devices_of_later_containers() {
    let gpus = |name, count: &str| build_container(name, json!({"nvidia.com/gpu": count}));
    let mut sidecar = gpus("sidecar", "1");
    sidecar["restartPolicy"] = "Always".into();
    let spec = json!({"initContainers": [gpus("early", "4"), sidecar, gpus("late", "3")], "containers": [gpus("a", "1"), gpus("b", "1")]});
    let pod = build_translated_pod(json!({"metadata": {}, "spec": spec})).unwrap();
    assert_eq!(
        list_claims(&pod)
            .iter()
            .map(|(_, count)| count)
            .sum::<usize>(),
        4
    );
    assert_eq!(
        TranslationAnnotation::from_pod(&pod).unwrap().counted["nvidia.com/gpu"],
        4
    );
    let [_, sidecar, late] = [0, 1, 2].map(|index| {
        pod["spec"]["initContainers"][index]["resources"]["claims"]
            .as_array()
            .unwrap()
    });
    assert!(late.len() == 3 && late.iter().all(|used| used["name"] != sidecar[0]["name"]));
}

#[test]
fn update_cannot_change_or_add_annotation() {
    let manifest = build_pod(json!({"nvidia.com/gpu": "1"}), json!({}));
    let mut plain = build_pod(json!({}), json!({}));
    let stored = build_translated_pod(manifest.clone()).unwrap();
    let mut update = stored.clone();
    update["metadata"]["annotations"][TRANSLATED_KEY] = "{}".into();
    update["spec"]["containers"][0]["resources"]["limits"] =
        manifest["spec"]["containers"][0]["resources"]["limits"].clone();
    reapply_translation(&mut update, &stored);
    assert_eq!(update, stored);
    plain["metadata"] = stored["metadata"].clone();
    reapply_translation(&mut plain, &manifest);
    assert_eq!(TranslationAnnotation::from_pod(&plain), None);
}

fn arbitrary_limits() -> impl Strategy<Value = Value> {
    let names = [
        "nvidia.com/gpu",
        "nvidia.com/gpumem",
        "nvidia.com/gpucores",
        "nvidia.com/mig-1g.10gb",
        "volcano.sh/gpu-memory",
        "cpu",
    ];
    let amounts = ["0", "1", "2", "30", "3k", "1Gi"];
    prop::collection::btree_map(
        prop::sample::select(names.to_vec()),
        prop::sample::select(amounts.to_vec()),
        0..3,
    )
    .prop_map(|limits| json!(limits))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn translation_is_idempotent(init in arbitrary_limits(), first in arbitrary_limits(), second in arbitrary_limits()) {
        let spec = json!({"initContainers": [build_container("i", init)], "containers": [build_container("a", first), build_container("b", second)]});
        if let Ok(once) = build_translated_pod(json!({"metadata": {"name": "p"}, "spec": spec})) {
            prop_assert_eq!(&build_translated_pod(once.clone()).unwrap(), &once);
        }
    }

    #[test]
    fn annotation_value_is_escaped_in_selector(text in r#"(["'\\)(\]\[|&!=, ]|true|\\u0022|H100|\PC){0,12}"#, key in "(no)?use-gpu(type|uuid)") {
        let pod = build_translated_pod(build_pod(json!({"nvidia.com/gpu": "1"}), json!({format!("nvidia.com/{key}"): text}))).unwrap();
        let annotation = TranslationAnnotation::from_pod(&pod).unwrap();
        let driver = "d".parse().unwrap();
        let gpu = build_h100(0);
        let claim_builder = ClaimBuilder { driver: &driver, has_consumable_capacity: true, memory_sizes: &[MemorySizeCount { memory: Bytes(0), gpu_count: 0 }] };
        let claim = claim_builder.build_claim(&annotation, &annotation.claims[0], &Default::default()).unwrap();
        let selectors = claim.spec.devices.unwrap().requests.unwrap().remove(0).exactly.unwrap().selectors;
        let device = resource_slice::build_device(GpuIndex(0), &gpu, GpuDevice::Whole, &Rules::default(), Default::default()).unwrap();
        let results = Vec::from_iter(list_expressions(&selectors).map(|cel| Selector::compile(&cel).unwrap().matches("d", &device, &SystemClock)));

        let entries = Vec::from_iter(text.split(',').map(str::trim).filter(|entry| !entry.is_empty()));
        let is_named = key.ends_with("type") && entries.iter().any(|entry| gpu.product_name.to_lowercase().contains(&entry.to_ascii_lowercase()));
        prop_assert_eq!(results, Vec::from_iter(entries.first().map(|_| Ok(is_named != key.starts_with("no")))));
    }
}
