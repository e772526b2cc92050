//! The listeners' own duties: routes, other sites' pages, and reflection.

use std::path::Path;
use std::process::Command;

use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_response::MessageResponse};

use crate::support::*;

/// `REWRITE=1` brings the routes up to date.
#[test]
fn the_routes_are_the_protos_annotations() {
    let arguments = ["metadata", "--format-version=1", "--offline", "--filter-platform=host-tuple"];
    let metadata = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(metadata.status.success(), "{}", String::from_utf8_lossy(&metadata.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let package =
        metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "temporalio-protos");
    let protos = Path::new(package.unwrap()["manifest_path"].as_str().unwrap()).with_file_name("protos");

    let mut routes = String::new();
    let mut method = String::new();
    for service in ["workflowservice", "operatorservice"] {
        let file = protos.join(format!("api_upstream/temporal/api/{service}/v1/service.proto"));
        for line in std::fs::read_to_string(file).unwrap().lines() {
            match Vec::from_iter(line.split([' ', '(', '"', ':']).filter(|word| !word.is_empty()))[..] {
                ["rpc", name, ..] => method = name.to_owned(),
                [verb @ ("get" | "post" | "put" | "patch" | "delete"), path, ..] => {
                    routes += &format!("{} {path} {method}\n", verb.to_uppercase());
                }
                [option @ ("body" | "response_body"), field, ..] => {
                    assert_eq!((option, field), ("body", "*"))
                }
                _ => {}
            }
        }
    }
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../outlast-frontend/src/web/routes.txt");
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(file, &routes).unwrap();
    }
    assert_eq!(std::fs::read_to_string(file).unwrap(), routes);
}

#[tokio::test]
async fn other_sites_can_neither_read_nor_change_anything() {
    let server = Fixture::new(&[("http_listen", "127.0.0.1:0"), ("http_hosts", "a.test, B.test")]).await;
    server.start("a").await;
    let read = "/api/v1/namespaces/default/workflows/a";
    let change = "/api/v1/namespaces/default/workflows/a/signal/s";
    let visits = [
        ("GET", read, "", 200),
        ("GET", read, "host=localhost:1", 200),
        ("GET", read, "host=[::1]:1", 200),
        ("GET", read, "host=b.test", 200),
        ("GET", read, "sec-fetch-site=cross-site sec-fetch-dest=document", 200),
        ("POST", change, "host=localhost:1 origin=http://localhost:1", 200),
        ("POST", change, "origin=null sec-fetch-site=same-origin", 200),
        ("GET", "/health", "host=rebound.test", 200),
        ("GET", read, "host=rebound.test", 403),
        ("GET", "/", "host=rebound.test", 403),
        ("GET", "/metrics", "host=127.0.0.1.rebound.test", 403),
        ("POST", change, "host=rebound.test origin=http://rebound.test sec-fetch-site=same-origin", 403),
        ("GET", read, "sec-fetch-site=cross-site sec-fetch-dest=script", 403),
        ("GET", read, "sec-fetch-site=cross-site sec-fetch-dest=iframe", 403),
        ("POST", change, "sec-fetch-site=cross-site sec-fetch-dest=document", 403),
        ("POST", change, "sec-fetch-site=same-site", 403),
        ("POST", change, "host=localhost:1 origin=http://localhost:2", 403),
        ("POST", change, "origin=null", 403),
        ("OPTIONS", change, "origin=http://other.test", 403),
    ];
    for (verb, path, headers, status) in visits {
        let pairs = headers.split(' ').filter_map(|header| header.split_once('='));
        let request =
            pairs.fold(server.http(verb, path), |request, (name, value)| request.header(name, value));
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), status, "{verb} {path} {headers}");
        assert!(!response.headers().contains_key("access-control-allow-origin"));
    }
    assert_eq!(server.history("a").await.len(), 4, "two signals came through");

    let path = outlast_proto::path::<outlast_proto::api::GetSystemInfoRequest>();
    let request = tonic::codegen::http::Request::post(path).header("content-type", "text/plain");
    let response =
        tower::ServiceExt::oneshot(server.channel.clone(), request.body(Default::default()).unwrap());
    assert_eq!(response.await.unwrap().status(), 415);
}

#[tokio::test]
async fn reflection_describes_the_services() {
    let server = Fixture::new(&[]).await;
    let name = "temporal.api.workflowservice.v1.WorkflowService";
    let questions =
        [MessageRequest::ListServices(String::new()), MessageRequest::FileContainingSymbol(name.into())];
    let questions =
        questions.map(|it| ServerReflectionRequest { host: String::new(), message_request: Some(it) });
    let mut client = ServerReflectionClient::new(server.channel.clone());
    let mut answers =
        client.server_reflection_info(futures_util::stream::iter(questions)).await.unwrap().into_inner();
    let mut next = async || answers.message().await.unwrap().unwrap().message_response.unwrap();
    assert!(matches!(next().await, MessageResponse::ListServicesResponse(it) if it.service[0].name == name));
    assert!(
        matches!(next().await, MessageResponse::FileDescriptorResponse(it) if it.file_descriptor_proto[0].len() > 10_000)
    );
}
