//! Keeps docs/compatibility.md true.

use std::collections::BTreeMap;

use prost::Message;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn every_method_is_listed_as_it_answers() {
    let page = include_str!("../../../../docs/compatibility.md");
    let mut listed = BTreeMap::new();
    for cells in page.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>()) {
        if let ["", methods, state @ ("works" | "unimplemented"), ..] = cells[..] {
            for method in methods.split(',').map(|method| method.trim().trim_matches('`')) {
                assert_eq!(listed.insert(method.to_owned(), state), None, "{method} is listed twice");
            }
        }
    }

    let server = Fixture::new(&[]).await;
    let mut answered = BTreeMap::new();
    let files = prost_types::FileDescriptorSet::decode(outlast_proto::DESCRIPTORS).unwrap().file;
    for (file, service) in
        files.iter().flat_map(|file| file.service.iter().map(move |service| (file, service)))
    {
        for method in
            service.method.iter().filter(|_| ["WorkflowService", "OperatorService"].contains(&service.name()))
        {
            let path =
                format!("/{}.{}/{}", file.package(), service.name(), method.name()).try_into().unwrap();
            let mut client = tonic::client::Grpc::new(server.channel.clone());
            client.ready().await.unwrap();
            // An empty request is valid protobuf for every method, and must upset none.
            let answer = client
                .unary::<(), (), _>(tonic::Request::new(()), path, tonic_prost::ProstCodec::default())
                .await;
            let state = match answer {
                Err(status) if status.code() == Code::Unimplemented => {
                    assert!(status.message().contains(method.name()), "{status}");
                    "unimplemented"
                }
                Err(status) if status.code() != Code::InvalidArgument => {
                    panic!("{}: {status}", method.name())
                }
                _ => "works",
            };
            answered.insert(method.name().to_owned(), state);
        }
    }
    let wrong: Vec<_> =
        answered.iter().filter(|(method, state)| listed.remove(*method) != Some(state)).collect();
    assert!(
        wrong.is_empty() && listed.is_empty(),
        "not listed as they answer: {wrong:?}; unknown: {listed:?}"
    );
}
