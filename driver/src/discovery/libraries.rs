//! The driver's shared libraries, and the names by which programs load them.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use elf::{ElfStream, abi::DT_SONAME, endian::AnyEndian, file::Class};
use tracing::warn;

use super::{driver_root::DriverRoot, named_file::NamedFile};
use crate::{atomic_file::list_file_names, host_fs::HostFs};

/// Libraries that are versioned independently of the driver: the compiler for older GPUs, and EGL's
/// window system platforms.
const UNVERSIONED_PREFIXES: [&str; 2] = ["libnvidia-nvvm70.so.", "libnvidia-egl-"];
/// Names that programs load whether or not the installer created them, with their SONAMEs.
const REQUIRED_ALIASES: [(&str, &str); 3] = [
    ("libcuda.so", "libcuda.so.1"),
    ("libGLX_indirect.so.0", "libGLX_nvidia.so.0"),
    ("libnvidia-opticalflow.so", "libnvidia-opticalflow.so.1"),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Libraries {
    /// Named by SONAME.
    pub files: Vec<NamedFile>,
    /// SONAMEs by the other names that programs load or link with.
    pub aliases: BTreeMap<String, String>,
}

impl Libraries {
    /// `directories` are relative to `root`. The first library with each SONAME wins.
    pub fn list(
        host: &HostFs,
        root: &DriverRoot,
        directories: &[PathBuf],
        version: &str,
    ) -> io::Result<Self> {
        let suffix = format!(".so.{version}");
        let is_driver_library = |name: &String| {
            name.ends_with(&suffix)
                || UNVERSIONED_PREFIXES
                    .iter()
                    .any(|prefix| name.starts_with(prefix))
        };
        let mut libraries = Self::default();
        for directory in directories {
            let Some(resolved) = host.find(&root.path, directory) else {
                continue;
            };
            let names = list_file_names(&host.to_local_path(resolved))?;
            for name in names.iter().filter(|name| is_driver_library(name)) {
                let Some(host_path) = host.find(&root.path, directory.join(name)) else {
                    continue;
                };
                let unversioned_name = name
                    .strip_suffix(version)
                    .and_then(|name| name.strip_suffix('.'));
                match read_soname(&host.to_local_path(&host_path), unversioned_name) {
                    Ok(Some(soname)) => libraries.insert(
                        NamedFile {
                            name: soname,
                            host_path,
                        },
                        &names,
                    ),
                    Ok(None) => {}
                    Err(error) => {
                        warn!(library = %host_path.display(), "left out of containers: {error:#}")
                    }
                }
            }
        }
        for (alias, soname) in REQUIRED_ALIASES {
            if libraries.get(soname).is_some() {
                libraries.aliases.insert(alias.into(), soname.into());
            }
        }
        Ok(libraries)
    }

    pub fn get(&self, soname: &str) -> Option<&NamedFile> {
        self.files.iter().find(|library| library.name == soname)
    }

    /// `siblings` are the names in the library's directory, among which may be its link for the linker.
    fn insert(&mut self, library: NamedFile, siblings: &[String]) {
        // The X server loads its module by path.
        if self.get(&library.name).is_some() || library.name.starts_with("libglxserver") {
            return;
        }
        if let Some((stem, _)) = library.name.split_once(".so.")
            && let Some(link_name) = siblings
                .iter()
                .find(|name| name.strip_suffix(".so") == Some(stem))
        {
            self.aliases.insert(link_name.clone(), library.name.clone());
        }
        self.files.push(library);
    }
}

/// `None` for a 32-bit library. A plug-in has no SONAME, and is loaded as `unversioned_name`.
fn read_soname(library: &Path, unversioned_name: Option<&str>) -> anyhow::Result<Option<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(fs_err::File::open(library)?)?;
    if elf.ehdr.class != Class::ELF64 {
        return Ok(None);
    }
    let entry = elf
        .dynamic()?
        .and_then(|table| table.iter().find(|entry| entry.d_tag == DT_SONAME));
    let Some(entry) = entry else {
        return Ok(unversioned_name.map(String::from));
    };
    let strings = *elf
        .section_header_by_name(".dynstr")?
        .context("the library has no .dynstr section")?;
    let name = elf
        .section_data_as_strtab(&strings)?
        .get(entry.d_val().try_into()?)?
        .to_owned();
    anyhow::ensure!(!name.contains('/'), "its SONAME {name:?} is a path");
    Ok(Some(name))
}
