//! The table from a method's path to its handler. A handler's request type names its method.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use outlast_core::{Error, Result};
use outlast_proto::{HoldsHistory, Spliced};
use prost::{Message, Name};

use crate::admission::Purpose;
use crate::call::Call;

pub const USE_DEPLOYMENTS: &str = ". Temporal has deprecated it; use worker deployments instead \
    (SetWorkerDeploymentCurrentVersion, or `temporal worker deployment`)";

type Handler = Box<dyn Fn(Call, Bytes) -> BoxFuture<'static, Result<Bytes>> + Send + Sync>;

pub struct Route {
    pub purpose: Purpose,
    handler: Handler,
}

impl Route {
    pub async fn handle(&self, call: Call, body: Bytes) -> Result<Bytes> {
        let result = AssertUnwindSafe((self.handler)(call, body)).catch_unwind().await;
        result.unwrap_or_else(|_| Err(Error::Internal("the server hit a fault of its own".into())))
    }
}

#[derive(Default)]
pub struct Routes(HashMap<String, Route>);

/// `Form` only keeps the implementations apart.
pub trait Reply<Form> {
    fn into_bytes(self) -> Bytes;
}

impl<M: Message> Reply<()> for M {
    fn into_bytes(self) -> Bytes {
        self.encode_to_vec().into()
    }
}

impl<M: HoldsHistory> Reply<Bytes> for Spliced<M> {
    fn into_bytes(self) -> Bytes {
        self.encode().into()
    }
}

pub struct Encoded(pub Bytes);

impl Reply<Bytes> for Encoded {
    fn into_bytes(self) -> Bytes {
        self.0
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
        self.add_at(outlast_proto::path::<Request>(), handle)
    }

    /// For a method that its request does not name.
    pub fn add_at<Request, Response, Form, Work>(
        &mut self,
        path: String,
        handle: fn(Call, Request) -> Work,
    ) -> &mut Self
    where
        Request: Message + Default + 'static,
        Response: Reply<Form>,
        Work: Future<Output = Result<Response>> + Send + 'static,
    {
        let handler = move |call: Call, bytes| match Request::decode(bytes) {
            Ok(request) => handle(call, request).map(|response| Ok(response?.into_bytes())).boxed(),
            Err(error) => std::future::ready(Err(undecodable(&error))).boxed(),
        };
        let route = Route { purpose: Purpose::of(method(&path)), handler: Box::new(handler) };
        assert!(self.0.insert(path.clone(), route).is_none(), "{path} has two handlers");
        self
    }

    pub fn find(&self, path: &str) -> Result<&Route> {
        self.0.get(path).ok_or_else(|| unimplemented(method(path)))
    }

    #[cfg(test)]
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

pub fn method(path: &str) -> &str {
    &path[path.bytes().rposition(|byte| byte == b'/').map_or(0, |slash| slash + 1)..]
}

fn unimplemented(method: &str) -> Error {
    let is_superseded =
        ["BuildIdCompatibility", "VersioningRules", "Reachability"].iter().any(|it| method.ends_with(it))
            || (method.contains("Deployment") && !method.contains("WorkerDeployment"));
    let advice = if is_superseded { USE_DEPLOYMENTS } else { "" };
    Error::Unimplemented(format!("{method:.200} is not implemented by Outlast{advice}"))
}
