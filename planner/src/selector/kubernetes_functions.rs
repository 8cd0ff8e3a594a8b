//! Kubernetes' CEL extensions: quantities, semantic versions, and some list and regular expression
//! functions.

use std::{cmp::Ordering, sync::Arc};

use cel::{
    Context, ExecutionError, ResolveResult, Value,
    extractors::{Arguments, This},
    objects::Opaque,
};
use k8s_openapi::apimachinery::pkg::api::resource;
use kerf_api::parse_quantity;
use regex::Regex;
use semver::Version;

const NANOS_PER_UNIT: i128 = 1_000_000_000;

/// In units of 10^-9, as Kubernetes stores quantities.
#[derive(Debug, PartialEq, Eq)]
struct Quantity(i128);
#[derive(Debug, PartialEq, Eq)]
struct Semver(Version);

impl Opaque for Quantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

impl Opaque for Semver {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

fn build_error(message: &str) -> ExecutionError {
    ExecutionError::function_error("selector", message)
}

pub fn parse_quantity_value(text: &str) -> ResolveResult {
    let number = parse_quantity(&resource::Quantity(text.into()))
        .ok_or_else(|| build_error("not a quantity"))?;
    let nanos = (number.trunc() as i128)
        .saturating_mul(NANOS_PER_UNIT)
        .saturating_add((number.fract() * 1e9).round() as i128);
    Ok(Value::Opaque(Arc::new(Quantity(nanos))))
}

pub fn parse_version_value(text: &str) -> ResolveResult {
    Ok(Value::Opaque(Arc::new(Semver(
        Version::parse(text).map_err(|_| build_error("not a semantic version"))?,
    ))))
}

/// A second argument of `true` normalizes the version first.
fn parse_semver_arguments(arguments: &[Value]) -> ResolveResult {
    match arguments {
        [Value::String(text)] | [Value::String(text), Value::Bool(false)] => {
            parse_version_value(text)
        }
        [Value::String(text), Value::Bool(true)] => {
            let components = text
                .trim_start_matches('v')
                .splitn(3, '.')
                .chain(["0"; 2])
                .take(3);
            parse_version_value(
                &Vec::from_iter(components.map(|component| {
                    component
                        .parse::<u64>()
                        .map_or(component.into(), |number| number.to_string())
                }))
                .join("."),
            )
        }
        _ => Err(build_error("not a string")),
    }
}

fn downcast_opaque<T: 'static>(value: &Value) -> Option<&T> {
    if let Value::Opaque(opaque) = value {
        opaque.downcast_ref()
    } else {
        None
    }
}

fn to_nanos(value: &Value) -> Result<i128, ExecutionError> {
    match value {
        Value::Int(integer) => Ok(i128::from(*integer) * NANOS_PER_UNIT),
        other => downcast_opaque(other)
            .map(|Quantity(nanos)| *nanos)
            .ok_or_else(|| build_error("not a quantity")),
    }
}

fn compare(a: &Value, b: &Value) -> Result<Ordering, ExecutionError> {
    match (downcast_opaque(a), downcast_opaque(b)) {
        (Some(Semver(a)), Some(Semver(b))) => Ok(a.cmp_precedence(b)),
        _ => Ok(to_nanos(a)?.cmp(&to_nanos(b)?)),
    }
}

fn get_version_component(value: &Value, get_component: fn(&Version) -> u64) -> ResolveResult {
    downcast_opaque(value)
        .map(|Semver(version)| Value::Int(get_component(version) as i64))
        .ok_or_else(|| build_error("not a version"))
}

fn to_integer(value: &Value) -> Result<Option<i64>, ExecutionError> {
    to_nanos(value).map(|nanos| {
        i64::try_from(nanos / NANOS_PER_UNIT)
            .ok()
            .filter(|_| nanos % NANOS_PER_UNIT == 0)
    })
}

fn find_extremum(list: &Value, ordering: Ordering) -> ResolveResult {
    let Value::List(list) = list else {
        return Err(build_error("not a list"));
    };
    list.iter()
        .cloned()
        .reduce(|a, b| {
            if b.partial_cmp(&a) == Some(ordering) {
                b
            } else {
                a
            }
        })
        .ok_or_else(|| build_error("an empty list"))
}

pub fn register_functions(context: &mut Context) {
    type Unary = fn(&Value) -> ResolveResult;
    type Binary = fn(&Value, &Value) -> ResolveResult;
    let unary: [(&str, Unary); _] = [
        ("sign", |q| Ok(Value::Int(to_nanos(q)?.signum() as i64))),
        ("isInteger", |q| Ok(to_integer(q)?.is_some().into())),
        ("asInteger", |q| {
            to_integer(q)?
                .map(Value::Int)
                .ok_or_else(|| build_error("not an integer"))
        }),
        ("asApproximateFloat", |q| {
            Ok(Value::Float(to_nanos(q)? as f64 / 1e9))
        }),
        ("major", |v| {
            get_version_component(v, |version| version.major)
        }),
        ("minor", |v| {
            get_version_component(v, |version| version.minor)
        }),
        ("patch", |v| {
            get_version_component(v, |version| version.patch)
        }),
        ("min", |list| find_extremum(list, Ordering::Less)),
        ("max", |list| find_extremum(list, Ordering::Greater)),
        ("sum", |list| match list {
            Value::List(list) => list
                .iter()
                .cloned()
                .map(Ok)
                .reduce(|a, b| a? + b?)
                .unwrap_or(Ok(Value::Int(0))),
            _ => Err(build_error("not a list")),
        }),
    ];
    let binary: [(&str, Binary); _] = [
        ("compareTo", |a, b| Ok(Value::Int(compare(a, b)? as i64))),
        ("isGreaterThan", |a, b| Ok(compare(a, b)?.is_gt().into())),
        ("isLessThan", |a, b| Ok(compare(a, b)?.is_lt().into())),
        ("add", |a, b| {
            Ok(Value::Opaque(Arc::new(Quantity(
                to_nanos(a)?.saturating_add(to_nanos(b)?),
            ))))
        }),
        ("sub", |a, b| {
            Ok(Value::Opaque(Arc::new(Quantity(
                to_nanos(a)?.saturating_sub(to_nanos(b)?),
            ))))
        }),
        ("find", |text, pattern| {
            let (Value::String(text), Value::String(pattern)) = (text, pattern) else {
                return Err(build_error("not a string"));
            };
            Ok(Regex::new(pattern)
                .map_err(|_| build_error("not a pattern"))?
                .find(text)
                .map_or("", |found| found.as_str())
                .into())
        }),
    ];
    for (name, function) in unary {
        let _ = context.add_function(name, move |This(this): This<Value>| function(&this));
    }
    for (name, function) in binary {
        let _ = context.add_function(name, move |This(this): This<Value>, other: Value| {
            function(&this, &other)
        });
    }
    let _ = context.add_function("quantity", |text: Arc<String>| parse_quantity_value(&text));
    let _ = context.add_function("isQuantity", |text: Arc<String>| {
        parse_quantity_value(&text).is_ok()
    });
    let _ = context.add_function("semver", |Arguments(arguments): Arguments| {
        parse_semver_arguments(&arguments)
    });
    let _ = context.add_function("isSemver", |Arguments(arguments): Arguments| {
        parse_semver_arguments(&arguments).is_ok()
    });
}
