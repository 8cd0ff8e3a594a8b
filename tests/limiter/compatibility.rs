//! The limiter loads in any image, and does not affect programs that use no GPU.

use std::{
    env::consts::ARCH,
    path::{Path, PathBuf},
    process::Command,
};

use kerf_tests::{
    c_programs::StubDriver,
    command::{LIMITER_PATH, TOOLS_DIRECTORY, build_command, run_command},
    container::Host,
};

/// Asserts that `command` succeeds, and returns its standard output and standard error.
#[track_caller]
fn capture_output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[track_caller]
fn assert_output_unchanged(program: &Path) {
    assert_eq!(
        capture_output(build_command(program).env("LD_PRELOAD", &*LIMITER_PATH)),
        capture_output(&mut build_command(program))
    );
}

fn get_sysroot(version: &str) -> PathBuf {
    TOOLS_DIRECTORY.join(format!("libc/{version}/{ARCH}-conda-linux-gnu/sysroot"))
}

#[test]
fn limiter_leaves_dlsym_threads_signals_descriptors_and_umask_unchanged() {
    let driver = StubDriver::new("");
    for flags in ["-DWITH_DLSYM", "-static", "-fsanitize=address"] {
        assert_output_unchanged(&driver.compile("non_gpu_program.c", "non_gpu_program", flags));
    }
}

#[test]
fn rtld_next_works_in_either_preload_order() {
    let driver = StubDriver::new("");
    let program = driver.compile("non_gpu_program.c", "non_gpu_program", "-fno-builtin");
    let wrapper = driver.compile("wrapper.c", "wrapper.so", "-shared -fPIC");
    for preload_list in [[&wrapper, &LIMITER_PATH], [&LIMITER_PATH, &wrapper]] {
        assert!(
            capture_output(
                build_command(&program)
                    .env("LD_PRELOAD", std::env::join_paths(preload_list).unwrap())
            )
            .ends_with(" wrapped\n")
        );
    }
}

#[test]
fn limit_is_enforced_on_old_and_new_glibc() {
    for version in ["2.17", "2.28", "2.39"] {
        let root = get_sysroot(version).display().to_string();
        let sysroot_flags = format!(
            "--sysroot={root} -B{root}/usr/lib64 -L{root}/usr/lib64 -L{root}/lib64 -std=gnu11"
        );
        let flags = format!(
            "{sysroot_flags} -Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath={root}/lib64"
        );
        let driver = StubDriver::new(&sysroot_flags);
        assert_output_unchanged(&driver.compile(
            "non_gpu_program.c",
            "non_gpu_program",
            &format!("{flags} -DWITH_DLSYM -ldl"),
        ));
        let workload = driver.compile(
            "workload.c",
            "workload",
            &format!("{flags} -l:libcuda.so.1 -ldl -lpthread"),
        );
        let container = driver.create_share_container(4096, 50);
        assert_eq!(
            capture_output(
                container
                    .build_command(&workload)
                    .args(["allocate", "5000"])
            ),
            "2\n",
            "{version}"
        );
        assert!(
            capture_output(
                container
                    .build_command(&workload)
                    .env("LD_TRACE_LOADED_OBJECTS", "1")
            )
            .contains(&format!("{root}/lib64/libc.so.6"))
        );
    }
}

/// musl does not read /etc/ld.so.preload, so `LD_PRELOAD` is a stricter test than a container.
#[test]
fn musl_programs_start_with_the_limiter_preloaded() {
    let root = TOOLS_DIRECTORY.join("libc/musl").display().to_string();
    let libraries = format!("{root}/usr/lib/{ARCH}-linux-musl");
    let libc = format!("{root}/lib/{ARCH}-linux-musl/libc.so");
    let flags = format!(
        "-nostdinc -isystem {root}/usr/include/{ARCH}-linux-musl -nostdlib {libraries}/Scrt1.o {libraries}/crti.o \
         {libc} {libraries}/crtn.o -Wl,--dynamic-linker={libc}"
    );
    assert_output_unchanged(&StubDriver::new("").compile(
        "non_gpu_program.c",
        "non_gpu_program",
        &flags,
    ));
}

#[test]
fn library_has_no_symbol_versions_or_initializers_and_exports_only_hooks() {
    let dynamic_section = run_command(build_command("readelf").arg("-d").arg(&*LIMITER_PATH));
    assert!(
        !["VERNEED", "INIT", "libgcc"]
            .iter()
            .any(|tag| dynamic_section.contains(tag)),
        "{dynamic_section}"
    );
    let exports = crate::entry_points::list_exports();
    let other_symbols = exports
        .iter()
        .filter(|name| !name.starts_with("cu") && !name.starts_with("nvml"));
    assert_eq!(
        Vec::from_iter(other_symbols),
        ["__asan_default_options", "dlsym"]
    );
}
