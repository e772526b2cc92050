//! Finds the API's descriptors, which reading and writing its messages as JSON needs.

fn main() -> Result<(), std::env::VarError> {
    let descriptors = std::env::var("DEP_TEMPORALIO_PROTOS_DESCRIPTOR_PATH")?;
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=API_DESCRIPTORS={descriptors}");
    Ok(())
}
