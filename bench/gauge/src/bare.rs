//! A server that takes any call, unpacks its request, and answers with as many bytes as its `answer-bytes` header
//! asks for. What it costs is what those calls cost on a stock gRPC stack, whatever they mean.

use std::convert::Infallible;

use bytes::Bytes;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// As much as a client accepts by default.
const ANSWER_BYTES_MAX: usize = 4 << 20;

pub async fn serve(port: u16) -> anyhow::Result<()> {
    let zeros: &[u8] = vec![0; ANSWER_BYTES_MAX].leak();
    // Decoding a request as `()` skips all its fields.
    let answer = service_fn(move |request: Request<()>| async move {
        let asked = request.metadata().get("answer-bytes").and_then(|it| it.to_str().ok()?.parse().ok());
        let bytes = asked.and_then(|length: usize| zeros.get(..length));
        let bytes = bytes.ok_or_else(|| Status::invalid_argument("answer-bytes is missing or too large"))?;
        Ok::<_, Status>(Response::new(Bytes::from_static(bytes)))
    });
    let any_method = service_fn(move |request| async move {
        let mut grpc = Grpc::new(ProstCodec::default()).accept_compressed(CompressionEncoding::Gzip);
        Ok::<_, Infallible>(grpc.unary(answer, request).await)
    });
    Ok(Server::builder().serve(([127, 0, 0, 1], port).into(), any_method).await?)
}
