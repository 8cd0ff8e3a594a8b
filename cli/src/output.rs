//! Tables, JSON and YAML. Colour is dropped unless the output is a terminal.

use std::{collections::BTreeSet, fmt::Display, io::Write, sync::Mutex, time::Duration};

use anstyle::AnsiColor;
use kerf_api::Bytes;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::api_error::format_error;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const BAR_WIDTH: u64 = 10;
pub const UNKNOWN: &str = "-";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Wide,
    Json,
    Yaml,
}

/// `render_text` receives whether the format is `wide`.
pub fn render(
    format: Option<Format>,
    value: &impl Serialize,
    render_text: impl FnOnce(bool) -> anyhow::Result<String>,
) -> anyhow::Result<String> {
    match format {
        Some(Format::Json) => Ok(serde_json::to_string_pretty(value)? + "\n"),
        Some(Format::Yaml) => Ok(serde_saphyr::to_string(value)?),
        other => render_text(other.is_some()),
    }
}

pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(anstream::stdout().lock().write_all(text.as_bytes())?)
}

/// Prints `text` to stderr, at most once per process.
pub fn print_warning_once(text: String) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if PRINTED
        .lock()
        .is_ok_and(|mut printed| printed.insert(text.clone()))
    {
        eprintln!("{}", sanitize(&text));
    }
}

/// Prints one snapshot and, with `watch`, each later snapshot that differs.
pub async fn print_or_watch(
    watch: bool,
    format: Option<Format>,
    mut render_snapshot: impl AsyncFnMut() -> anyhow::Result<String>,
) -> anyhow::Result<()> {
    let mut printed = render_snapshot().await?;
    print(&printed)?;
    loop {
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        match render_snapshot().await {
            Ok(snapshot) if snapshot == printed => {}
            Ok(snapshot) => {
                printed = snapshot;
                print(&format!(
                    "{}\n{printed}",
                    if format == Some(Format::Yaml) {
                        "---"
                    } else {
                        ""
                    }
                ))?;
            }
            Err(error) => eprintln!("warning: {}", sanitize(&format_error(&error))),
        }
    }
}

/// Renders the first `column_count` columns. If `rows` is empty, prints `empty_message` to stderr
/// instead.
pub fn render_table<const N: usize>(
    headers: [&str; N],
    rows: Vec<[String; N]>,
    column_count: usize,
    has_headers: bool,
    empty_message: &str,
) -> anyhow::Result<String> {
    if rows.is_empty() {
        print_warning_once(empty_message.into());
        return Ok(String::new());
    }
    let mut table = TabWriter::new(Vec::new()).padding(3).ansi(true);
    for row in has_headers
        .then(|| headers.map(String::from))
        .into_iter()
        .chain(rows)
    {
        writeln!(table, "{}", row[..column_count.min(N)].join("\t"))?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// Replaces control characters, so that untrusted text cannot inject terminal escape sequences.
pub fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn colorize(color: AnsiColor, text: impl Display) -> String {
    let style = color.on_default();
    format!("{style}{text}{style:#}")
}

/// The bar is empty only if `value` is 0, and full only if `value` is at least `total`.
pub fn render_bar(value: u64, total: u64) -> String {
    let filled = match value {
        0 => 0,
        _ if value >= total => BAR_WIDTH,
        _ => (value * BAR_WIDTH / total).clamp(1, BAR_WIDTH - 1),
    };
    format!(
        "[{}{}]",
        colorize(AnsiColor::Cyan, "#".repeat(filled as usize)),
        ".".repeat((BAR_WIDTH - filled) as usize)
    )
}

pub fn format_mebibytes(amount: Bytes) -> String {
    format!("{}Mi", amount.to_mib())
}

pub fn format_optional(value: Option<impl Display>) -> String {
    value.map_or(UNKNOWN.into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use anstream::adapter::strip_str;

    use super::*;

    #[test]
    fn partial_bar_never_rounds_to_empty_or_full() {
        let bars = [0, 1, 50, 99, 100, 200].map(|value| {
            strip_str(&render_bar(value, 100))
                .to_string()
                .matches('#')
                .count()
        });
        assert_eq!(bars, [0, 1, 5, 9, 10, 10]);
    }

    #[test]
    fn sanitize_removes_control_characters() {
        assert_eq!(sanitize("a\u{1b}[2J\tb\n\u{9b}"), "a [2J b  ");
    }
}
