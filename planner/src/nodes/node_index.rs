//! All GPU nodes, the current cycle's nomination overlay, and a change log from which derived
//! caches update incrementally.

use std::collections::{BTreeMap, HashMap};

use super::node_info::NodeInfo;
use crate::cache::NodeName;

/// Increases with each change to any node.
pub type Version = u64;

pub struct NodeChange {
    pub version: Version,
    pub name: NodeName,
}

#[derive(Default)]
pub struct NodeIndex {
    /// Derived from the cluster cache alone.
    by_name: HashMap<NodeName, NodeInfo>,
    /// Copies of nodes with the current cycle's nominations applied. An entry shadows the one in `by_name`.
    overlay: BTreeMap<NodeName, NodeInfo>,
    /// `versions` and `change_log` also contain removed nodes.
    versions: HashMap<NodeName, Version>,
    change_log: BTreeMap<Version, NodeName>,
}

impl NodeIndex {
    /// Returns the node, including the current cycle's nominations.
    pub fn get(&self, name: &str) -> Option<&NodeInfo> {
        self.overlay.get(name).or_else(|| self.by_name.get(name))
    }

    /// Like `get`, for the allocator's backtracking search, which restores the node before returning.
    pub fn get_for_search(&mut self, name: &str) -> Option<&mut NodeInfo> {
        self.overlay
            .get_mut(name)
            .or_else(|| self.by_name.get_mut(name))
    }

    /// Returns the overlay copy of the node, creating it on first use, and records the node as changed.
    pub fn get_overlay_mut(&mut self, name: &NodeName) -> Option<&mut NodeInfo> {
        if !self.overlay.contains_key(name) {
            self.overlay
                .insert(name.clone(), self.by_name.get(name)?.clone());
        }
        self.mark_changed(name);
        self.overlay.get_mut(name)
    }

    pub fn list_nominated_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.overlay.keys()
    }

    /// Drops the overlay, and records its nodes as changed.
    pub fn discard_nominations(&mut self) {
        for name in std::mem::take(&mut self.overlay).into_keys() {
            self.mark_changed(&name);
        }
    }

    /// Iterates over the nodes without nominations applied.
    pub fn iter(&self) -> impl Iterator<Item = &NodeInfo> {
        self.by_name.values()
    }

    pub fn replace_node(&mut self, name: &NodeName, node_info: Option<NodeInfo>) {
        match node_info {
            Some(node_info) => drop(self.by_name.insert(name.clone(), node_info)),
            None if self.by_name.remove(name).is_none() => return,
            None => {}
        }
        self.mark_changed(name);
    }

    fn mark_changed(&mut self, name: &NodeName) {
        let version = self.version() + 1;
        self.versions
            .insert(name.clone(), version)
            .and_then(|previous| self.change_log.remove(&previous));
        self.change_log.insert(version, name.clone());
    }

    pub fn version(&self) -> Version {
        self.change_log
            .last_key_value()
            .map_or(0, |(version, _)| *version)
    }

    /// Returns the earliest change after `version`.
    pub fn get_next_change(&self, version: Version) -> Option<NodeChange> {
        self.change_log
            .range(version + 1..)
            .next()
            .map(|(version, name)| NodeChange {
                version: *version,
                name: name.clone(),
            })
    }

    /// Whether removed nodes make up so much of `change_log` that the index should be rebuilt.
    pub fn needs_compaction(&self) -> bool {
        self.change_log.len() > 2 * self.by_name.len() + 100
    }
}
