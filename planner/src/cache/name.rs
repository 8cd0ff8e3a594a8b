//! Names of Kubernetes objects.

use std::{fmt, ops::Range, sync::Arc};

use kube::{Resource, ResourceExt};

/// `namespace` is empty for a cluster-scoped object.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespacedName {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl NamespacedName {
    pub fn from_object(object: &impl Resource) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default().into(),
            name: object.name_any().into(),
        }
    }

    /// Returns the range that contains every name in `namespace`.
    pub fn namespace_range(namespace: &str) -> Range<Self> {
        let first_name_in = |namespace: &str| Self {
            namespace: namespace.into(),
            ..Self::default()
        };
        first_name_in(namespace)..first_name_in(&format!("{namespace}\0"))
    }

    /// Returns `name` in the namespace of `self`.
    pub fn with_name(&self, name: &str) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.into(),
        }
    }
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

pub type NodeName = Arc<str>;
