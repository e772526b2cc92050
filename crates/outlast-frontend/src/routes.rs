//! The table from a method's path to its declaration and its handler. A handler's request type names its method.

use std::collections::{HashMap, HashSet};
use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use outlast_core::{Error, Result};
use outlast_proto::{HoldsHistory, Spliced};
use prost::{Message, Name};

use crate::call::Call;
use crate::method::{Access, Class, Method, Standby, Waits, name_in};
use crate::routing::Routing;

pub const USE_DEPLOYMENTS: &str = ". Temporal has deprecated it; use worker deployments instead \
    (SetWorkerDeploymentCurrentVersion, or `temporal worker deployment`)";

/// Of a decoding error, the cause comes last, after a path that nesting can make very long.
const DECODE_ERROR_BYTES_MAX: usize = 300;

type Handler = Box<dyn Fn(Call, Bytes) -> BoxFuture<'static, Result<Bytes>> + Send + Sync>;

pub struct Route {
    pub method: Method,
    handler: Handler,
}

impl Route {
    pub async fn handle(&self, call: Call, body: Bytes) -> Result<Bytes> {
        let result = AssertUnwindSafe((self.handler)(call, body)).catch_unwind().await;
        result.unwrap_or_else(|_| Err(Error::Internal("the server hit a fault of its own".into())))
    }
}

#[derive(Default)]
pub struct Routes {
    by_path: HashMap<String, Route>,
    /// The paths of the methods that worker deployments have replaced.
    replaced_by_deployments: HashSet<String>,
}

impl Routes {
    /// Declares the method that takes `Request`.
    pub fn add<Request, Response, Form, Work>(
        &mut self,
        handle: fn(Call, Request) -> Work,
        routing: Routing,
        access: Access,
        class: Class,
        waits: Waits,
        standby: Standby,
    ) -> &mut Method
    where
        Request: Name + Default + 'static,
        Response: Reply<Form>,
        Work: Future<Output = Result<Response>> + Send + 'static,
    {
        let path = outlast_proto::path::<Request>();
        self.add_method(handle, Method::new(path, routing, access, class, waits, standby))
    }

    /// For a method that its request does not name.
    pub fn add_method<Request, Response, Form, Work>(
        &mut self,
        handle: fn(Call, Request) -> Work,
        method: Method,
    ) -> &mut Method
    where
        Request: Message + Default + 'static,
        Response: Reply<Form>,
        Work: Future<Output = Result<Response>> + Send + 'static,
    {
        let handler = move |call: Call, bytes| match Request::decode(bytes) {
            Ok(request) => handle(call, request).map(|response| Ok(response?.into_bytes())).boxed(),
            Err(error) => std::future::ready(Err(undecodable(&error))).boxed(),
        };
        self.insert(Route { method, handler: Box::new(handler) })
    }

    fn insert(&mut self, route: Route) -> &mut Method {
        let path = route.method.path.clone();
        assert!(!self.by_path.contains_key(&path), "{path} is declared twice");
        &mut self.by_path.entry(path).or_insert(route).method
    }

    /// The method that takes `Request` is not implemented, and its refusal says what to use instead.
    pub fn replaced_by_deployments<Request: Name>(&mut self) {
        self.replaced_by_deployments.insert(outlast_proto::path::<Request>());
    }

    pub fn find(&self, path: &str) -> Option<&Route> {
        self.by_path.get(path)
    }

    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        self.by_path.values().map(|route| &route.method)
    }

    /// The refusal of a path that has no route.
    pub fn unimplemented(&self, path: &str) -> Error {
        let advice = if self.replaced_by_deployments.contains(path) { USE_DEPLOYMENTS } else { "" };
        Error::Unimplemented(format!("{:.200} is not implemented by Outlast{advice}", name_in(path)))
    }
}

fn undecodable(error: &prost::DecodeError) -> Error {
    let text = error.to_string();
    Error::invalid(&text[text.ceil_char_boundary(text.len().saturating_sub(DECODE_ERROR_BYTES_MAX))..])
}

/// What a handler may answer with. `Form` only keeps the implementations apart.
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
