fn main() {
    // Cargo also passes this to sim-nvml, which extends this library.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1,-Bsymbolic-functions");
}
