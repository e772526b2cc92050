//! What the server must know of a method beside its handler.
//!
//! Each method is declared once, with [`Routes::add`](crate::routes::Routes::add), in the file of its handler.
//! Routing, security, the limits and the standby all act on the declaration. None of them looks at a method's name.

use bytes::Bytes;

use crate::fields::FieldPath;
use crate::routing::Routing;

pub struct Method {
    pub path: String,
    pub routing: Routing,
    pub access: Access,
    pub class: Class,
    pub waits: Waits,
    pub standby: Standby,
    /// See [`Self::with_fields`].
    pub fields: &'static [Field],
    /// See [`Self::may_return_tasks`].
    pub returns_tasks: bool,
    /// See [`Self::begins_on_clients_node`].
    pub is_routed_late: bool,
}

impl Method {
    pub fn new(
        path: String,
        routing: Routing,
        access: Access,
        class: Class,
        waits: Waits,
        standby: Standby,
    ) -> Self {
        Self {
            path,
            routing,
            access,
            class,
            waits,
            standby,
            fields: &[],
            returns_tasks: false,
            is_routed_late: false,
        }
    }

    /// For logs, messages and metrics.
    pub fn name(&self) -> &str {
        name_in(&self.path)
    }

    /// Names the fields of the request that matter to security, beyond those that `security/rules.rs` finds by
    /// their usual names. It finds none in Outlast's own requests, which have no descriptors. A request in
    /// which no namespace is found needs its role in every namespace.
    pub fn with_fields(&mut self, fields: &'static [Field]) -> &mut Self {
        self.fields = fields;
        self
    }

    /// Says that the response may carry started tasks, though the method is no poll.
    pub fn may_return_tasks(&mut self) -> &mut Self {
        self.returns_tasks = true;
        self
    }

    /// Says that the handler begins with something that only the node which the client has called can do. So it
    /// runs there too, and the call is forwarded only once the handler needs its shard.
    pub fn begins_on_clients_node(&mut self) -> &mut Self {
        self.is_routed_late = true;
        self
    }
}

/// The last part of a gRPC path.
pub fn name_in(path: &str) -> &str {
    &path[path.bytes().rposition(|byte| byte == b'/').map_or(0, |slash| slash + 1)..]
}

/// What a server that checks credentials asks of the caller.
///
/// A role is needed in every namespace that the request names. If it names none, the role is needed everywhere.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Anyone,
    /// Clients call it as they connect, which may be before they have a key. A bad key is refused all the same.
    AnyoneButBadKey,
    /// Any valid credentials, whatever their roles.
    Identified,
    /// The role `read` or `worker`, or a higher one.
    Look,
    /// The role `read`, or a higher one.
    Read,
    /// The role `worker`, or a higher one.
    Work,
    /// The role `write` or `admin`.
    Write,
    /// As `Write`, and goes into the audit log.
    Intervene,
    /// The role `admin`. It goes into the audit log.
    Administer,
    /// As `Administer`, but the call goes on if its own key is revoked: that may be just what it does.
    ManageCredentials,
    /// As `Administer`, but not logged: another cluster or an import calls it again and again.
    Transfer,
    /// Only a server that checks no credentials serves it.
    Nobody,
}

/// When a namespace or the server is short of capacity, the earlier classes go first. For admission permits,
/// `overload/queues.rs` groups them into the three request classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Never limited, or a limit that is too low could not be lifted.
    Control,
    /// Hands in work that is done, and that would otherwise have to be done again.
    Report,
    TaskPoll,
    /// Brings a workflow nearer its end, or waits for that.
    Finish,
    /// Starts a workflow or a standalone activity. It is paced, and refused in a deprecated namespace.
    Start,
    /// May read for seconds, as a search or a reset does.
    Bulky,
    Other,
}

/// Whether a call waits for something other than the server. Its admission permit must not wait with it.
#[derive(Clone, Copy)]
pub enum Waits {
    Never,
    /// It does its work, and may then wait, usually for a worker. Its permit lapses soon.
    AfterWork,
    /// It does little but wait, and takes no permit.
    LongPoll,
    /// As `LongPoll` if this holds of the encoded request, and otherwise as `Never`.
    LongPollIf(fn(&Bytes) -> bool),
}

/// Who answers when the call's namespace is not active here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standby {
    /// Only the active cluster. During a failover, the call waits until there is one.
    Forward,
    /// The active cluster, or this cluster's copy if that cannot be reached. For what only the active cluster
    /// knows, such as its pollers, and for what is read in order to be changed.
    PreferActive,
    /// This cluster's copy, unless it lacks what is asked for, which may have been started a moment ago.
    PreferCopy,
    /// `PreferActive` on a standby, whose copy lags. `PreferCopy` in any other replication role.
    ByRole,
    /// `PreferActive` for a worker, which must see all of a history. `ByRole` for a person.
    ByReader,
}

/// What a field of a request means, and the field numbers that lead to it.
pub type Field = (Meaning, FieldPath);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Namespace,
    NamespaceId,
    Token,
    /// A namespace that a workflow's command reaches into.
    Target,
    /// A key of a namespace's data. Some keys are its limits, which its own admin must not lift.
    DataKey,
    /// If it is set, the call needs [`Access::Intervene`].
    Change,
    /// What the call is about, for the audit log.
    Subject,
}
