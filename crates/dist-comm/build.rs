//! Compiles the shim between Rust and Gloo's C++.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "gloo")]
    {
        println!("cargo::rerun-if-changed=src/gloo/shim");
        let mut build = cc::Build::new();
        build.cpp(true).std("c++17").file("src/gloo/shim/shim.cc");
        // A Gloo that is not where the compiler looks, under the name that CMake would use.
        println!("cargo::rerun-if-env-changed=GLOO_ROOT");
        if let Some(root) = std::env::var_os("GLOO_ROOT").map(std::path::PathBuf::from) {
            if !root.is_absolute() || !root.join("include/gloo/config.h").is_file() {
                let wanted = "the absolute path of a folder with include/gloo/config.h";
                return println!("cargo::error=GLOO_ROOT is {}, not {wanted}", root.display());
            }
            build.flag("-isystem").flag(root.join("include"));
            println!("cargo::rustc-link-search=native={}", root.join("lib").display());
        }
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
