//! Statistics and output formatting for benchmarks.

use std::fmt::Display;

pub fn compute_median<T: PartialOrd>(mut samples: Vec<T>) -> T {
    samples.sort_by(|a, b| a.partial_cmp(b).expect("a sample is NaN"));
    samples.swap_remove(samples.len() / 2)
}

pub fn print_row(label: &str, value: impl Display) {
    println!("{label:<52} {value}");
}
