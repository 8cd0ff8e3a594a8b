//! Completion: for the shell when this is run as kubectl-kerf, and for kubectl when it is run as a plugin.

use std::time::Duration;

use clap::CommandFactory;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};

use crate::{arguments::Arguments, client::ClusterClient, output::print};

/// Cobra's directive that disables file name completion.
const NO_FILE_COMPLETION: &str = ":4";

pub fn print_script(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut Arguments::command(),
        "kubectl-kerf",
        &mut script,
    );
    print(&String::from_utf8(script)?)
}

/// The last of `arguments` is the prefix to complete.
pub async fn print_candidates(
    cluster: Option<ClusterClient>,
    arguments: &[String],
) -> anyhow::Result<()> {
    let mut root = Arguments::command();
    let (prefix, preceding) = arguments
        .split_last()
        .map_or(("", &[][..]), |(last, preceding)| (last, preceding));
    root.build();
    let command = preceding
        .iter()
        .find_map(|argument| root.find_subcommand(argument));
    let candidates: Vec<String> = match (command, cluster) {
        _ if preceding
            .last()
            .is_some_and(|flag| flag == "-o" || flag == "--output") =>
        {
            ["wide", "json", "yaml"].map(String::from).into()
        }
        _ if preceding
            .last()
            .is_some_and(|flag| takes_value(command.unwrap_or(&root), flag)) =>
        {
            Vec::new()
        }
        _ if prefix.starts_with('-') => command
            .unwrap_or(&root)
            .get_arguments()
            .filter_map(|flag| Some(format!("--{}", flag.get_long()?)))
            .collect(),
        (None, _) => root
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .map(|command| command.get_name().into())
            .collect(),
        (Some(command), Some(cluster)) => tokio::time::timeout(
            Duration::from_secs(3),
            list_object_names(&cluster, command.get_name(), preceding),
        )
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default(),
        _ => Vec::new(),
    };
    let lines = candidates
        .into_iter()
        .filter(|candidate| candidate.starts_with(prefix))
        .chain([NO_FILE_COMPLETION.into()]);
    print(&String::from_iter(lines.map(|line| line + "\n")))
}

fn takes_value(command: &clap::Command, argument: &str) -> bool {
    let matches_argument = |flag: &&clap::Arg| {
        flag.get_long()
            .is_some_and(|long| argument == format!("--{long}"))
            || flag
                .get_short()
                .is_some_and(|short| argument == format!("-{short}"))
    };
    command
        .get_arguments()
        .find(matches_argument)
        .is_some_and(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set())
}

async fn list_object_names(
    cluster: &ClusterClient,
    command: &str,
    preceding: &[String],
) -> anyhow::Result<Vec<String>> {
    Ok(match command {
        "explain" => {
            let namespace = preceding
                .windows(2)
                .find(|pair| pair[0] == "-n" || pair[0] == "--namespace")
                .map(|pair| &pair[1]);
            let pods = Api::<Pod>::namespaced(
                cluster.client.clone(),
                namespace.unwrap_or(&cluster.namespace),
            );
            pods.list_metadata(&ListParams::default().fields("status.phase=Pending"))
                .await?
                .iter()
                .map(ResourceExt::name_any)
                .collect()
        }
        "gpus" => cluster
            .list_gpu_nodes()
            .await?
            .iter()
            .map(|node| node.name_any())
            .collect(),
        "cordon" | "uncordon" | "repair" | "drill" | "history" => {
            let nodes = cluster.list_gpu_nodes().await?;
            let gpus = nodes.iter().flat_map(|node| {
                node.status
                    .iter()
                    .flat_map(|status| status.health.keys())
                    .map(move |index| (node, index))
            });
            match nodes
                .iter()
                .find(|node| preceding.last() == node.metadata.name.as_ref())
            {
                Some(named) => gpus
                    .filter(|(node, _)| std::ptr::eq(*node, named))
                    .map(|(_, index)| index.to_string())
                    .collect(),
                None => gpus
                    .map(|(node, index)| format!("{}/{index}", node.name_any()))
                    .collect(),
            }
        }
        _ => Vec::new(),
    })
}
