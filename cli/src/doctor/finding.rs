//! The results of `doctor`'s checks.

use anstyle::AnsiColor;
use serde::Serialize;

use crate::output::{colorize, sanitize};

const MAX_LISTED_NODES: usize = 5;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    pub level: Level,
    message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    fix: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<String>,
}

impl Finding {
    pub fn render(&self, is_wide: bool) -> String {
        let level = match self.level {
            Level::Ok => colorize(AnsiColor::Green, "ok     "),
            Level::Warning => colorize(AnsiColor::Yellow, "warning"),
            Level::Error => colorize(AnsiColor::Red, "error  "),
        };
        let (listed, more) = self.nodes.split_at(if is_wide {
            self.nodes.len()
        } else {
            self.nodes.len().min(MAX_LISTED_NODES)
        });
        let more = if more.is_empty() {
            String::new()
        } else {
            format!(" and {} more", more.len())
        };
        let details = [("on", listed.join(", ") + &more), ("fix", self.fix.clone())]
            .into_iter()
            .filter(|(_, text)| !text.is_empty());
        let details = String::from_iter(
            details.map(|(label, text)| format!("{:22}{label}: {}\n", "", sanitize(&text))),
        );
        format!(
            "{level}  {:<13}{}\n{details}",
            self.check,
            sanitize(&self.message)
        )
    }
}

/// The findings of one check.
pub struct Check {
    name: &'static str,
    pub findings: Vec<Finding>,
}

impl Check {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            findings: Vec::new(),
        }
    }

    /// Findings with the same `message` are merged into one that lists their nodes.
    pub fn add_finding(
        &mut self,
        level: Level,
        node: Option<&str>,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        let message = message.into();
        let node = node.map(String::from);
        match self
            .findings
            .iter_mut()
            .find(|finding| finding.message == message)
        {
            Some(finding) if finding.nodes.last() == node.as_ref() => {}
            Some(finding) => finding.nodes.extend(node),
            None => self.findings.push(Finding {
                check: self.name,
                level,
                message,
                fix: fix.into(),
                nodes: Vec::from_iter(node),
            }),
        }
    }

    pub fn into_findings(mut self, message: impl Into<String>) -> Vec<Finding> {
        if self.findings.is_empty() {
            self.add_finding(Level::Ok, None, message, "");
        }
        self.findings
    }
}
