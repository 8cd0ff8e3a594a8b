//! Evaluates CEL selectors as the scheduler does.

mod cost_estimate;
mod kubernetes_functions;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use cel::{Context, Env, ExecutionError, Program, RuntimeOptions, Value, extensions};
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use regex::Regex;

use self::{
    cost_estimate::{MAX_RANGE_LENGTH, is_within_cost_limit},
    kubernetes_functions::{parse_quantity_value, parse_version_value, register_functions},
};
use crate::clock::Clock;

/// The scheduler's cost limit is 1,000,000, and each iteration costs several units.
const MAX_ITERATIONS: u64 = 200_000;
/// In thread CPU time. A typical selector takes 0.1% of it.
const EVALUATION_TIMEOUT: Duration = Duration::from_millis(100);
const COST_LIMIT_MESSAGE: &str = "it could build values that are too large";

/// The stack size for a thread that compiles selectors, since the parser recurses once per nesting
/// level.
pub const SELECTOR_STACK_BYTES: usize = 32 << 20;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    for extension in [
        extensions::bindings,
        extensions::network,
        extensions::sets,
        extensions::strings,
        extensions::two_var_comprehensions,
    ] {
        env.add_extension(extension)
            .expect("the CEL extensions have distinct names");
    }
    env.add_library(extensions::Lists::default().with_max_range_size(MAX_RANGE_LENGTH))
        .expect("the lists library is added once");
    env.into()
});

pub struct Selector(Program);

type Domains = HashMap<String, HashMap<String, Value>>;

impl Selector {
    pub fn compile(expression: &str) -> Result<Self, String> {
        let program = ENV.compile(expression).map_err(|parse_errors| {
            if parse_errors
                .errors
                .iter()
                .any(|error| error.msg.contains("Recursion limit"))
            {
                "it is nested more than about 90 levels deep"
            } else {
                "it uses unsupported CEL syntax"
            }
        })?;
        if is_within_cost_limit(program.expression()) {
            Ok(Self(program))
        } else {
            Err(COST_LIMIT_MESSAGE.into())
        }
    }

    /// Whether `expression` reads only attributes that all GPUs of one model share. Returns `false`
    /// if uncertain.
    pub fn reads_model_only(expression: &str) -> bool {
        static MODEL_ACCESS_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            let domain = r#"\[("[a-z0-9.-]+"|'[a-z0-9.-]+')\]"#;
            let names = kerf_api::resource_slice::MODEL_ATTRIBUTES.join("|");
            Regex::new(&format!(
                r"\bdevice\.(driver|capacity|attributes{domain}\.({names}))\b"
            ))
            .expect("the regular expression is valid")
        });
        !MODEL_ACCESS_PATTERN
            .replace_all(expression, " ")
            .contains("device")
    }

    pub fn matches(
        &self,
        driver: &str,
        device: &Device,
        clock: &dyn Clock,
    ) -> Result<bool, String> {
        let mut attributes = group_by_domain(
            driver,
            device
                .attributes
                .iter()
                .flatten()
                .map(|(name, value)| (name, convert_attribute(value))),
        );
        let mut capacity = group_by_domain(
            driver,
            device
                .capacity
                .iter()
                .flatten()
                .map(|(name, capacity)| (name, parse_quantity_value(&capacity.value.0).ok())),
        );
        let deadline = clock.get_thread_cpu_time() + EVALUATION_TIMEOUT;
        let is_past_deadline = || clock.get_thread_cpu_time() > deadline;
        let mut context = Context::with_env(ENV.clone());
        register_functions(&mut context);
        context.set_interrupt(&is_past_deadline);
        loop {
            let fields = [
                ("driver", Value::from(driver)),
                ("attributes", attributes.clone().into()),
                ("capacity", capacity.clone().into()),
                (
                    "allowMultipleAllocations",
                    (device.allow_multiple_allocations == Some(true)).into(),
                ),
            ];
            context.add_variable_from_value("device", HashMap::from(fields));
            match self.0.execute(&context) {
                Ok(Value::Bool(matches)) => return Ok(matches),
                Ok(_) => return Err("its result is not a boolean".into()),
                // An unknown domain evaluates to an empty map. If `key` was not a domain, the retry
                // fails again.
                Err(ExecutionError::NoSuchKey(key))
                    if attributes.len() < 32
                        && !(attributes.contains_key(&*key) && capacity.contains_key(&*key)) =>
                {
                    attributes.entry(key.to_string()).or_default();
                    capacity.entry(key.to_string()).or_default();
                }
                // The error may quote a value of any size.
                Err(error) => return Err(error.to_string().chars().take(300).collect()),
            }
        }
    }
}

fn group_by_domain<'a>(
    driver: &str,
    values: impl Iterator<Item = (&'a String, Option<Value>)>,
) -> Domains {
    let mut domains = Domains::new();
    for (name, value) in values {
        let (domain, name) = name.split_once('/').unwrap_or((driver, name));
        domains
            .entry(domain.into())
            .or_default()
            .extend(value.map(|value| (name.into(), value)));
    }
    domains
}

fn convert_attribute(attribute: &DeviceAttribute) -> Option<Value> {
    let DeviceAttribute {
        bool,
        int,
        string,
        version: text,
    } = attribute.clone();
    bool.map(Value::from)
        .or(int.map(Value::from))
        .or(string.map(Value::from))
        .or_else(|| parse_version_value(&text?).ok())
}

#[cfg(test)]
mod tests {
    use kerf_api::{GpuDevice, GpuIndex, resource_slice::build_device};
    use kerf_fixtures::fuzz;
    use kerf_fixtures::gpus::build_h100;

    use super::*;
    use crate::clock::SystemClock;

    const VALID_EXPRESSIONS: &[&str] = &[
        "device.driver == 'd' && $a.index == 3 && !device.allowMultipleAllocations",
        "$c.memory.compareTo(quantity('40Gi')) > 0 && $c.memory.isLessThan(quantity('80Gi'))",
        "$c.cores == quantity('0.1k') && $c.cores.add(1).sub(quantity('2')).asInteger() == 99 && !isQuantity('4GB')",
        "$a.driverVersion.isGreaterThan(semver('570.0.0')) && $a.cudaComputeCapability.major() == 9",
        "cel.bind(a, $a, a.productName.lowerAscii().matches('h1[0-9]+') && a.brand in ['Nvidia'])",
        "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')",
        "!has($a.missing) && $a.?missing.orValue(7) == 7 && ($a.missing == 1 || true)",
        "!has(device.attributes['other'].x) && !('x' in device.capacity['other'])",
        "!('other' in device.attributes) && [3, 1].min() == 1 && [1, 2].sum() == 3 && $a.productName.find('[0-9]+') == '100'",
        "lists.range(9).map(n, n * 2).slice(1, 4).sum() == 12 && $a.brand.substring(1, 3).replace('v', 'w') == 'wi'",
    ];

    fn evaluate(expression: &str) -> Result<bool, String> {
        let gpu = build_device(
            GpuIndex(3),
            &build_h100(3),
            GpuDevice::Whole,
            &Default::default(),
            Default::default(),
        )
        .unwrap();
        let expression = expression
            .replace("$a", "device.attributes['d']")
            .replace("$c", "device.capacity['d']");
        let evaluate = move || Selector::compile(&expression)?.matches("d", &gpu, &SystemClock);
        std::thread::Builder::new()
            .stack_size(SELECTOR_STACK_BYTES)
            .spawn(evaluate)
            .unwrap()
            .join()
            .unwrap()
    }

    #[test]
    fn scheduler_cel_libraries_are_available() {
        for expression in VALID_EXPRESSIONS {
            assert_eq!(evaluate(expression), Ok(true), "{expression}");
        }
    }

    #[test]
    fn exponential_values_are_rejected_at_compile_time() {
        for (seed, double) in [
            ("[1]", "x + x"),
            ("'ab'", "x + x"),
            ("[1]", "[x, x]"),
            ("'ab'", "x.replace('', x)"),
            ("[1, 2]", "x.map(y, x)"),
        ] {
            let nested = (0..30).fold("size(x) > 0".into(), |inner, _| {
                format!("cel.bind(x, {double}, {inner})")
            });
            assert_eq!(
                evaluate(&format!("cel.bind(x, {seed}, {nested})")),
                Err(COST_LIMIT_MESSAGE.into()),
                "{double}"
            );
        }
        let search = format!(
            "cel.bind(s, '{}', cel.bind(x, s.replace('', s), (x + x).indexOf(x + 'b') > 0))",
            "a".repeat(400)
        );
        assert_eq!(evaluate(&search), Err(COST_LIMIT_MESSAGE.into()));
        let uuids = serde_json::json!(Vec::from_iter(
            (0..200).map(|number| format!("GPU-{number:036}"))
        ));
        assert_eq!(
            evaluate(&format!(
                "{uuids}.map(id, id.lowerAscii()).exists(id, id == $a.uuid)"
            )),
            Ok(false)
        );
    }

    #[test]
    fn per_gpu_attribute_access_is_detected() {
        let reads_model_only = |expression: &str| {
            Selector::reads_model_only(&expression.replace("$a", "device.attributes['d']"))
        };
        assert!(reads_model_only(
            "device.driver == 'd' && $a.type == 'gpu' && device.capacity['d'].memory.isInteger()"
        ));
        for expression in [
            "$a.uuid == ''",
            "$a['ind' + 'ex'] == 1",
            "cel.bind(a, $a, a.type == '')",
            "$a.typed",
            "device . attributes",
        ] {
            assert!(!reads_model_only(expression), "{expression}");
        }
    }

    #[test]
    fn fuzzed_selectors_do_not_panic() {
        let gpu = build_device(
            GpuIndex(3),
            &build_h100(3),
            GpuDevice::Whole,
            &Default::default(),
            Default::default(),
        )
        .unwrap();
        fuzz::cases(|random| {
            let valid = fuzz::pick(random, VALID_EXPRESSIONS)
                .replace("$a", "device.attributes['d']")
                .replace("$c", "device.capacity['d']");
            let expression = fuzz::text(random, &valid);
            let _ = Selector::compile(&expression)
                .and_then(|selector| selector.matches("d", &gpu, &SystemClock));
        });
    }

    #[test]
    fn excessive_nesting_is_reported() {
        let nested = |depth| evaluate(&format!("{}true{}", "(".repeat(depth), ")".repeat(depth)));
        assert_eq!(nested(90), Ok(true));
        assert_eq!(
            nested(100),
            Err("it is nested more than about 90 levels deep".into())
        );
    }

    #[test]
    fn max_length_selector_does_not_overflow_stack() {
        for (before, after) in [
            ("(", ")"),
            ("[", "]"),
            ("!", ""),
            ("1+", ""),
            ("", ".a"),
            ("", "[0]"),
            ("true?1:", ""),
            ("{1:", "}"),
        ] {
            let times = (10 << 10) / (before.len() + after.len());
            assert!(
                evaluate(&format!("{}1{}", before.repeat(times), after.repeat(times))).is_err()
            );
        }
    }

    #[test]
    fn error_message_is_truncated() {
        let key = format!(
            "cel.bind(x, '{}', {{'a': 1}}[x.replace('', x)] == 1)",
            "k".repeat(90)
        );
        assert_eq!(evaluate(&key).unwrap_err().len(), 300);
    }

    #[test]
    fn missing_key_or_iteration_limit_is_an_error() {
        let ten = "[0,1,2,3,4,5,6,7,8,9]";
        let unbounded = "abcdefg".chars().fold("true".into(), |inner, name| {
            format!("{ten}.all({name}, {inner})")
        });
        for expression in [
            "$a.missing == 1",
            "device.attributes['other'].x == 1",
            "$a.index",
            &unbounded,
        ] {
            assert!(evaluate(expression).is_err(), "{expression}");
        }
    }
}
