//! Times the `createContainer` hooks of CDI specs under runc. It runs on the node.
//!
//! `hook-bench SPEC...` takes specs as JSON. Each container has one hook, this program, which
//! times the spec's own hooks from the first `fork` to the last exit.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use kerf_benchmarks::report::{compute_median, print_row};
use kerf_tests::command::run_command;
use serde_json::{Value, json};

const ROUND_COUNT: usize = 60;
/// The OCI bundle, on the disk that holds containers' writable layers.
const BUNDLE_DIRECTORY: &str = "/var/lib/containerd/hook-bench";
const TIMER_FLAG: &str = "--time-hooks";

fn main() -> anyhow::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let [flag, hooks] = &arguments[..]
        && flag == TIMER_FLAG
    {
        return time_hooks(&serde_json::from_str::<Vec<Value>>(hooks)?);
    }
    run_shell(
        "mkdir /run/debian-image; ctr --namespace k8s.io images mount kerf.local/debian:dev /run/debian-image",
    );
    for (image_name, image) in [
        ("Debian image", "/run/debian-image"),
        ("this machine's root", "/"),
    ] {
        let mut samples = vec![Vec::new(); arguments.len()];
        for _ in 0..ROUND_COUNT {
            for (path, samples) in arguments.iter().zip(&mut samples) {
                samples.push(run_container(
                    image,
                    &serde_json::from_slice(&fs::read(path)?)?,
                )?);
            }
        }
        for (path, samples) in arguments.iter().zip(samples) {
            let name = Path::new(path).file_stem().unwrap_or_default().display();
            let hooks = compute_median(samples.iter().map(|sample| sample.hooks).collect());
            let container = compute_median(samples.iter().map(|sample| sample.container).collect());
            print_row(
                &format!("{name}, {image_name}"),
                format_args!("hooks {hooks:.2?}, runc run {container:.1?}"),
            );
        }
    }
    Ok(())
}

#[derive(Clone)]
struct Sample {
    hooks: Duration,
    container: Duration,
}

fn run_shell(script: &str) -> String {
    run_command(Command::new("bash").args(["-euc", script]))
}

fn get_result_path() -> PathBuf {
    Path::new(BUNDLE_DIRECTORY).join("nanoseconds")
}

fn run_container(image: &str, spec: &Value) -> anyhow::Result<Sample> {
    run_shell(&format!(
        "mkdir -p {BUNDLE_DIRECTORY}/{{rootfs,upper,work}}; cd {BUNDLE_DIRECTORY}; runc spec
         mount -t overlay -o lowerdir={image},upperdir=upper,workdir=work overlay rootfs"
    ));
    let config_path = Path::new(BUNDLE_DIRECTORY).join("config.json");
    let config = apply_spec(serde_json::from_slice(&fs::read(&config_path)?)?, spec)?;
    fs::write(config_path, config.to_string())?;
    let start_time = Instant::now();
    run_command(Command::new("runc").args(["run", "--bundle", BUNDLE_DIRECTORY, "hook-bench"]));
    let container = start_time.elapsed();
    let hooks = Duration::from_nanos(fs::read_to_string(get_result_path())?.parse()?);
    run_shell(&format!(
        "umount {BUNDLE_DIRECTORY}/rootfs; rm -r {BUNDLE_DIRECTORY}"
    ));
    Ok(Sample { hooks, container })
}

/// Applies the mounts and hooks of the spec and of its first device.
fn apply_spec(mut config: Value, spec: &Value) -> anyhow::Result<Value> {
    let list_edits = |field| {
        let edits = [
            &spec["containerEdits"],
            &spec["devices"][0]["containerEdits"],
        ];
        Vec::from_iter(
            edits
                .into_iter()
                .filter_map(|edits| edits[field].as_array())
                .flatten(),
        )
    };
    let mounts = list_edits("mounts").into_iter().map(
        |mount| json!({"source": mount["hostPath"], "destination": mount["containerPath"], "options": mount["options"]}),
    );
    config["mounts"]
        .as_array_mut()
        .context("runc's spec has no mounts")?
        .extend(mounts);
    let bind_proc = [
        "mount",
        "--no-mtab",
        "--no-canonicalize",
        "--bind",
        "/proc/driver",
        "proc/driver",
    ];
    config["hooks"]["createContainer"] = json!([
        {"path": "/bin/mount", "args": bind_proc},
        {"path": env::current_exe()?, "args": ["hook-bench", TIMER_FLAG, json!(list_edits("hooks")).to_string()]},
    ]);
    config["process"]["terminal"] = false.into();
    config["process"]["args"] = json!(["/usr/bin/sleep", "0"]);
    config["process"]["rlimits"] = json!([]);
    Ok(config)
}

fn time_hooks(hooks: &[Value]) -> anyhow::Result<()> {
    let state = io::read_to_string(io::stdin())?;
    let mut commands = Vec::new();
    for hook in hooks {
        let list_strings = |field| {
            hook[field]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
        };
        let command = commands.push_mut(Command::new(
            hook["path"].as_str().context("a hook has no path")?,
        ));
        command
            .args(list_strings("args").skip(1))
            .stdin(Stdio::piped());
        command
            .env_clear()
            .envs(list_strings("env").filter_map(|variable| variable.split_once('=')));
    }
    let start_time = Instant::now();
    for mut command in commands {
        let mut child = command.spawn()?;
        child
            .stdin
            .take()
            .context("the hook has no stdin")?
            .write_all(state.as_bytes())?;
        ensure!(child.wait()?.success(), "{command:?} failed");
    }
    Ok(fs::write(
        get_result_path(),
        start_time.elapsed().as_nanos().to_string(),
    )?)
}
