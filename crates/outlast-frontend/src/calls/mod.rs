//! The handlers, by topic. Each file opens with the declarations of its methods. A method that no file
//! declares answers UNIMPLEMENTED.

mod activities;
mod attributes;
mod batches;
mod clock;
mod credentials;
mod deployments;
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

use crate::components::Components;
use crate::routes::Routes;

/// What handlers ask of other nodes.
pub fn register_requests(components: &Arc<Components>) {
    deployments::register_requests(components);
    survey::register_requests(components);
    workers::register_requests(components);
}

pub fn routes() -> Routes {
    let mut routes = Routes::default();
    activities::declare(&mut routes);
    attributes::declare(&mut routes);
    batches::declare(&mut routes);
    clock::declare(&mut routes);
    credentials::declare(&mut routes);
    deployments::declare(&mut routes);
    imports::declare(&mut routes);
    namespaces::declare(&mut routes);
    nexus::declare(&mut routes);
    polls::declare(&mut routes);
    queues::declare(&mut routes);
    replication::declare(&mut routes);
    schedules::declare(&mut routes);
    search::declare(&mut routes);
    standalones::declare(&mut routes);
    survey::declare(&mut routes);
    system::declare(&mut routes);
    tasks::declare(&mut routes);
    updates::declare(&mut routes);
    workers::declare(&mut routes);
    workflows::declare(&mut routes);
    routes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use outlast_proto::own::{METHOD_PATHS, PACKAGE};

    use super::*;

    #[test]
    fn the_methods_served_for_outlasts_own_service_are_those_of_the_schema() {
        let routes = routes();
        let prefix = format!("/{PACKAGE}.");
        let paths = routes.methods().map(|method| method.path.as_str());
        let served: BTreeSet<_> = paths.filter(|path| path.starts_with(&prefix)).collect();
        let declared: BTreeSet<_> = METHOD_PATHS.iter().copied().collect();
        assert_eq!(served, declared);
    }
}
