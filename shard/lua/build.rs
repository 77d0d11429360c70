//! Builds LuaJIT here rather than in `mlua`, so that its flags hold however cargo is started.

#![allow(unsafe_code)]

use std::env;
use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=src/cdata.c");
    // Without this flag a compiled loop never looks at hooks, so nothing could stop it.
    // SAFETY: this process has one thread.
    unsafe { env::set_var("TARGET_CFLAGS", "-DLUAJIT_ENABLE_CHECKHOOK") };
    let luajit = luajit_src::Build::new().debug(false).build();

    let out_dir = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let internal_headers = Path::new(&out_dir).join("luajit-build/src");
    cc::Build::new().file("src/cdata.c").include(internal_headers).opt_level(2).compile("cdata");

    println!("cargo::rustc-link-search=native={}", luajit.lib_dir().display());
    for library in luajit.libs() {
        // Whole, because `mlua` needs it too and comes later on the linker's command line.
        println!("cargo::rustc-link-lib=static:+whole-archive={library}");
    }
}
