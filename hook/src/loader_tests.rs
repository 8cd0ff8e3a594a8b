//! Runs on plain directories, with one tree for both views of the container.

use std::{fs, os::unix::fs::symlink};

use kerf_fixtures::elf::build_compat_library;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;

use super::*;

/// A container's root, beside a directory that stands for the host.
struct Fixture {
    directory: TempDir,
    config: Config,
}

impl Fixture {
    fn new() -> Self {
        let names = [
            ("libcuda.so.1", "libcuda.so.1"),
            ("libcuda.so", "libcuda.so.1"),
            ("libnvidia-ml.so.1", "libnvidia-ml.so.1"),
        ];
        let config = Config {
            driver_version: "570.124.06".into(),
            supports_forward_compatibility: true,
            library_directory: "/usr/lib64".into(),
            libraries: names.map(|(name, file)| (name.into(), file.into())).into(),
            ..Config::default()
        };
        let fixture = Self {
            directory: tempfile::tempdir().unwrap(),
            config,
        };
        fixture.write_file("../host/ld.so.cache", b"host");
        fixture
    }

    /// Creates the parent directory.
    fn prepare_path(&self, path: &str) -> PathBuf {
        let path = self.directory.path().join("rootfs").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write_file(&self, path: &str, contents: &[u8]) {
        fs::write(self.prepare_path(path), contents).unwrap();
    }

    fn write_cache(&self, name: &str, directory: &str) {
        let libraries = Libraries::from([(name.into(), Path::new(directory).join(name))]);
        let mut cache = Cache::default();
        cache.insert_all(&libraries);
        self.write_file("etc/ld.so.cache", &cache.encode());
    }

    fn run_hook(&self) -> anyhow::Result<()> {
        let rootfs = self.directory.path().join("rootfs");
        let container = Container {
            mounted: Root::open(&rootfs)?,
            image: Root::open(&rootfs)?,
        };
        let result = configure_loader(&container, &self.config);
        let host = self.directory.path().join("host");
        assert_eq!(fs::read_dir(&host).unwrap().count(), 1);
        assert_eq!(fs::read(host.join("ld.so.cache")).unwrap(), b"host");
        result
    }

    fn read_selection(&self, name: &str) -> PathBuf {
        fs::read_link(self.prepare_path(&format!("usr/lib/kerf/nvidia/{name}"))).unwrap()
    }

    fn read_cached_names(&self) -> Vec<String> {
        let bytes = fs::read(self.prepare_path("etc/ld.so.cache")).unwrap();
        Cache::parse(&bytes)
            .unwrap()
            .list_names()
            .map(String::from)
            .collect()
    }
}

const DRIVER_NAMES: [&str; 3] = ["libnvidia-ml.so.1", "libcuda.so.1", "libcuda.so"];

#[test]
fn a_newer_compat_package_replaces_only_its_own_libraries() {
    let mut fixture = Fixture::new();
    fixture.write_file(
        "usr/local/cuda-13.0/compat/libcuda.so.580.65.06",
        &build_compat_library(Some(&[570])),
    );
    symlink(
        "/usr/local/cuda-13.0",
        fixture.prepare_path("usr/local/cuda"),
    )
    .unwrap();
    fixture.run_hook().unwrap();
    for name in ["libcuda.so.1", "libcuda.so"] {
        assert_eq!(
            fixture.read_selection(name),
            Path::new("/usr/local/cuda/compat/libcuda.so.580.65.06")
        );
    }
    assert_eq!(
        fixture.read_selection("libnvidia-ml.so.1"),
        Path::new("/usr/lib64/libnvidia-ml.so.1")
    );

    fixture.config.supports_forward_compatibility = false;
    fixture.run_hook().unwrap();
    assert_eq!(
        fixture.read_selection("libcuda.so.1"),
        Path::new("/usr/lib64/libcuda.so.1")
    );
}

#[test]
fn libraries_that_the_image_configured_but_never_cached_are_added() {
    let fixture = Fixture::new();
    fixture.write_file(
        "etc/ld.so.conf",
        b"/opt/app\n/usr/local/cuda/compat\n/usr/lib/i386-linux-gnu\n",
    );
    for path in [
        "opt/app/libapp.so.1",
        "opt/app/libapp.so.1.debug",
        "usr/local/cuda/compat/libcuda.so.550.54.14",
        "usr/lib/i386-linux-gnu/libold.so.1",
    ] {
        fixture.write_file(path, b"");
    }
    fixture.run_hook().unwrap();
    assert_eq!(
        fixture.read_cached_names(),
        [&DRIVER_NAMES[..], &["libapp.so.1"]].concat()
    );
}

#[test]
fn a_new_major_version_of_a_cached_library_is_added() {
    let fixture = Fixture::new();
    fixture.write_cache("libdnn.so.8", "/opt/dnn");
    fixture.write_file("etc/ld.so.conf", b"/opt/dnn\n");
    for name in ["libdnn.so.8", "libdnn.so.8.1.0", "libdnn.so.9"] {
        fixture.write_file(&format!("opt/dnn/{name}"), b"");
    }
    fixture.run_hook().unwrap();
    let names = fixture.read_cached_names();
    assert_eq!(
        Vec::from_iter(names.iter().filter(|name| name.contains("dnn"))),
        ["libdnn.so.9", "libdnn.so.8"]
    );
}

#[test]
fn a_newer_compat_package_is_also_found_through_the_cache() {
    for (directory, expected) in [
        ("/opt/compat", "/opt/compat/libcuda.so.580.65.06"),
        ("/usr/lib", "/usr/lib64/libcuda.so.1"),
    ] {
        let fixture = Fixture::new();
        fixture.write_cache("libcuda.so.1", directory);
        fixture.write_file(
            &format!(".{directory}/libcuda.so.580.65.06"),
            &build_compat_library(None),
        );
        fixture.run_hook().unwrap();
        assert_eq!(fixture.read_selection("libcuda.so.1"), Path::new(expected));
    }
}

#[test]
fn a_link_is_replaced_unless_it_already_leads_to_its_target() {
    let mut fixture = Fixture::new();
    fixture.write_file("usr/lib64/libnvidia-ml.so.470.1", b"mounted");
    symlink(
        "libnvidia-ml.so.470.1",
        fixture.prepare_path("usr/lib64/libnvidia-ml.so.1"),
    )
    .unwrap();
    symlink("stale", fixture.prepare_path("usr/lib64/libnvidia-ml.so")).unwrap();
    let names = ["libnvidia-ml.so", "libnvidia-ml.so.1"];
    fixture.config.links = names
        .map(|name| (name.into(), "/usr/lib64/libnvidia-ml.so.1".into()))
        .into();
    fixture.run_hook().unwrap();
    let targets = names
        .map(|name| fs::read_link(fixture.prepare_path(&format!("usr/lib64/{name}"))).unwrap());
    assert_eq!(
        targets,
        ["/usr/lib64/libnvidia-ml.so.1", "libnvidia-ml.so.470.1"].map(PathBuf::from)
    );
}

#[test]
fn no_link_leads_a_write_out_of_the_root() {
    let directories = [
        "etc",
        "etc/ld.so.conf.d",
        "usr",
        "usr/lib/kerf",
        "usr/lib/kerf/nvidia",
    ];
    let files = [
        "etc/ld.so.cache",
        "etc/ld.so.conf.d/0-kerf.conf",
        "usr/lib/kerf/nvidia/libcuda.so.1",
    ];
    for path in directories.into_iter().chain(files) {
        for is_absolute in [true, false] {
            let fixture = Fixture::new();
            let host = match is_absolute {
                true => fixture.directory.path().join("host"),
                false => Path::new(&"../".repeat(path.split('/').count())).join("host"),
            };
            let is_file = files.contains(&path);
            symlink(
                if is_file {
                    host.join("ld.so.cache")
                } else {
                    host
                },
                fixture.prepare_path(path),
            )
            .unwrap();
            match fixture.run_hook() {
                Ok(()) => assert_eq!(fixture.read_cached_names(), DRIVER_NAMES),
                Err(error) => {
                    assert!(
                        !is_file && error.to_string().contains("is not a directory"),
                        "{error:#}"
                    )
                }
            }
        }
    }
}

#[test]
fn special_files_and_link_cycles_count_as_absent() {
    for path in [
        "etc/ld.so.cache",
        "etc/ld.so.conf",
        "usr/local/cuda/compat",
        "usr/local/cuda/compat/libcuda.so.999.1",
    ] {
        for file_type in [FileType::Fifo, FileType::Socket, FileType::Symlink] {
            let fixture = Fixture::new();
            let host_path = fixture.prepare_path(path);
            match file_type {
                FileType::Symlink => symlink(Path::new("/").join(path), host_path).unwrap(),
                _ => mknodat(CWD, host_path, file_type, Mode::RWXU, 0).unwrap(),
            }
            fixture.run_hook().unwrap();
            assert_eq!(fixture.read_cached_names(), DRIVER_NAMES);
            assert_eq!(
                fixture.read_selection("libcuda.so.1"),
                Path::new("/usr/lib64/libcuda.so.1")
            );
        }
    }
}

#[test]
fn a_damaged_cache_is_replaced_and_an_oversized_one_is_refused() {
    let fixture = Fixture::new();
    fixture.write_file(
        "etc/ld.so.cache",
        b"glibc-ld.so.cache1.1\xff\xff\xff\xff truncated",
    );
    fixture.run_hook().unwrap();
    assert_eq!(fixture.read_cached_names(), DRIVER_NAMES);

    fs::File::create(fixture.prepare_path("etc/ld.so.cache"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    assert!(
        fixture
            .run_hook()
            .unwrap_err()
            .to_string()
            .starts_with("\"/etc/ld.so.cache\" is too large")
    );
}

#[test]
fn musl_keeps_its_default_path_and_finds_the_driver_only_without_a_share() {
    let mut fixture = Fixture::new();
    let search_path = fixture.prepare_path(&format!("etc/ld-musl-{ARCH}.path"));
    fixture.write_file(&format!("lib/ld-musl-{ARCH}.so.1"), b"");
    fixture.config.limiter = Some("/limiter".into());
    fixture.run_hook().unwrap();
    assert!(!search_path.exists());

    fixture.config.limiter = None;
    fixture.run_hook().unwrap();
    assert_eq!(
        fs::read_to_string(search_path).unwrap(),
        "/usr/lib/kerf/nvidia\n/lib:/usr/local/lib:/usr/lib\n"
    );
}
