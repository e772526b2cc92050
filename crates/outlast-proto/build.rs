//! Passes on where `temporalio-protos` put its descriptors.

fn main() -> Result<(), std::env::VarError> {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-env=DESCRIPTOR_PATH={}", std::env::var("DEP_TEMPORALIO_PROTOS_DESCRIPTOR_PATH")?);
    Ok(())
}
