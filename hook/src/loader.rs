//! Makes the container's dynamic loader find the right NVIDIA libraries.

use std::{
    collections::{BTreeMap, HashSet},
    env::consts::ARCH,
    path::{Path, PathBuf},
};

use crate::{
    Config, Root, compat,
    ld_cache::{self, Cache},
    ld_conf,
    mounts::Container,
};

/// Has links to the selected CUDA and NVML libraries and nothing else, so that it can come first in
/// a search path without reordering the image's own libraries.
const SELECTED_DIRECTORY: &str = "/usr/lib/kerf/nvidia";
/// NVML, and the libraries of which a compat package has its own versions.
const SELECTED_PREFIXES: [&str; 5] = [
    "libcuda",
    "libnvidia-ml",
    "libnvidia-ptxjitcompiler",
    "libnvidia-nvvm",
    "libnvidia-gpucomp",
];
/// Sorts before the `00-` files with which images put their compat directory first.
const CONF_PATH: &str = "/etc/ld.so.conf.d/0-kerf.conf";
const MUSL_DEFAULT_PATH: &[u8] = b"/lib:/usr/local/lib:/usr/lib\n";

/// Paths by the names that programs ask for.
type Libraries = BTreeMap<String, PathBuf>;

pub fn configure_loader(container: &Container, config: &Config) -> anyhow::Result<()> {
    let image = &container.image;
    let cache_file = image.read_file(ld_cache::PATH)?.unwrap_or_default();
    let mut cache = Cache::parse(&cache_file)?;
    let libraries = select_libraries(&container.mounted, &cache, config)?;
    let uncached_libraries = find_uncached_libraries(&container.mounted, &cache, &libraries)?;
    cache.insert_all(&libraries);
    cache.insert_all(&uncached_libraries);
    image
        .require_directory("/etc")?
        .replace_file("ld.so.cache", &cache.encode())?;

    // These two preserve the selection when the container runs ldconfig.
    let selected_directory = image.require_directory(SELECTED_DIRECTORY)?;
    for (name, path) in &libraries {
        let is_compat = !path.starts_with(&config.library_directory);
        if is_compat
            || SELECTED_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        {
            selected_directory.replace_link(name, path)?;
        }
    }
    image.write_file(
        Path::new(CONF_PATH),
        format!("{SELECTED_DIRECTORY}\n").as_bytes(),
    )?;

    // musl does not preload the limiter, so a share's driver stays out of its search path.
    if config.limiter.is_none()
        && image
            .resolve(format!("/lib/ld-musl-{ARCH}.so.1"))?
            .is_some()
    {
        extend_musl_path(image)?;
    }
    for (path, contents) in &config.files {
        image.write_file(path, contents.as_bytes())?;
    }
    create_links(container, config)
}

fn create_links(container: &Container, config: &Config) -> anyhow::Result<()> {
    let lib64 = Path::new("/usr/lib64");
    let has_libc_in_lib64 = container.image.resolve(lib64.join("libc.so.6"))?.is_some();
    let base = if has_libc_in_lib64 {
        lib64
    } else {
        &config.library_directory
    };
    let links = Vec::from_iter(
        config
            .links
            .iter()
            .map(|(path, target)| (base.join(path), target)),
    );
    for siblings in links.chunk_by(|(first, _), (second, _)| first.parent() == second.parent()) {
        let parent = siblings[0].0.parent().unwrap_or(base);
        let Some(directory) = container.image.create_directory(parent)? else {
            continue;
        };
        for (path, target) in siblings {
            let name = path.file_name().unwrap_or_default();
            // The image's own links can lead from `target` through `path`, and replacing that would make a cycle.
            if !(directory.has_entry(name) && container.mounted.is_same_file(path, target)?) {
                directory.replace_link(name, target)?;
            }
        }
    }
    Ok(())
}

/// The node's libraries, overridden by the image's compat libraries where those apply.
fn select_libraries(root: &Root, cache: &Cache, config: &Config) -> anyhow::Result<Libraries> {
    let mut libraries = Libraries::new();
    for (name, file) in &config.libraries {
        libraries.insert(name.clone(), config.library_directory.join(file));
    }
    let Some(package) = find_compat_package(root, cache, config)? else {
        return Ok(libraries);
    };
    for file in package
        .files
        .iter()
        .filter(|file| get_library_stem(file).is_some())
    {
        libraries.insert(file.clone(), package.directory.join(file));
    }
    // A copied package can lack its links, which ldconfig would have made.
    for (name, path) in &mut libraries {
        let file = format!(
            "{}.so.{}",
            get_library_stem(name).unwrap_or(name),
            package.version
        );
        let is_private = name.ends_with(&config.driver_version);
        if !is_private && !package.files.contains(name) && package.files.contains(&file) {
            *path = package.directory.join(file);
        }
    }
    Ok(libraries)
}

/// Looks where NVIDIA's packages install, and then where the image's cache has libcuda.
fn find_compat_package(
    root: &Root,
    cache: &Cache,
    config: &Config,
) -> anyhow::Result<Option<compat::Package>> {
    if !config.supports_forward_compatibility {
        return Ok(None);
    }
    // A libcuda in a default directory is an installed driver, which runs only on its own kernel module.
    let cached_directory = cache
        .find_path("libcuda.so.1")
        .and_then(Path::parent)
        .filter(|path| !is_default_directory(path));
    for directory in [Path::new(compat::DEFAULT_DIRECTORY)]
        .into_iter()
        .chain(cached_directory)
    {
        if let Some(package) = compat::find_usable_package(root, directory, &config.driver_version)?
        {
            return Ok(Some(package));
        }
    }
    Ok(None)
}

/// NVIDIA's toolkit runs ldconfig at each start, so some images never do after adding libraries.
fn find_uncached_libraries(
    root: &Root,
    cache: &Cache,
    driver_libraries: &Libraries,
) -> anyhow::Result<Libraries> {
    let mut candidates = Libraries::new();
    for directory in ld_conf::read_directories(root)?
        .into_iter()
        .filter(|path| !is_default_directory(path))
    {
        for name in root.list_directory(&directory)? {
            if get_library_stem(&name).is_some() {
                candidates
                    .entry(name)
                    .or_insert_with_key(|name| directory.join(name));
            }
        }
    }
    if !candidates.is_empty() {
        let driver_stems: HashSet<_> = driver_libraries
            .keys()
            .map(|name| get_library_stem(name))
            .collect();
        let cached_names: HashSet<_> = cache
            .list_names()
            .map(truncate_after_major_version)
            .collect();
        candidates.retain(|name, _| {
            !driver_stems.contains(&get_library_stem(name))
                && !cached_names.contains(truncate_after_major_version(name))
        });
    }
    Ok(candidates)
}

/// `libcudnn.so.9` for `libcudnn.so.9.1.0`.
fn truncate_after_major_version(name: &str) -> &str {
    let minor_versions = name
        .split_once(".so.")
        .and_then(|(_, version)| Some(version.split_once('.')?.1));
    minor_versions.map_or(name, |minor_versions| {
        &name[..name.len() - minor_versions.len() - 1]
    })
}

/// The loader searches the native ones without a cache. Those of other architectures do not count.
fn is_default_directory(path: &Path) -> bool {
    let below_usr = path
        .strip_prefix("/usr")
        .or(path.strip_prefix("/"))
        .unwrap_or(path);
    below_usr.to_str().is_some_and(|name| {
        ["lib", "lib32", "lib64", "libx32"].contains(&name)
            || name
                .strip_prefix("lib/")
                .is_some_and(|name| name.contains("-linux-") && !name.contains('/'))
    })
}

/// `libcuda` for `libcuda.so` and `libcuda.so.1`, and `None` for a name that is not a library's.
fn get_library_stem(name: &str) -> Option<&str> {
    let stem = name
        .trim_end_matches(|symbol: char| symbol == '.' || symbol.is_ascii_digit())
        .strip_suffix(".so");
    stem.filter(|stem| stem.starts_with("lib"))
}

fn extend_musl_path(image: &Root) -> anyhow::Result<()> {
    let name = format!("ld-musl-{ARCH}.path");
    let image_path = image
        .read_file(Path::new("/etc").join(&name))?
        .unwrap_or(MUSL_DEFAULT_PATH.into());
    let search_path = [SELECTED_DIRECTORY.as_bytes(), b"\n", &image_path].concat();
    image
        .require_directory("/etc")?
        .replace_file(&name, &search_path)
        .map(drop)
}

#[cfg(test)]
#[path = "loader_tests.rs"]
mod tests;
