//! Compiles the shim between Rust and Gloo's C++.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "gloo")]
    {
        println!("cargo::rerun-if-changed=src/gloo/shim");
        let mut build = cc::Build::new();
        build.cpp(true).std("c++17").file("src/gloo/shim/shim.cc");
        // Searched last, so that an installation's own header wins.
        build.flag("-idirafter").flag("src/gloo/shim/missing");
        if let Err(error) = build.try_compile("dist_gloo_shim") {
            let needs =
                "the feature `gloo` needs a C++ compiler and Gloo (Debian: g++ libgloo-dev)";
            println!("cargo::error={needs}: {error}");
        }
        println!("cargo::rustc-link-lib=gloo");
    }
}
