//! The table from a method's path to its handler. A handler's request type names its method.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use outlast_core::{Error, Result};
use outlast_proto::{HoldsHistory, Spliced, own};
use prost::{Message, Name};

use crate::admission::Purpose;
use crate::call::Call;

pub type Handler = Box<dyn Fn(Call, Bytes) -> BoxFuture<'static, Result<Bytes>> + Send + Sync>;

#[derive(Default)]
pub struct Routes(HashMap<String, Handler>);

/// `Form` only keeps the two implementations apart.
pub trait Reply<Form> {
    fn into_bytes(self) -> Vec<u8>;
}

impl<M: Message> Reply<()> for M {
    fn into_bytes(self) -> Vec<u8> {
        self.encode_to_vec()
    }
}

impl<M: HoldsHistory> Reply<Bytes> for Spliced<M> {
    fn into_bytes(self) -> Vec<u8> {
        self.encode()
    }
}

/// The cause comes last in the text, after a path that nesting can make very long.
fn undecodable(error: &prost::DecodeError) -> Error {
    let text = error.to_string();
    Error::invalid(&text[text.ceil_char_boundary(text.len().saturating_sub(300))..])
}

impl Routes {
    pub fn add<Request, Response, Form, Work>(&mut self, handle: fn(Call, Request) -> Work) -> &mut Self
    where
        Request: Name + Default + 'static,
        Response: Reply<Form>,
        Work: Future<Output = Result<Response>> + Send + 'static,
    {
        let method = Request::NAME.trim_end_matches("Request");
        let path = match Request::PACKAGE {
            package @ "temporal.api.workflowservice.v1" => format!("/{package}.WorkflowService/{method}"),
            package @ "temporal.api.operatorservice.v1" => format!("/{package}.OperatorService/{method}"),
            own::PACKAGE => own::path::<Request>(),
            package => format!("/{package}.Health/{}", method.trim_start_matches("Health")),
        };
        let purpose = Purpose::of(method);
        let handler = move |call: Call, bytes| match Request::decode(bytes) {
            Ok(request) => handle(call.with_purpose(purpose), request)
                .map(|response| Ok(response?.into_bytes().into()))
                .boxed(),
            Err(error) => std::future::ready(Err(undecodable(&error))).boxed(),
        };
        assert!(self.0.insert(path, Box::new(handler)).is_none(), "{method} has two handlers");
        self
    }

    pub fn find(&self, path: &str) -> Result<&Handler> {
        self.0.get(path).ok_or_else(|| {
            let method: String = path.rsplit('/').next().unwrap_or_default().chars().take(200).collect();
            Error::Unimplemented(format!("{method} is not implemented by Outlast"))
        })
    }
}
