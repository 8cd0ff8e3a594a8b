//! The URL paths of the webhooks. Replicas of two versions serve them during an upgrade, so they must not change.

use std::fmt;

use crate::metrics::WebhookLabel;

/// The namespaces that a translation webhook applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NamespaceScope {
    /// Namespaces with the label `kerf.dev/translate=on`.
    Forced,
    /// Namespaces without that label, for resources that no other plugin advertises.
    Unserved,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WebhookPath {
    /// Rewrites the capacity requests of claims and claim templates.
    Claims,
    /// Protects the translation annotation on copies and updates of translated pods.
    TranslatedPods,
    Translate(NamespaceScope),
    /// Overrides `NVIDIA_VISIBLE_DEVICES` in new pods.
    VisibleDevices(NamespaceScope),
    VisibleDevicesUpdate,
    /// Adds the quota scheduling gate to pods that have claims.
    GateClaims,
    /// Adds the quota scheduling gate to pods that a device plugin serves.
    GateUntranslated,
    CheckClaims,
    CheckAllocations,
    CheckQuotas,
    CheckWorkloads(NamespaceScope),
    /// Warns of NVIDIA Container Toolkit variables that have no effect.
    CheckWorkloadDevices,
    CheckPodDevices,
}

impl WebhookPath {
    const ALL: [Self; 16] = [
        Self::Claims,
        Self::TranslatedPods,
        Self::Translate(NamespaceScope::Forced),
        Self::Translate(NamespaceScope::Unserved),
        Self::VisibleDevices(NamespaceScope::Forced),
        Self::VisibleDevices(NamespaceScope::Unserved),
        Self::VisibleDevicesUpdate,
        Self::GateClaims,
        Self::GateUntranslated,
        Self::CheckClaims,
        Self::CheckAllocations,
        Self::CheckQuotas,
        Self::CheckWorkloads(NamespaceScope::Forced),
        Self::CheckWorkloads(NamespaceScope::Unserved),
        Self::CheckWorkloadDevices,
        Self::CheckPodDevices,
    ];

    /// `path` has no leading slash.
    pub fn parse(path: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|candidate| candidate.as_str() == path)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Claims => "claims",
            Self::TranslatedPods => "marked",
            Self::Translate(NamespaceScope::Forced) => "translate/forced",
            Self::Translate(NamespaceScope::Unserved) => "translate/unserved",
            Self::VisibleDevices(NamespaceScope::Forced) => "door/forced",
            Self::VisibleDevices(NamespaceScope::Unserved) => "door/unserved",
            Self::VisibleDevicesUpdate => "door/again",
            Self::GateClaims => "gate/claims",
            Self::GateUntranslated => "gate/untranslated",
            Self::CheckClaims => "check/claims",
            Self::CheckAllocations => "check/allocations",
            Self::CheckQuotas => "check/quotas",
            Self::CheckWorkloads(NamespaceScope::Forced) => "check/workloads/forced",
            Self::CheckWorkloads(NamespaceScope::Unserved) => "check/workloads/unserved",
            Self::CheckWorkloadDevices => "check/devices/workloads",
            Self::CheckPodDevices => "check/devices/pods",
        }
    }

    pub fn metric_label(self) -> WebhookLabel {
        match self {
            Self::Claims => WebhookLabel::Claims,
            Self::TranslatedPods => WebhookLabel::TranslatedPods,
            Self::Translate(_) => WebhookLabel::Translate,
            Self::VisibleDevices(_) | Self::VisibleDevicesUpdate => WebhookLabel::VisibleDevices,
            Self::GateClaims | Self::GateUntranslated => WebhookLabel::Gate,
            Self::CheckAllocations => WebhookLabel::CheckAllocations,
            Self::CheckClaims
            | Self::CheckQuotas
            | Self::CheckWorkloads(_)
            | Self::CheckWorkloadDevices
            | Self::CheckPodDevices => WebhookLabel::Check,
        }
    }

    pub fn is_validating(self) -> bool {
        matches!(
            self.metric_label(),
            WebhookLabel::Check | WebhookLabel::CheckAllocations
        )
    }

    pub fn mutates_pods(self) -> bool {
        !self.is_validating() && self != Self::Claims
    }
}

impl fmt::Display for WebhookPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}
