//! The handlers, by topic. A method that no file adds answers UNIMPLEMENTED.

mod activities;
mod attributes;
mod batches;
mod clock;
mod credentials;
pub mod deployments;
mod imports;
mod namespaces;
mod nexus;
mod polls;
mod queues;
mod replication;
mod schedules;
mod search;
mod standalones;
mod survey;
mod system;
mod tasks;
mod updates;
mod workers;
mod workflows;

use std::sync::Arc;

use crate::Frontend;

use crate::routes::Routes;

/// What handlers ask of other nodes.
pub fn register(frontend: &Arc<Frontend>) {
    survey::register(&frontend.engine.node);
    workers::register(frontend);
}

pub fn routes() -> Routes {
    let mut routes = Routes::default();
    activities::add(&mut routes);
    batches::add(&mut routes);
    attributes::add(&mut routes);
    credentials::add(&mut routes);
    clock::add(&mut routes);
    deployments::add(&mut routes);
    imports::add(&mut routes);
    namespaces::add(&mut routes);
    nexus::add(&mut routes);
    polls::add(&mut routes);
    queues::add(&mut routes);
    replication::add(&mut routes);
    schedules::add(&mut routes);
    search::add(&mut routes);
    survey::add(&mut routes);
    standalones::add(&mut routes);
    system::add(&mut routes);
    tasks::add(&mut routes);
    updates::add(&mut routes);
    workers::add(&mut routes);
    workflows::add(&mut routes);
    routes
}
