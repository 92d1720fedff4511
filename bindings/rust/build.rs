//! Asks pkg-config where the library is.

use std::process::Command;

fn main() {
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let answer = Command::new("pkg-config")
        .args(["--libs-only-L", "--keep-system-libs", "ddpffi"])
        .output()
        .expect("the ddpffi crate needs pkg-config");
    assert!(
        answer.status.success(),
        "pkg-config cannot find ddpffi: set PKG_CONFIG_PATH=$(ddpffi config --pkg-config-dir)"
    );
    // pkg-config escapes the path as a shell would need it, byte by byte.
    let mut bytes = answer.stdout.into_iter().skip("-L".len());
    let mut folder = Vec::new();
    while let Some(byte) = bytes.next().filter(|byte| !byte.is_ascii_whitespace()) {
        folder.extend(if byte == b'\\' {
            bytes.next()
        } else {
            Some(byte)
        });
    }
    let folder = String::from_utf8(folder).expect("the library's path is not UTF-8");
    println!("cargo:rustc-env=DDPFFI_LIBDIR={folder}");
}
