fn main() {
    // Like NVIDIA's library, this one returns its own addresses even when another library is
    // preloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic-functions");
}
