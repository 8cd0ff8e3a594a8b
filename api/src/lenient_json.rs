//! Deserializes an object regardless of what a tenant has put into its free-form fields.
//!
//! The API server stores JSON that serde refuses: nested hundreds deep, or with numbers such as 1e999. One such
//! claim would make every list of claims unreadable.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::{Value, from_str, value::RawValue};

/// Deeper than any field that Kerf reads.
const MAX_DEPTH: usize = 24;

/// Values that cannot be deserialized are replaced by empty ones, or by null.
#[derive(Clone, Debug)]
pub struct Lenient<K>(pub K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        from_str(raw.get())
            .or_else(|_| K::deserialize(parse_valid_parts(&raw, MAX_DEPTH)))
            .map(Self)
            .map_err(D::Error::custom)
    }
}

fn parse_valid_parts(raw: &RawValue, depth: usize) -> Value {
    let text = raw.get();
    let parse_child = |raw| parse_valid_parts(raw, depth - 1);
    match text.as_bytes().first() {
        Some(b'{' | b'[') if depth == 0 => Value::Null,
        Some(b'{') => {
            let fields: BTreeMap<String, &RawValue> = from_str(text).unwrap_or_default();
            fields
                .into_iter()
                .map(|(name, field)| (name, parse_child(field)))
                .collect()
        }
        Some(b'[') => from_str::<Vec<&RawValue>>(text)
            .unwrap_or_default()
            .into_iter()
            .map(parse_child)
            .collect(),
        _ => from_str(text).unwrap_or_default(),
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::ResourceClaim;
    use kube::api::WatchEvent;

    use super::*;

    #[test]
    fn claim_with_unparsable_parameters_keeps_its_requests() {
        let deep = format!("{}1{}", r#"{"a":["#.repeat(2500), "]}".repeat(2500));
        for parameters in [
            &*deep,
            r#"{"a":1e999}"#,
            r#"{"a":"\ud800"}"#,
            r#"{"\ud800":1}"#,
        ] {
            let devices = format!(
                r#"{{"config":[{{"opaque":{{"driver":"d","parameters":{parameters}}}}}],"requests":[{{"name":"r"}}]}}"#
            );
            let event = format!(
                r#"{{"type":"ADDED","object":{{"metadata":{{}},"spec":{{"devices":{devices}}}}}}}"#
            );
            assert!(from_str::<WatchEvent<ResourceClaim>>(&event).is_err());
            let Ok(WatchEvent::Added(Lenient::<ResourceClaim>(claim))) = from_str(&event) else {
                panic!("{parameters}")
            };
            assert_eq!(claim.spec.devices.unwrap().requests.unwrap()[0].name, "r");
        }
    }
}
