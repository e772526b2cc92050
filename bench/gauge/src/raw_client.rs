//! Calls one method on bare HTTP/2. A flood through a gRPC client would cost more than refusing it does.

use bytes::{BufMut, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use http::{HeaderMap, Request};
use prost::Message;
use tonic::Code;

/// A gRPC message begins with a byte that says whether it is compressed, and four for its length.
const PREFIX_BYTES: usize = 5;

pub struct RawClient {
    sender: SendRequest<Bytes>,
    head: Request<()>,
}

impl RawClient {
    pub async fn connect(address: &str, method: &str) -> anyhow::Result<Self> {
        let socket = tokio::net::TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) =
            h2::client::Builder::new().initial_connection_window_size(8 << 20).handshake(socket).await?;
        tokio::spawn(connection);
        let uri = format!("http://{address}/temporal.api.workflowservice.v1.WorkflowService/{method}");
        let head = Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        Ok(Self { sender, head: head.body(())? })
    }

    /// Sends at once. The future gives the encoded response.
    pub fn call<M: Message>(&self, request: &M) -> impl Future<Output = Result<Bytes, Code>> + use<M> {
        let sent = self.send(request).map_err(as_unavailable);
        async move {
            let (head, mut body) = sent?.await.map_err(as_unavailable)?.into_parts();
            // A refusal has its status in the headers, and no body.
            if let Some(Err(code)) = grpc_status(&head.headers) {
                return Err(code);
            }
            let mut message = Vec::new();
            while let Some(data) = body.data().await.transpose().map_err(as_unavailable)? {
                body.flow_control().release_capacity(data.len()).map_err(as_unavailable)?;
                message.extend_from_slice(&data);
            }
            let trailers = body.trailers().await.map_err(as_unavailable)?.unwrap_or_default();
            grpc_status(&trailers).unwrap_or(Err(Code::Unknown))?;
            Ok(Bytes::from(message).slice(PREFIX_BYTES..))
        }
    }

    fn send(&self, request: &impl Message) -> Result<ResponseFuture, h2::Error> {
        let (response, mut body) = self.sender.clone().send_request(self.head.clone(), false)?;
        body.send_data(framed(request), true)?;
        Ok(response)
    }
}

fn framed(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    message.encode(&mut frame).expect("a vector grows");
    frame.into()
}

fn grpc_status(headers: &HeaderMap) -> Option<Result<(), Code>> {
    let code = Code::from_bytes(headers.get("grpc-status")?.as_bytes());
    Some(if code == Code::Ok { Ok(()) } else { Err(code) })
}

fn as_unavailable(_: h2::Error) -> Code {
    Code::Unavailable
}
