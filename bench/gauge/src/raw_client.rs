//! Calls one method on bare HTTP/2. A flood through a gRPC client would cost more than refusing it does.

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use http::{HeaderMap, Request};
use tonic::Code;

const PREFIX_BYTES: usize = 5;

pub struct Hose {
    sender: SendRequest<Bytes>,
    head: Request<()>,
}

impl Hose {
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
    pub fn call(&self, request: &dyn Encode) -> impl Future<Output = Result<Bytes, Code>> + use<> {
        let sent = self.sender.clone().send_request(self.head.clone(), false);
        let sent =
            sent.and_then(|(answer, mut body)| body.send_data(request.framed(), true).map(|()| answer));
        let sent = sent.map_err(broken);
        async move {
            let (head, mut body) = sent?.await.map_err(broken)?.into_parts();
            verdict(&head.headers).transpose()?;
            let mut message = Vec::new();
            while let Some(data) = body.data().await.transpose().map_err(broken)? {
                body.flow_control().release_capacity(data.len()).map_err(broken)?;
                message.extend_from_slice(&data);
            }
            let trailers = body.trailers().await.map_err(broken)?.unwrap_or_default();
            verdict(&trailers).unwrap_or(Err(Code::Unknown))?;
            Ok(Bytes::from(message).slice(PREFIX_BYTES..))
        }
    }
}

pub trait Encode {
    fn framed(&self) -> Bytes;
}

impl<M: prost::Message> Encode for M {
    fn framed(&self) -> Bytes {
        let length = self.encoded_len();
        let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
        frame.put_u8(0);
        frame.put_u32(length as u32);
        self.encode(&mut frame).expect("a vector grows");
        frame.into()
    }
}

fn verdict(headers: &HeaderMap) -> Option<Result<(), Code>> {
    let code = Code::from_bytes(headers.get("grpc-status")?.as_bytes());
    Some(if code == Code::Ok { Ok(()) } else { Err(code) })
}

fn broken(_: h2::Error) -> Code {
    Code::Unavailable
}
