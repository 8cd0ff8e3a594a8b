//! Edits Kubernetes objects as JSON, which preserves fields of later API versions.

use serde_json::Value;

/// Iterates in start order: init containers first.
pub fn list_containers(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainers", "containers"]
        .into_iter()
        .filter_map(|field| pod["spec"][field].as_array())
        .flatten()
}

pub fn list_containers_mut(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod
        .get_mut("spec")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten();
    let mut lists = Vec::from_iter(
        fields.filter(|(field, _)| ["initContainers", "containers"].contains(&field.as_str())),
    );
    lists.sort_by_key(|(field, _)| *field == "containers");
    lists
        .into_iter()
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
}

/// Appends `entries` to `list`, creating the array if needed.
pub fn extend_array(list: &mut Value, entries: Vec<Value>) {
    match list {
        Value::Array(list) => list.extend(entries),
        _ => *list = entries.into(),
    }
}

/// Sets the label `name`, by which a webhook selects the object, and stores `annotation` under the
/// same key.
pub fn set_marker(object: &mut Value, name: &str, annotation: Value) {
    object["metadata"]["labels"][name] = "true".into();
    object["metadata"]["annotations"][name] = annotation;
}

pub fn remove_marker(object: &mut Value, name: &str) {
    for path in ["/metadata/labels", "/metadata/annotations"] {
        object
            .pointer_mut(path)
            .and_then(Value::as_object_mut)
            .and_then(|entries| entries.remove(name));
    }
}
