//! Makes one CUDA or NVML call for each line of its input, and prints the return code and the output
//! parameters. A line is a function's name and its arguments:
//!
//! | Argument | Is |
//! |---|---|
//! | `12` | A number or a handle |
//! | `&` | A pointer to a result |
//! | `[1,2]` | A pointer to these 64-bit words, followed by zeros |
//! | `*12` | Kernel parameters, of which this is the first |
//! | `'text` | A string |
//!
//! A name is found with `dlsym`, or as `NAME@VERSION@FLAGS` with `cuGetProcAddress_v2`, or with a further
//! `@old` with `cuGetProcAddress`. `thread LINE` makes the call on a new thread, and `at NANOSECONDS LINE`
//! at that time. `fork LINE` makes it in a child, which runs until the input ends. `close` closes all
//! descriptors but the standard ones.
#![allow(unsafe_code)]

use std::{ffi::CString, io::stdin, mem::transmute, thread};

type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

fn main() {
    for request in stdin().lines() {
        run_request(&Vec::from_iter(request.unwrap().split_whitespace()));
    }
}

fn run_request(words: &[&str]) {
    match words {
        ["thread", request @ ..] => {
            thread::scope(|scope| drop(scope.spawn(|| run_request(request))))
        }
        ["at", start_time_ns, request @ ..] => {
            let start_time_ns = start_time_ns.parse().unwrap();
            while gpu_sim::shared_state::now() < start_time_ns {}
            run_request(request);
        }
        // SAFETY: the child uses only this thread, and `pollfd` is live.
        ["fork", request @ ..] => unsafe {
            if libc::fork() == 0 {
                run_request(request);
                libc::poll(
                    &mut libc::pollfd {
                        fd: 0,
                        events: 0,
                        revents: 0,
                    },
                    1,
                    -1,
                );
                libc::exit(0);
            }
        },
        // SAFETY: nothing in this program holds such a descriptor.
        ["close"] => println!("{}", unsafe { libc::close_range(3, u32::MAX, 0) }),
        [name, arguments @ ..] => {
            let (code, outputs) = call_function(resolve_function(name), arguments);
            println!(
                "{code} {}",
                Vec::from_iter(outputs.iter().map(u64::to_string)).join(" ")
            );
        }
        [] => {}
    }
}

fn resolve_function(name: &str) -> u64 {
    if let [base_name, version, flags, legacy_suffix @ ..] = &Vec::from_iter(name.split('@'))[..] {
        let resolver = resolve_function(if legacy_suffix.is_empty() {
            "cuGetProcAddress_v2"
        } else {
            "cuGetProcAddress"
        });
        return call_function(resolver, &[&format!("'{base_name}"), "&", version, flags]).1[0];
    }
    let library = if name.starts_with("nvml") {
        c"libnvidia-ml.so.1"
    } else {
        c"libcuda.so.1"
    };
    let name = CString::new(name).unwrap();
    // SAFETY: both names are terminated.
    unsafe {
        libc::dlsym(
            libc::dlopen(library.as_ptr(), libc::RTLD_NOW),
            name.as_ptr(),
        ) as u64
    }
}

fn call_function(function: u64, arguments: &[&str]) -> (u32, Vec<u64>) {
    assert_ne!(function, 0, "no such function");
    let mut values = [0; 11];
    let mut buffers = [[0u64; 32]; 11];
    let mut lengths = [0; 11];
    for (index, argument) in arguments.iter().enumerate() {
        let buffer = &mut buffers[index];
        match argument.split_at(1) {
            ("&", _) => lengths[index] = 1,
            ("[", words) => {
                let words = Vec::from_iter(
                    words
                        .trim_end_matches(']')
                        .split(',')
                        .map(|word| word.parse::<u64>().unwrap()),
                );
                lengths[index] = words.len();
                buffer[..words.len()].copy_from_slice(&words);
            }
            ("*", value) => {
                [buffer[0], buffer[1]] = [&raw const buffer[1] as u64, value.parse().unwrap()]
            }
            ("'", text) => (0..).zip(text.bytes()).for_each(|(index, byte)| {
                buffer[index / 8] |= u64::from(byte) << (8 * (index % 8))
            }),
            _ => {}
        }
        values[index] = argument.parse().unwrap_or(buffer.as_mut_ptr() as u64);
    }
    let [a, b, c, d, e, f, g, h, i, j, k] = values;
    // SAFETY: every argument of these functions is an integer or a pointer, and extra ones are ignored.
    let code = unsafe { transmute::<u64, Function>(function)(a, b, c, d, e, f, g, h, i, j, k) };
    (
        code,
        buffers
            .iter()
            .zip(lengths)
            .flat_map(|(buffer, length)| &buffer[..length])
            .copied()
            .collect(),
    )
}
