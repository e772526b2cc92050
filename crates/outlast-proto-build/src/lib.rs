//! Generates Rust from the schemas in `proto/`, for the build script of the crate that owns them. Needs no `protoc`.
//!
//! If the schemas import Temporal's, even indirectly, that crate must depend on `temporalio-protos`. If they have a
//! field of a well-known type such as `Duration`, it must depend on `prost-wkt-types`.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

pub use prost_build::Config;
use prost_build::{Service, ServiceGenerator};
use prost_types::DescriptorProto;
use prost_types::field_descriptor_proto::{Label, Type};
use protox::Compiler;
use protox::file::{ChainFileResolver, DescriptorSetFileResolver, GoogleFileResolver, IncludeFileResolver};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Cargo runs a build script in its crate's folder.
const SCHEMAS: &str = "../../proto";

/// Writes `outlast.PACKAGE.rs` to `OUT_DIR` for each of `packages`, which are folders of `proto/outlast/`.
pub fn generate(mut config: Config, packages: &[&str]) -> Result<()> {
    println!("cargo::rerun-if-changed={SCHEMAS}/outlast");
    let mut compiler = compiler()?;
    for package in packages {
        compiler.open_files(files_of(package)?)?;
    }
    let mut descriptors = compiler.file_descriptor_set();
    for file in descriptors.file.iter_mut().filter(|file| file.package().starts_with("outlast.")) {
        file.message_type.iter_mut().for_each(require_plain_message_fields);
    }
    config
        // An ordered map always encodes to the same bytes.
        .btree_map([".outlast"])
        .extern_path(".temporal.api", "::temporalio_protos::temporal::api")
        .prost_types_path("::prost_wkt_types")
        .service_generator(Box::new(MethodPaths))
        .compile_fds(descriptors)?;
    Ok(())
}

fn compiler() -> Result<Compiler> {
    let mut resolver = ChainFileResolver::new();
    resolver.add(IncludeFileResolver::new(SCHEMAS.into()));
    // Cargo sets this only for a crate that depends on `temporalio-protos`.
    if let Some(temporal) = env::var_os("DEP_TEMPORALIO_PROTOS_DESCRIPTOR_PATH") {
        resolver.add(DescriptorSetFileResolver::decode(fs::read(temporal)?.as_slice())?);
    }
    resolver.add(GoogleFileResolver::new());
    let mut compiler = Compiler::with_file_resolver(resolver);
    compiler.include_imports(true).include_source_info(true);
    Ok(compiler)
}

/// The package's files by the names that imports use, sorted so that every build generates the same code.
fn files_of(package: &str) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(Path::new(SCHEMAS).join("outlast").join(package))? {
        let name = entry?.file_name();
        if let Some(name) = name.to_str().filter(|name| name.ends_with(".proto")) {
            files.push(format!("outlast/{package}/{name}"));
        }
    }
    files.sort();
    Ok(files)
}

/// Makes a message field an `Option` only if the schema says `optional`, as a scalar field is.
///
/// Proto2's `required` would say the same, but proto2 writes a scalar even when it is zero, and stored bytes omit it.
fn require_plain_message_fields(message: &mut DescriptorProto) {
    for field in &mut message.field {
        // A field that says `optional` is in a oneof of its own.
        let is_plain = field.label() == Label::Optional && field.oneof_index.is_none();
        if is_plain && field.r#type() == Type::Message {
            field.set_label(Label::Required);
        }
    }
    message.nested_type.iter_mut().for_each(require_plain_message_fields);
}

/// The server routes by path, so it needs no stubs. The paths let a test compare its routes with the schema.
struct MethodPaths;

impl ServiceGenerator for MethodPaths {
    fn generate(&mut self, service: Service, code: &mut String) {
        let prefix = format!("/{}.{}/", service.package, service.proto_name);
        let paths: Vec<_> =
            service.methods.iter().map(|method| format!("{prefix}{}", method.proto_name)).collect();
        code.push_str("/// The gRPC path of each method that the schema declares.\n");
        code.push_str(&format!("pub const METHOD_PATHS: &[&str] = &{paths:?};\n"));
    }
}
